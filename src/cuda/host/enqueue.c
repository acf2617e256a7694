#include "cuda/host/enqueue.h"

#include "base/error.h"
#include "cuda/host/modifier_gradients.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/tensor_map.h"

#include <math.h>

#define LOG2_E 1.4426950408889634

/* Between a caller's tensor and its stand-in, if it has one. */
static cattn_status copy(const cattn_tensor *to, const cattn_tensor *from, const Gpu *gpu,
                         CUstream stream) {
    if (to->data == from->data || is_empty(to))
        return CATTN_OK;
    CopyParams params = {cattn_view(to), cattn_view(from), cattn_extent(to),
                         (int32_t)element_bytes(to->dtype)};
    int64_t resident_blocks = (int64_t)gpu->multiprocessors * (2048 / COPY_THREADS);
    int64_t blocks = min64(CEIL_DIV(params.extent.rows, COPY_THREADS / 32), resident_blocks);
    return cattn_launch(helper_for(COPY, to->dtype), gpu, stream, blocks, &params);
}

static cattn_status copy_inputs(const Problem *p, const Job *job, CUstream stream) {
    TRY(copy(&job->staged.q, &p->q, job->gpu, stream));
    TRY(copy(&job->staged.k, &p->k, job->gpu, stream));
    TRY(copy(&job->staged.v, &p->v, job->gpu, stream));
    if (!is_backward(p))
        return CATTN_OK;
    TRY(copy(&job->staged.out, &p->out, job->gpu, stream));
    return copy(&job->staged.dout, &p->dout, job->gpu, stream);
}

static cattn_status copy_results(const Problem *p, const Job *job, CUstream stream) {
    if (!is_backward(p))
        return copy(&p->out, &job->staged.out, job->gpu, stream);
    TRY(copy(&p->dq, &job->staged.dq, job->gpu, stream));
    TRY(copy(&p->dk, &job->staged.dk, job->gpu, stream));
    return copy(&p->dv, &job->staged.dv, job->gpu, stream);
}

static int32_t kind_of(const Part *part) {
    return part->choice.kernel->variant.part;
}

static Filling filling_of(const cattn_tensor *tensor, float value) {
    int64_t words = CEIL_DIV(tensor->shape[DIM] * element_bytes(tensor->dtype), 4);
    return (Filling){cattn_view(tensor), (int32_t)words, value};
}

static cattn_status launch_planner(const Job *job, const Part *part, CUstream stream) {
    PlannerParams params = {.work = part->choice.work,
                            .batch = (int32_t)part->outputs[0].shape[BATCH],
                            .tile_rows = tile_rows(&part->choice.kernel->variant)};
    for (int which = 0; which < OUTPUTS_OF(kind_of(part)); which++)
        params.fillings[which] = filling_of(&part->outputs[which], 0);
    if (kind_of(part) == FORWARD)
        params.fillings[1] = filling_of(&job->staged.lse, -INFINITY);
    int64_t to_look_up =
        is_ragged(&params.work.rows) ? (int64_t)params.batch * params.work.rows.tokens : 0;
    int64_t fillers =
        min64(CEIL_DIV(to_look_up, PLANNER_THREADS), 2 * (int64_t)job->gpu->multiprocessors);
    return cattn_launch(helper_for(PLANNER, job->staged.q.dtype), job->gpu, stream, 1 + fillers,
                        &params);
}

static cattn_status launch_prepare(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    PrepareParams params = {.out = cattn_view(&p->out),
                            .dout = cattn_view(&p->dout),
                            .lse = cattn_view(&p->lse),
                            .dlse = cattn_view(&p->dlse),
                            .prepared = job->prepared,
                            .dq_sums = job->dq_sums.data,
                            .dq_sums_bytes = p->q.shape[BATCH] * job->dq_sums.batch_stride,
                            .extent = cattn_extent(&p->out),
                            .out_is_fp32 = p->out.dtype == CATTN_F32};
    for (int i = 0; i < job->part_count; i++)
        params.agendas[i] = job->parts[i].choice.work.agenda;
    int64_t blocks = max64(CEIL_DIV(params.extent.rows * PREPARE_LANES, PREPARE_THREADS), 1);
    return cattn_launch(helper_for(PREPARE, p->q.dtype), job->gpu, stream, blocks, &params);
}

/* The online softmax looks for the largest score before it scales, so it needs a scale above 0. */
static void set_scale(const Problem *p, AttentionParams *params) {
    double scale = cattn_last_factor(p);
    params->sign = 1;
    if (!is_backward(p) && (float)scale <= 0) {
        params->sign = (float)scale < 0 ? -1 : 0;
        scale = (float)scale < 0 ? -scale : 1;
    }
    params->scale = (float)(is_backward(p) ? p->scale : scale);
    params->scale_log2 = (float)(scale * LOG2_E);
}

static int32_t overlap_of(const Job *job, const Part *part) {
    if (job->multiprocessors < job->gpu->multiprocessors)
        return STARTS_NO_OTHER;
    if (job->part_count == 1)
        return USUAL;
    return part == job->parts ? OPENS_RELAY : FOLLOWS_IN_RELAY;
}

/* If a head is a whole box narrower than the kernel's, a group with no rows takes part, or a bias
 * ends in a block's first box. */
