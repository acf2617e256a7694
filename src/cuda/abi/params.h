/* What the host passes to each kernel.
 *
 * An attention kernel works on tiles of scores. Its rows stay resident on a multiprocessor while
 * its columns stream past, and it adds up one or two outputs for each row:
 *
 *     part           resident   streamed   outputs
 *     FORWARD        Q          K, V       out
 *     BACKWARD_DQ    Q, dout    K, V       dQ
 *     BACKWARD_DKV   K, V       Q, dout    dK, dV
 *     BACKWARD_DK    K, V       Q, dout    dK       } for heads so wide that the registers
 *     BACKWARD_DV    K          Q, dout    dV       } cannot hold both
 *     BACKWARD_DQKV  K, V       Q, dout    dK, dV   and it adds to dQ in memory, in no fixed order
 */
#ifndef CATTN_CUDA_ABI_PARAMS_H
#define CATTN_CUDA_ABI_PARAMS_H

#include "base/sequences.h"
#include "base/visible.h"
#include "cuda/abi/modifiers.h"

/* Macros, so that a kernel can test its -DPART with the preprocessor. */
#define FORWARD 0
#define BACKWARD_DQ 1
#define BACKWARD_DKV 2
#define BACKWARD_DK 3
#define BACKWARD_DV 4
#define BACKWARD_DQKV 5
#define ROWS_ARE_KEYS(part) ((part) >= BACKWARD_DKV)
#define RESIDENTS_OF(part) ((part) == FORWARD || (part) == BACKWARD_DV ? 1 : 2)
#define OUTPUTS_OF(part) ((part) == BACKWARD_DKV || (part) == BACKWARD_DQKV ? 2 : 1)

/* An Agenda lies in the workspace. For a ragged batch the planner puts one Entry after it for each
 * sequence that has rows, longest first. */
typedef struct __attribute__((aligned(16))) Entry {
    int32_t first_tile; /* the tiles of all earlier entries, for one head */
    int32_t sequence;
    Span rows, columns;
} Entry;

typedef struct __attribute__((aligned(16))) Agenda {
    uint32_t claimed;       /* tiles handed out */
    int32_t entries, tiles; /* of a ragged batch; tiles for one head */
} Agenda;

/* The work of one kernel. Output head h has the resident head h / splits. It streams `repeats`
 * heads, one after another, from h * repeats / sharers on. */
typedef struct Work {
    Sequences rows, columns;
    Agenda *agenda; /* NULL if the tiles are dealt out in a fixed order */
    Visibility rules;
    int32_t sequences, heads;
    int32_t splits, repeats, sharers;
    int32_t most_tiles;      /* for one head: exact for a dense batch, a bound for a ragged one */
    int32_t section_columns; /* how many, over all heads, to keep in the L2 cache at once */
    bool head_by_head;       /* through a dense batch, whose sequences share each head's bias */
} Work;

INLINE bool work_is_ragged(const Work *work) {
    return is_ragged(&work->rows) || is_ragged(&work->columns);
}

/* The tensor cores round their sums towards zero, by about 1e-7 for every 16 terms. So a sum stays
 * in their accumulators for this many columns at most, and is then set aside in the workspace. */
#define LONGEST_SUM 32768
#define ASIDE_FLOATS(tile_rows, output_columns) ((tile_rows) * ((output_columns) + 4))

/* How an attention kernel overlaps its neighbours on the stream.
 *
 * Usually a kernel lets the next one start at once, and that one waits for it to end before it
 * touches global memory. But the parts of one backward pass need nothing from each other, so they
 * run as a relay, each on the multiprocessors that the one before it has left. The first waits for
 * the inputs before it lets the second start. The others then need not wait at all, except that one
 * of their blocks does so before it ends, which keeps the stream's order for what follows.
 *
 * A kernel that started early would sit on the spare multiprocessors, so with those none may.
 */
enum { USUAL, OPENS_RELAY, FOLLOWS_IN_RELAY, STARTS_NO_OTHER };

/* BACKWARD_DQKV adds up dQ in fp32 as [batch, head, strip, token, STRIP_COLUMNS], so that a warp's
 * 16 queries are one run of memory. As a View, its last axis is the strip. Within a row, the
 * pieces are swizzled by the token, which lets a warp assemble them without bank conflicts. */
