#include "cuda/host/enqueue.h"

#include "base/error.h"
#include "cuda/host/attention.h"
#include "cuda/host/cache.h"
#include "cuda/host/fill.h"
#include "cuda/host/launch.h"
#include "cuda/host/modifier_gradients.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/row_stats.h"
#include "cuda/host/staging.h"
#include "cuda/host/tensor_map.h"

static cattn_status launch_scheduler(const Job *job, const Launch *launch, CUstream stream) {
    const Choice *choice = &launch->choice;
    const Variant *variant = &choice->kernel->variant;
    SchedulerParams params = {
        .schedule = choice->schedule,
        .tile_tokens = units_of_tile(variant) * choice->schedule.packing.tokens,
        .rows_left_out = job->of_short.kernel ? LONGEST_SHORT : job->decoding.most_queries,
        .columns_left_out = job->of_short.kernel ? LONGEST_SHORT : INT32_MAX,
        .headings = launch->partials.headings,
        .arrivals = launch->fixed.arrivals,
        .slots = choice->slots,
        .tile_columns = tile_columns(variant),
        .places = choice->places,
        .limits = split_limits(variant),
        .costs = {(float)variant->block_cost, (float)variant->tile_cost}};
    return cattn_launch(&cattn_helper_kernels[SCHEDULER], job->gpu, stream, 1, &params);
}

/* `params` says where the sums are. */
static cattn_status launch_gather(const cattn_tensor *to, GatherParams params, const Gpu *gpu,
                                  CUstream stream) {
    if (is_empty(to))
        return CATTN_OK;
    params.to = cattn_view(to);
    params.tokens = (int32_t)to->shape[TOKEN];
    params.threads_of_row = CEIL_DIV(to->shape[DIM], PIECE_COLUMNS);
    cattn_tensor rows = *to;
    if (params.order == INTERLEAVED) {
        rows.shape[TOKEN] = CEIL_DIV(params.tokens, INTERLEAVED_TOKENS);
        params.threads_of_row = ROUND_UP(params.threads_of_row * INTERLEAVED_TOKENS, 32);
    }
    params.extent = cattn_extent(&rows);
    int64_t threads = params.extent.rows * params.threads_of_row;
    return cattn_launch(helper_for(GATHER, to->dtype), gpu, stream,
                        CEIL_DIV(threads, GATHER_THREADS), &params);
}

static cattn_status launch_gathers(const Job *job, const Launch *launch, CUstream stream) {
    int32_t splits = output_splits(&launch->choice);
    for (int which = 0; splits > 1 && which < OUTPUTS_OF(part_of(launch)); which++) {
        GatherParams params = {.from = cattn_view(&launch->outputs[which]),
                               .splits = adds_up_splits(launch->choice.kernel) ? 1 : splits,
                               .scale = 1};
        params.from.dim_stride = PANEL_ROW_BYTES;
        TRY(launch_gather(launch->results[which], params, job->gpu, stream));
    }
    if (part_of(launch) != BACKWARD_DQKV)
        return CATTN_OK;
    GatherParams params = {.from = job->dq_sums,
                           .row_stats = job->row_stats,
                           .splits = 1,
                           .scale = (float)job->staged.scale,
                           .order = job->family == SM90 ? SWIZZLED : INTERLEAVED};
    return launch_gather(&job->staged.dq, params, job->gpu, stream);
}

static cattn_status make_summaries(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    if (is_given(&p->mask) && !p->mask_summary.bytes)
        TRY(cattn_launch_summarize(&p->mask, (void *)p->mask_summary.data, job->gpu, stream));
    if (is_given(&p->bias) && !p->bias_summary.bytes)
        TRY(cattn_launch_summarize(&p->bias, (void *)p->bias_summary.data, job->gpu, stream));
    if (p->mask_mod && !p->mask_mod_summary.bytes)
        TRY(cattn_launch_classify(p, (void *)p->mask_mod_summary.data, false, job->gpu, stream));
    return CATTN_OK;
}

cattn_status cattn_enqueue_job(const Problem *p, const Job *job, CUstream stream) {
    const Launch *launches = job->launches, *end = launches + job->launch_count;
    const bool has_captured_sums = p->score_mod && is_backward(p);
    if (has_captured_sums)
        TRY(cattn_clear_captured_sums(p, job->captured_sums, stream));
    if (p->append)
        TRY(cattn_launch_append(p->append, job->lost_token, job->gpu, stream));
    TRY(cattn_copy_inputs(p, job, stream));
    if (job->launch_count > 0 || needs_dbias_kernel(job))
        TRY(make_summaries(job, stream));
    /* A dense batch's tile queue is only a counter, which the backward resets as it prepares. */
    for (const Launch *launch = launches; launch < end; launch++)
        if (launch->choice.needs_queue && (has_ragged_side(p) || !is_backward(p)))
            TRY(launch_scheduler(job, launch, stream));
    if (is_backward(p))
        TRY(cattn_launch_row_stats(job, stream));
    if (!is_empty(&p->dsinks))
        TRY(cattn_launch_dsinks(job, stream));
    for (const Launch *launch = launches; launch < end; launch++)
        TRY(cattn_launch_attention(job, launch, stream));
    for (const Launch *launch = launches; launch < end; launch++)
        TRY((launch->partials.headings ? cattn_combine_splits : launch_gathers)(job, launch,
                                                                                stream));
    if (job->of_short.kernel) /* after the gathers, which write its rows too */
        TRY(cattn_launch_short_sequences(job, stream));
    if (job->decoding.kernel && p->sequences)
        TRY(cattn_launch_decoding(job->decoded, &job->decoding, job->lost_token, job->gpu, stream));
    if (!p->weighing)
        TRY(cattn_launch_fill(job, stream));
    if (!is_empty(&p->dbias))
        TRY(cattn_launch_dbias(job, stream));
    if (has_captured_sums)
        TRY(cattn_launch_add_copies(p, job->captured_sums, job->gpu, stream));
    return cattn_copy_results(p, job, stream);
}
