/* What the host passes to each kernel. */
#ifndef CATTN_CUDA_ABI_PARAMS_H
#define CATTN_CUDA_ABI_PARAMS_H

#include "base/sequences.h"
#include "base/visible.h"
#include "cuda/abi/layout.h"

/* The planner leaves an Agenda in the workspace. For a ragged batch, one Entry follows it for each
 * sequence that has queries, longest first. */
typedef struct __attribute__((aligned(16))) Entry {
    int32_t first_tile; /* the tiles of all earlier entries, for one head */
    Span queries, keys;
} Entry;

typedef struct __attribute__((aligned(16))) Agenda {
    uint32_t claimed;       /* tiles handed out, past each block's first */
    int32_t entries, tiles; /* of a ragged batch; tiles for one head */
} Agenda;

/* The work of one call, in tiles of queries. */
typedef struct Work {
    Sequences queries, keys;
    Agenda *agenda; /* NULL if the tiles are dealt out in a fixed order */
    Visibility rules;
    int32_t sequences, heads;
    int32_t heads_per_kv_head;
    int32_t most_tiles;   /* for one head: exact for a dense batch, a bound for a ragged one */
    int32_t section_keys; /* how many keys, over all KV heads, to keep in the L2 cache at once */
} Work;

INLINE bool work_is_ragged(const Work *work) {
    return is_ragged(&work->queries) || is_ragged(&work->keys);
}

typedef struct ForwardParams {
    TensorMap q, k, v, out;
    Work work;
    View out_fp32, lse; /* data is NULL if not wanted; out_fp32 replaces the map `out` */
    int32_t value_dim;
    /* A score is sign * scale * q.k. The sign is 1, -1 or 0, and the scale above 0. */
    float sign, scale, scale_log2;
} ForwardParams;

#define PLANNER_THREADS 256

typedef struct PlannerParams {
    Work work;
    int32_t tile_queries;
    View out, lse;     /* where to clear the unused queries */
    int32_t out_batch; /* their first axis */
    int32_t row_bytes; /* of out: contiguous, aligned to 8 and a multiple of it */
} PlannerParams;

#define COPY_THREADS 256

typedef struct CopyParams {
    View to, from;
    int64_t rows; /* batch * tokens * heads */
    int32_t tokens, heads, dim, element_bytes;
} CopyParams;

#endif
