/* How kernels are told of a KV cache, and the parameters of those that only serve one. */
#ifndef CATTN_CUDA_ABI_CACHE_H
#define CATTN_CUDA_ABI_CACHE_H

#include "base/pages.h"
#include "base/visible.h"
#include "cuda/abi/modifiers.h"

/* A cache is in the queries' dtype, in FP8 with scales by sequence, or so with scales by block. */
typedef enum Storage { WIDE, NARROW, NARROW_IN_BLOCKS } Storage;

typedef struct Cache {
    Pages pages;
    Numbers scales[2]; /* of K and V */
    View tree;         /* [sequence, query, 1, draft] */
    int32_t tree_size; /* or 0 */
    Storage storage;
    bool invariant;
    const bool *lost_token; /* [sequence], from the call's append; NULL without one */
} Cache;

/* Hopper's copy engine brings a paged block in slabs: runs of rows that lie within one page. Their
 * size is a power of two, and at least that of the swizzle's pattern. */
#define SMALLEST_SLAB 8
#define LARGEST_SLAB 64

/* What it costs a decode kernel to start and finish a tile, in blocks of keys. */
#define COST_OF_TILE(rows, columns) (2 * (rows) / (columns))

#define DECODE_SHARED_BYTES(element_bytes, dim, columns, partners, stages)                         \
    ((stages) * (columns) * ((dim) * (element_bytes) + 4) +                                        \
     ((partners) > 1) * (partners)*16 * (columns)*4)

/* A decode kernel's tile has some of the heads that share a KV head, for one token or a few. Row r
 * is q[batch, token + r / heads_in_tile, head + r % heads_in_tile], if that is among the first
 * `tokens` and `heads`. */
typedef struct DecodeTile {
    int32_t batch, token, tokens, head, heads;
} DecodeTile;

/* What a thread block found for a tile whose keys it shares with others. Each has room for two: one
 * that it goes on with, and one that it begins. */
enum { CONTINUED, BEGUN };

typedef struct __attribute__((aligned(16))) Heading {
    DecodeTile tile;
    int32_t index, count; /* among that tile's partials; a count of 0 means that there is none */
    float value_scale;
} Heading;

/* A partial's row begins with a score and a weight, repeated to fill a sector of memory. Its LSE is
 * score + ln(weight), but as one float that could lose the weight. */
#define PREFACE 8

typedef struct DecodeOutputs {
    Numbers out, sinks;
    View lse;          /* its data may be NULL */
    Heading *headings; /* [partial] */
    float *partials;   /* [partial][rows_in_tile][PREFACE + partial_dim] */
    int32_t heads_in_tile, rows_in_tile, partial_dim, padded_dim;
    int32_t team; /* how many neighbouring thread blocks take the same keys, each for other heads */
    int32_t blocks, joiners_log2; /* of the decode kernel; the joining kernel's warps for each */
} DecodeOutputs;

typedef struct DecodeParams {
    View q, streamed[2];
    DecodeOutputs outputs;
    Sequences queries, keys;
    Visibility rules;
    Cache cache;
    Modifiers modifiers;
    float sign, scale, scale_log2, *aside; /* as in AttentionParams */
    int32_t sequences, input_dims[2];
    int32_t most_queries; /* longer sequences are left to a forward kernel */
    int32_t group, tokens_in_tile, tiles_of_group;
    int32_t teams_of_token; /* kv_heads * tiles_of_group / team */
    bool v_is_k;
} DecodeParams;

#define SM90_DECODE_THREADS (2 * GROUP_THREADS)

typedef struct Sm90DecodeParams {
    DecodeParams common;
    int32_t slab_rows;
    TensorMap keys, late_keys, blank;
} Sm90DecodeParams;

#define JOIN_THREADS 128

/* A tensor in any dtype, for the kernels whose speed does not depend on that. */
enum { IS_F32 = 1, IS_BF16 = 2, IS_F16 = 3, IS_E4M3 = 5 }; /* as in cattn.h */

typedef struct Elements {
    View view;
    int32_t dtype;         /* 0 if there is no such tensor */
    bool has_whole_pieces; /* each PIECE_COLUMNS elements of a row are contiguous and aligned */
} Elements;

#define APPEND_THREADS 256

/* Of K, of V and of Q. */
typedef struct Transfer {
    Elements to, from;
    Numbers scale;
    int32_t heads, dim, pairs; /* pairs: that are turned */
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
