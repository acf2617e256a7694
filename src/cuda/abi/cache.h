/* How kernels are told of a KV cache, and the parameters of those that only serve one. */
#ifndef CATTN_CUDA_ABI_CACHE_H
#define CATTN_CUDA_ABI_CACHE_H

#include "base/pages.h"
#include "base/visible.h"
#include "cuda/abi/split_kv.h"

/* A cache is in the queries' dtype, in FP8 with scales by sequence, or so with scales by block. */
typedef enum Storage { UNQUANTIZED, FP8_SCALED, FP8_BLOCK_SCALED } Storage;

typedef struct Cache {
    Pages pages;
    View scales[2]; /* of K and V */
    Storage storage;
    bool invariant;
    const bool *lost_token; /* [sequence], from the call's append; NULL without one */
} Cache;

/* Hopper's TMA brings a paged block in page boxes: runs of rows that lie within one page.
 * Their size is a power of two, and at least that of the swizzle's pattern. Where no such size
 * fits, the size is LOOSE_ROWS, and threads copy the block row by row. */
#define SMALLEST_PAGE_BOX 8
#define LARGEST_PAGE_BOX 64
#define LOOSE_ROWS 1

/* What it costs a decode kernel to start and finish a tile, in blocks of keys. */
#define COST_OF_TILE(rows, columns) (2 * (rows) / (columns))

#define DECODE_SHARED_BYTES(element_bytes, dim, columns, partners, stages)                         \
    ((stages) * (columns) * ((dim) * (element_bytes) + 4) +                                        \
     ((partners) > 1) * (partners)*16 * (columns)*4)

typedef struct DecodeParams {
    View q, streamed[2];
    CombineParams outputs; /* a team of thread blocks takes the same keys, each for other heads */
    Sequences queries, keys;
    Visibility rules;
    Cache cache;
    Modifiers modifiers;
    float sign, scale, scale_log2, *aside; /* as in AttentionParams */
    int32_t sequences, input_dims[2];
    int32_t most_queries; /* longer sequences are left to a forward kernel */
    int32_t group, tokens_in_tile, tiles_of_group;
    int32_t teams_of_token; /* kv_heads * tiles_of_group / team */
    uint32_t block_kind;    /* of every block: each mask or bias that there is must be read */
    int32_t box_rows;       /* on Hopper */
    bool v_is_k;
} DecodeParams;

#define SM90_DECODE_THREADS (2 * GROUP_THREADS)

typedef struct DecodeMaps {
    TensorMap keys, late_keys;
} DecodeMaps;

typedef struct Sm90DecodeParams {
    DecodeParams common;
    DecodeMaps maps;
} Sm90DecodeParams;

#define APPEND_THREADS 256

/* Of K, of V and of Q. */
typedef struct Transfer {
    Elements to, from;
    View scale;
    int32_t heads, dim, pairs; /* pairs: that are turned */
    int32_t pieces;            /* of 16 bytes in a row, if it is only copied; else 0 */
    bool finds_scale;
} Transfer;

typedef struct AppendParams {
    Transfer transfers[3];
    Elements cos, sin;
    Arrivals arrivals;
    int64_t tokens;   /* over the whole batch */
    bool *lost_token; /* [sequence]; written unless it is NULL */
    int32_t sequences, rotary_column;
    bool interleaved;
} AppendParams;

#define MERGE_THREADS 256
#define MOST_MERGED 32

typedef struct MergeParams {
    Elements outs[MOST_MERGED], out;
    View lses[MOST_MERGED], lse;
    Extent extent;
    int32_t count;
    int32_t lanes_log2; /* of a row */
} MergeParams;

#endif
