#include "cuda/host/row_stats.h"

#include "base/error.h"
#include "cuda/host/launch.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/tensor_map.h"

#include <math.h>

#define CLEARED_BY_THREAD 512 /* bytes, at most */

static cattn_status launch_prepare(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    PrepareParams params = {.out = cattn_view(&p->out),
                            .out_remainder = cattn_view(&p->out_remainder),
                            .dout = cattn_view(&p->dout),
                            .lse = cattn_view(&p->lse),
                            .lse_remainder = cattn_view(&p->lse_remainder),
                            .dlse = cattn_view(&p->dlse),
                            .row_stats = job->row_stats,
                            .sums = job->to_clear,
                            .sums_bytes = job->bytes_to_clear,
                            .extent = cattn_extent(&p->out),
                            .out_dtype = p->out.dtype,
                            .share = FP32_SHARE(0),
                            .has_padding = p->queries.lengths || p->queries.starts,
                            .has_inverse = isfinite(cattn_last_factor(p).inverse)};
    if (p->q.dtype == CATTN_F16) {
        params.v = cattn_elements(&p->v);
        params.value_norms = job->value_norms;
        params.of_values = cattn_extent(&p->v);
    }
    for (int i = 0; i < job->launch_count; i++) {
        const Choice *choice = &job->launches[i].choice;
        const Variant *variant = &choice->kernel->variant;
        params.queues[i] = choice->schedule.queue;
        params.share = FP32_SHARE(variant->dim);
    }
    int64_t rows = max64(params.extent.rows, params.of_values.rows);
    int64_t threads = max64(rows * PREPARE_LANES, job->bytes_to_clear / CLEARED_BY_THREAD);
    int64_t blocks = max64(CEIL_DIV(threads, PREPARE_THREADS), 1);
    return cattn_launch(helper_for(PREPARE, p->q.dtype), job->gpu, stream, blocks, &params);
}

/* Where there are heads enough to fill the GPU, a warp for each wastes fewer threads. */
static cattn_status launch_dscore_scale(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    int64_t heads = (int64_t)p->sequences * p->kv_heads;
    int64_t most_blocks = blocks_to_fill(job->gpu, DSCORE_SCALE_THREADS);
    DscoreScaleParams params = {.row_stats = job->row_stats,
                                .value_norms = job->value_norms,
                                .queries = p->queries,
                                .keys = p->keys,
                                .sequences = p->sequences,
                                .kv_heads = p->kv_heads,
                                .group = p->heads / p->kv_heads,
                                .team = heads > 2 * most_blocks ? 32 : DSCORE_SCALE_THREADS,
                                .dropout_factor = p->dropout.threshold ? p->dropout.factor : 1};
    int64_t blocks = min64(CEIL_DIV(heads * params.team, DSCORE_SCALE_THREADS), most_blocks);
    return cattn_launch(&cattn_helper_kernels[SCALE_DSCORES], job->gpu, stream, blocks, &params);
}

cattn_status cattn_launch_row_stats(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    TRY(launch_prepare(job, stream));
    bool has_fp16_dscores = p->q.dtype == CATTN_F16 && p->sequences && p->kv_heads;
    return has_fp16_dscores ? launch_dscore_scale(job, stream) : CATTN_OK;
}