#define STRIP_COLUMNS 64
#define STRIP_ROW_BYTES (STRIP_COLUMNS * 4)
#define PIECE_COLUMNS 8

INLINE uint32_t piece_offset(uint32_t piece, uint32_t token) {
    return (piece ^ token % 4) * PIECE_COLUMNS * 4;
}

typedef struct AttentionParams {
    TensorMap resident[2], streamed[2], outputs[2], blank;
    Work work;
    View outputs_fp32[2]; /* if the first one's data is not NULL, they replace the maps */
    int32_t input_dims[2], output_dims[2];
    View dq_sums;
    View lse;      /* forward: written if its data is not NULL */
    View prepared; /* backward: LSE_LOG2 and DELTA */
    float *aside;  /* [blocks][ASIDE_FLOATS]; NULL if no sum can pass LONGEST_SUM */
    int32_t overlap;
    /* A score is sign * scale * x, where x is q.k or what the modifiers have made of it. Forward,
     * the sign is 1, -1 or 0 and the scale above 0. Backward, the sign is 1, and `scale` is instead
     * the problem's own, for dQ and dK. */
    float sign, scale, scale_log2;
    Numbers sinks; /* forward */
} AttentionParams;

/* For the variants that are not PLAIN. */
typedef struct ModifiedParams {
    AttentionParams attention;
    TensorMap bias;
    Modifiers modifiers;
} ModifiedParams;

#define DBIAS_THREADS (3 * GROUP_THREADS)
#define DBIAS_TILE 128 /* queries, and keys */

typedef struct DbiasParams {
    TensorMap of_queries[2], of_keys[2]; /* Q and dout; K and V */
    TensorMap bias, blank;
    Modifiers modifiers;
    Sequences queries, keys;
    Visibility rules;
    int32_t sequences, heads, group;
    int32_t input_dims[2];
    View prepared;
    Numbers dbias;
    int32_t shape[4];  /* of dbias: sequences, queries, heads, keys */
    uint32_t steps[4]; /* that each of its tiles sums along those axes */
    uint32_t tiles;
    /* With more than one split, each takes a share of every tile's steps, and `dbias` is their fp32
     * sums, one split after another along its first axis. */
    uint32_t splits;
} DbiasParams;

#define ADD_SPLITS_THREADS 256

typedef struct AddSplitsParams {
    Numbers to;
    const float *from; /* [splits] dense copies of `to` */
    Extent extent;
    int32_t splits;
} AddSplitsParams;

#define DSINKS_THREADS 1024

typedef struct DsinksParams {
    Numbers sinks, dsinks;
    View lse, prepared;
    Sequences queries;
    int32_t sequences, batch;
} DsinksParams;

/* The two floats that the backward pass needs of each query, as the last axis of a View. */
enum { LSE_LOG2, DELTA };

#define PREPARE_THREADS 256
#define PREPARE_LANES 8 /* to a query */
#define MOST_PARTS 3

typedef struct PrepareParams {
    View out, dout; /* with contiguous, aligned rows */
    View lse, dlse; /* dlse.data may be NULL */
    View prepared;
    char *dq_sums; /* to clear */
    int64_t dq_sums_bytes;
    Agenda *agendas[MOST_PARTS]; /* to reset; some may be NULL */
    Extent extent;               /* of out */
    bool out_is_fp32;
} PrepareParams;

#define PLANNER_THREADS 256

/* The rows of a tensor, contiguous and aligned to 4 bytes, and what to fill unused ones with. */
typedef struct Filling {
    View view;
    int32_t words; /* in a row; 0 if there is no tensor */
    float value;
} Filling;

typedef struct PlannerParams {
    Work work;
    Filling fillings[2];
    int32_t batch; /* their first axis */
    int32_t tile_rows;
} PlannerParams;

#define COPY_THREADS 256

typedef struct CopyParams {
    View to, from;
    Extent extent;
    int32_t element_bytes;
} CopyParams;

#define GATHER_THREADS 256

/* to[batch, token, head] = scale * the sum of from[batch, token, head * splits + s], rounded. */
typedef struct GatherParams {
    View to, from; /* 16-bit, and fp32 by strips; both have whole pieces */
    Extent extent; /* of `to` */
    int32_t splits;
    float scale;
    bool swizzled;
} GatherParams;

#endif
