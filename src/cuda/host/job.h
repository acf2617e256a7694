/* All that is decided about a call before anything is launched: its kernels, and its workspace. */
#ifndef CATTN_CUDA_HOST_JOB_H
#define CATTN_CUDA_HOST_JOB_H

#include "cuda/host/choose.h"
#include "cuda/host/decode.h"
#include "cuda/host/functions.h"
#include "cuda/host/short.h"

/* One launch of an attention kernel. The pointers lead into the job's `staged`. */
typedef struct Launch {
    Choice choice;
    const cattn_tensor *resident[2], *streamed[2], *results[2];
    cattn_tensor outputs[2]; /* the results, or fp32 sums for them if a backward is split */
    cattn_tensor half_of_v;  /* in a forward that takes V in two halves */
    int64_t first_column;    /* of that half */
    float *aside;
    Partials partials;
    FixedPartials fixed; /* in their place, with fixed splits */
} Launch;

static inline int32_t part_of(const Launch *launch) {
    return launch->choice.kernel->variant.part;
}

typedef struct Job {
    Gpu *gpu;
    Family family;
    bool is_forced; /* by CATTN_CUDA_KERNEL */
    Arena workspace;
    /* The problem, with a dense stand-in in the workspace for each tensor that the kernels cannot
     * use where it is or as it is, and room for each summary that the caller did not give. */
    Problem staged;
    /* What a decode kernel gets: `staged`, or if that has FP8 queries the same with wide ones. */
    const Problem *decoded;
    Problem with_wide_queries;
    Tangents tangents; /* of `staged` */
    Launch launches[MOST_LAUNCHES];
    int launch_count;
    Decoding decoding;
    ShortLaunch of_short;
    bool *lost_token; /* [sequence], if the problem has an append */
    View row_stats;   /* in the backward pass */
    View value_norms; /* likewise, in fp16 */
    View dq_sums;     /* for BACKWARD_DQKV; otherwise zero */
    char *to_clear;   /* those, and any that the splits of dK and dV add to */
    int64_t bytes_to_clear;
    int32_t dbias_splits;
    float *dbias_sums;                         /* of the splits, if there are several */
    CapturedSums captured_sums[MOST_CAPTURED]; /* of a backward pass with a score function */
    int32_t multiprocessors;                   /* that it may use */
} Job;

/* Whether the kernel that does nothing else must find it. */
static inline bool needs_dbias_kernel(const Job *job) {
    return !is_empty(&job->staged.dbias) && !job->of_short.dbias_splits;
}

static inline int64_t queue_bytes(const Problem *p) {
    return (int64_t)(sizeof(TileQueue) + (has_ragged_side(p) ? p->sequences : 0) * sizeof(Entry));
}

/* A JVP has a few more sums than its outputs do. */
static inline int64_t aside_bytes(const Variant *variant) {
    int32_t widths = OUTPUTS_OF(variant->part) + (variant->part == JVP);
    return ASIDE_FLOATS(tile_rows(variant), widths * variant->dim) * (int64_t)sizeof(float);
}

/* Before the first is set aside. */
static inline int64_t longest_sum(const Variant *variant) {
    return has_fixed_splits(variant) ? SMALLEST_FIXED_SPLIT
                                     : LONGEST_SUM(element_bytes(variant->dtype));
}

static inline int64_t panel_bytes(const Problem *p) {
    return ROUND_UP(p->queries.tokens, INTERLEAVED_TOKENS) * (int64_t)PANEL_ROW_BYTES;
}

/* FP8 keys outside a cache stay so only for a forward kernel that multiplies them in FP8. */
static inline bool may_decode(const Problem *p) {
    return pass_of(p) == FORWARD && (p->has_cache || !has_fp8_queries(p));
}

/* Fills in a job whose `gpu` is set. With a NULL workspace it only counts the bytes. */
cattn_status cattn_arrange_job(const Problem *problem, int64_t spare_multiprocessors,
                               void *workspace, Job *job);

/* Points a forward job without a workspace at other q, k, v, out and lse of the same layouts. It
 * declines if the job might then be arranged in another way. */
bool cattn_move_job(const Problem *problem, Job *job);

/* Enough for this job, and for any with fewer sequences or tokens. */
size_t cattn_workspace_bound(const Job *job);

#endif