static bool may_load_empty_boxes(const Variant *variant, const Problem *p) {
    return ROUND_UP(p->dim, BOX_COLUMNS) < variant->dim ||
           ROUND_UP(p->value_dim, BOX_COLUMNS) < variant->value_dim ||
           variant->part == BACKWARD_DQKV || variant->features == BIASED;
}

static cattn_status launch_modified(const Job *job, const Part *part,
                                    const AttentionParams *attention, CUstream stream) {
    Kernel *kernel = part->choice.kernel;
    ModifiedParams params = {.attention = *attention,
                             .modifiers = cattn_describe_modifiers(&job->staged)};
    if (kernel->variant.features == BIASED)
        TRY(cattn_map_bias(&job->staged,
                           ROWS_ARE_KEYS(kind_of(part)) ? kernel->variant.tile_queries : GROUP_ROWS,
                           &params.bias));
    return cattn_launch(kernel, job->gpu, stream, part->choice.blocks, &params);
}

static cattn_status launch_part(const Job *job, const Part *part, CUstream stream) {
    const Problem *p = &job->staged;
    Kernel *kernel = part->choice.kernel;
    AttentionParams params = {.work = part->choice.work,
                              .lse = cattn_view(&p->lse),
                              .prepared = job->prepared,
                              .input_dims = {p->dim, p->value_dim},
                              .dq_sums = job->dq_sums,
                              .aside = part->aside,
                              .overlap = overlap_of(job, part),
                              .sinks = cattn_numbers(&p->sinks)};
    set_scale(p, &params);
    if (may_load_empty_boxes(&kernel->variant, p))
        TRY(cattn_map_blank(&p->q, &params.blank));
    for (int which = 0; which < RESIDENTS_OF(kind_of(part)); which++)
        TRY(cattn_map_tensor(part->resident[which], GROUP_ROWS, &params.resident[which]));
    for (int which = 0; which < 2; which++)
        TRY(cattn_map_tensor(part->streamed[which], tile_columns(&kernel->variant),
                             &params.streamed[which]));
    for (int which = 0; which < OUTPUTS_OF(kind_of(part)); which++) {
        const cattn_tensor *output = &part->outputs[which];
        params.output_dims[which] = (int32_t)output->shape[DIM];
        if (output->dtype == CATTN_F32)
            params.outputs_fp32[which] = cattn_view(output);
        else
            TRY(cattn_map_tensor(output, GROUP_ROWS, &params.outputs[which]));
    }
    if (kernel->variant.features != PLAIN)
        return launch_modified(job, part, &params, stream);
    return cattn_launch(kernel, job->gpu, stream, part->choice.blocks, &params);
}

/* `params` says where the sums are. */
static cattn_status launch_gather(const cattn_tensor *to, GatherParams params, const Gpu *gpu,
                                  CUstream stream) {
    if (is_empty(to))
        return CATTN_OK;
    params.to = cattn_view(to);
    params.extent = cattn_extent(to);
    int64_t threads = params.extent.rows * CEIL_DIV(params.extent.dim, PIECE_COLUMNS);
    return cattn_launch(helper_for(GATHER, to->dtype), gpu, stream,
                        CEIL_DIV(threads, GATHER_THREADS), &params);
}

static cattn_status launch_gathers(const Job *job, const Part *part, CUstream stream) {
    int32_t splits = part->choice.work.splits;
    for (int which = 0; splits > 1 && which < OUTPUTS_OF(kind_of(part)); which++) {
        GatherParams params = {
            .from = cattn_view(&part->outputs[which]), .splits = splits, .scale = 1};
        params.from.dim_stride = STRIP_ROW_BYTES;
        TRY(launch_gather(part->results[which], params, job->gpu, stream));
    }
    if (kind_of(part) != BACKWARD_DQKV)
        return CATTN_OK;
    GatherParams params = {
        .from = job->dq_sums, .splits = 1, .scale = (float)job->staged.scale, .swizzled = true};
    return launch_gather(&job->staged.dq, params, job->gpu, stream);
}

static cattn_status make_summaries(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    if (is_given(&p->mask) && !p->mask_summary.bytes)
        TRY(cattn_launch_summarize(&p->mask, (void *)p->mask_summary.data, job->gpu, stream));
    if (is_given(&p->bias) && !p->bias_summary.bytes)
        TRY(cattn_launch_summarize(&p->bias, (void *)p->bias_summary.data, job->gpu, stream));
    return CATTN_OK;
}

cattn_status cattn_enqueue_job(const Problem *p, const Job *job, CUstream stream) {
    const Part *parts = job->parts, *end = parts + job->part_count;
    TRY(copy_inputs(p, job, stream));
    TRY(make_summaries(job, stream));
    /* A dense batch's agenda is only a counter, which the backward resets as it prepares. */
    for (const Part *part = parts; part < end; part++)
        if (has_ragged_side(p) || (part->choice.needs_agenda && !is_backward(p)))
            TRY(launch_planner(job, part, stream));
    if (is_backward(p))
        TRY(launch_prepare(job, stream));
    if (!is_empty(&p->dsinks))
        TRY(cattn_launch_dsinks(job, stream));
    for (const Part *part = parts; part < end; part++)
        TRY(launch_part(job, part, stream));
    for (const Part *part = parts; part < end; part++)
        TRY(launch_gathers(job, part, stream));
    if (!is_empty(&p->dbias))
        TRY(cattn_launch_dbias(job, stream));
    return copy_results(p, job, stream);
}
