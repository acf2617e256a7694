#include "cuda/host/job.h"

#include "base/error.h"
#include "cuda/host/cache.h"
#include "cuda/host/forced.h"
#include "cuda/host/fp8.h"
#include "cuda/host/modifier_gradients.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/split_kv.h"
#include "cuda/host/staging.h"
#include "cuda/host/tensor_map.h"

#include <math.h>

static void find_room_for_summary(Arena *arena, const cattn_tensor *tensor, Summary *summary) {
    if (is_given(tensor) && !summary->bytes)
        summary->data = take(arena, (int64_t)cattn_cuda_summary_bytes(tensor));
}

/* The table in abi/params.h. */
static void assign_tensors(int32_t part, const Problem *p, Launch *launch) {
    const cattn_tensor *of_queries[] = {&p->q, &p->dout}, *of_keys[] = {&p->k, &p->v};
    const cattn_tensor *first_result[] = {
        [FORWARD] = &p->out,    [BACKWARD_DQ] = &p->dq, [BACKWARD_DKV] = &p->dk,
        [BACKWARD_DK] = &p->dk, [BACKWARD_DV] = &p->dv, [BACKWARD_DQKV] = &p->dk};
    for (int which = 0; which < 2; which++) {
        launch->resident[which] = (ROWS_ARE_KEYS(part) ? of_keys : of_queries)[which];
        launch->streamed[which] = (ROWS_ARE_KEYS(part) ? of_queries : of_keys)[which];
    }
    launch->results[0] = first_result[max32(part, FORWARD)];
    launch->results[1] = &p->dv;
    if (part == JVP) {
        launch->resident[1] = &p->tangents->q;
        launch->results[1] = &p->tangents->out;
    }
}

static void take_partials(Arena *arena, const Problem *p, Launch *launch) {
    const Choice *choice = &launch->choice;
    const Packing *packing = &choice->schedule.packing;
    launch->partials = (Partials){0};
    launch->fixed = (FixedPartials){0};
    if (choice->slots && has_fixed_splits(&choice->kernel->variant))
        launch->fixed = cattn_take_fixed_partials(arena, &choice->kernel->variant, choice->slots);
    else if (choice->slots)
        launch->partials =
            cattn_take_partials(arena, &choice->kernel->variant, choice->slots, packing->heads,
                                packing->heads * min32(packing->tokens, p->queries.tokens));
}

static cattn_status add_launch(int32_t part, const Resources *resources, Job *job) {
    const Problem *p = &job->staged;
    Arena *arena = &job->workspace;
    Launch *launch = &job->launches[job->launch_count++];
    TRY(cattn_choose(part, p, resources, &launch->choice));
    assign_tensors(part, p, launch);
    launch->first_column = 0;

    Schedule *schedule = &launch->choice.schedule;
    if (launch->choice.needs_queue)
        schedule->queue = take(arena, queue_bytes(p));

    const Variant *variant = &launch->choice.kernel->variant;
    int64_t blocks =
        (int64_t)schedule->repeats * CEIL_DIV(schedule->columns.tokens, tile_columns(variant));
    bool sums_are_long = blocks > longest_sum(variant) / tile_columns(variant);
    launch->aside =
        sums_are_long ? take(arena, launch->choice.blocks * aside_bytes(variant)) : NULL;
    take_partials(arena, p, launch);

    for (int which = 0; which < OUTPUTS_OF(part); which++) {
        cattn_tensor *output = &launch->outputs[which];
        *output = *launch->results[which];
        if (output_splits(&launch->choice) > 1) {
            output->dtype = CATTN_F32;
            if (!adds_up_splits(launch->choice.kernel))
                output->shape[HEAD] *= output_splits(&launch->choice);
            cattn_move_to_workspace(arena, output);
        }
    }
    return CATTN_OK;
}

static void keep_columns(cattn_tensor *tensor, int64_t first, int64_t most) {
    if (tensor->data)
        tensor->data = (char *)tensor->data + first * element_bytes(tensor->dtype);
    tensor->shape[DIM] = min64(tensor->shape[DIM] - first, most);
}

/* Where V is wider than the kernel's sums, the weights are found once for each half of it. */
static cattn_status add_forward_launches(const Resources *resources, Job *job) {
    const Problem *p = &job->staged;
    if (pass_of(p) != FORWARD)
        return add_launch(pass_of(p), resources, job);
    if (job->of_short.takes_all)
        return CATTN_OK;
    if (may_decode(p) && !job->of_short.kernel) {
        if (has_fp8_queries(p)) {
            job->with_wide_queries = *p;
            job->decoded = &job->with_wide_queries;
            cattn_stage_fp8_inputs(&job->workspace, &job->with_wide_queries, false);
        }
        TRY(cattn_arrange_decoding(job->decoded, resources, &job->workspace, &job->decoding));
        if (job->decoding.kernel && job->decoding.most_queries >= p->queries.tokens)
            return CATTN_OK;
    }
    Resources own = *resources;
    own.shares_batch = job->decoding.kernel || job->of_short.kernel;
    TRY(add_launch(FORWARD, &own, job));
    int32_t width = job->launches[0].choice.kernel->variant.value_dim;
    if (job->staged.value_dim <= width)
        return CATTN_OK;
    TRY(add_launch(FORWARD, &own, job));
    for (int64_t half = 0; half < 2; half++) {
        Launch *launch = &job->launches[half];
        launch->half_of_v = job->staged.v;
        launch->streamed[1] = &launch->half_of_v;
        launch->first_column = half * width;
        keep_columns(&launch->half_of_v, launch->first_column, width);
        keep_columns(&launch->outputs[0], launch->first_column, width);
    }
    return CATTN_OK;
}

/* One kernel does five products where two do seven, but dQ's fp32 sums must be cleared before it
 * and rounded after it. A mask may leave little work to set against that. Shared memory has no room
 * for both its dscores and a bias. */
static bool one_kernel_is_faster(const Problem *p, const Resources *resources) {
    Choice all, keys, queries;
    /* For the gradients of captured tensors. */
    bool lacks_registers = p->score_mod && p->score_mod->wanted && max32(p->dim, p->value_dim) > 64;
    if (p->deterministic || lacks_registers || cattn_tma_bias_feature(p) ||
        !cattn_has_kernel(BACKWARD_DQKV, p, resources) ||
        cattn_choose(BACKWARD_DQKV, p, resources, &all) ||
        cattn_choose(BACKWARD_DKV, p, resources, &keys) ||
        cattn_choose(BACKWARD_DQ, p, resources, &queries))
        return false;
    double elements = (double)cattn_extent(&p->q).rows * all.kernel->variant.dim;
    return all.time + (skips_blocks(p) ? 2 : 1) * elements * SUM_COST < keys.time + queries.time;
}

/* So many for each row of a tensor, as [count, batch, heads, tokens]. */
static View take_floats_of_rows(Arena *arena, const cattn_tensor *tensor, int64_t count) {
    int64_t line = tensor->shape[TOKEN] * (int64_t)sizeof(float), all = tensor->shape[HEAD] * line;
    int64_t plane = tensor->shape[BATCH] * all;
    return (View){take(arena, count * plane), all, sizeof(float), line, plane};
}

/* They follow the launch's own sums in the workspace, so one stretch holds all that must be 0. */
static void take_dq_sums(Job *job) {
    const Problem *p = &job->staged;
    const Launch *launch = job->launches;
    int64_t panel = panel_bytes(p);
    int64_t head = launch->choice.kernel->variant.dim / PANEL_COLUMNS * panel;
    int64_t bytes = p->q.shape[BATCH] * p->heads * head;
    char *sums = take(&job->workspace, bytes + DQ_SLACK_BYTES);
    job->dq_sums = (View){sums, p->heads * head, PANEL_ROW_BYTES, head, panel};
    bool adds = adds_up_splits(launch->choice.kernel) && output_splits(&launch->choice) > 1;
    job->to_clear = adds ? launch->outputs[0].data : sums;
    job->bytes_to_clear = sums ? sums - job->to_clear + bytes : 0;
}

/* The keys' parts go first: their tiles are the longer, and dQ's fill the gaps that they leave. */
static cattn_status add_backward_launches(const Resources *resources, Job *job) {
    const Problem *p = &job->staged;
    int32_t forced = resources->forced ? resources->forced->variant.part : FORWARD;
    if (forced == BACKWARD_DQKV && p->deterministic)
        return FAIL(CATTN_UNSUPPORTED, "CATTN_CUDA_KERNEL is %s, which is not deterministic",
                    resources->forced->name);
    if (forced == BACKWARD_DQKV ||
        (forced == FORWARD && !job->of_short.kernel && one_kernel_is_faster(p, resources))) {
        TRY(add_launch(BACKWARD_DQKV, resources, job));
        take_dq_sums(job);
    } else if (cattn_has_kernel(BACKWARD_DKV, p, resources) && forced != BACKWARD_DK &&
               forced != BACKWARD_DV) {
        TRY(add_launch(BACKWARD_DKV, resources, job));
        TRY(add_launch(BACKWARD_DQ, resources, job));
    } else {
        TRY(add_launch(BACKWARD_DK, resources, job));
        TRY(add_launch(BACKWARD_DV, resources, job));
        TRY(add_launch(BACKWARD_DQ, resources, job));
    }
    return CATTN_OK;
}

static cattn_status arrange_backward(const Resources *resources, Job *job) {
    const Problem *p = &job->staged;
    Arena *arena = &job->workspace;
    if (!job->of_short.takes_all)
        TRY(add_backward_launches(resources, job));
    bool is_fp16 = p->q.dtype == CATTN_F16;
    job->row_stats = take_floats_of_rows(arena, &p->q, ROW_STATS_OF(is_fp16));
    job->value_norms = is_fp16 ? take_floats_of_rows(arena, &p->v, 1) : (View){0};

    job->dbias_splits = job->of_short.dbias_splits;
    if (!job->dbias_splits)
        TRY(cattn_split_dbias(p, job->gpu->multiprocessors, &job->dbias_splits));
    int64_t copy = cattn_extent(&p->dbias).rows * p->dbias.shape[DIM] * (int64_t)sizeof(float);
    job->dbias_sums = job->dbias_splits > 1 ? take(arena, job->dbias_splits * copy) : NULL;
    if (p->score_mod)
        cattn_take_captured_sums(arena, p, job->captured_sums);
    return CATTN_OK;
}

cattn_status cattn_arrange_job(const Problem *problem, int64_t spare_multiprocessors,
                               void *workspace, Job *job) {
    if (fabs(problem->scale) > 2e38) /* the kernels need it times log2(e), as a float */
        return FAIL(CATTN_UNSUPPORTED, "{scale} is %g; on a GPU it must be within 2e38 of 0",
                    problem->scale);
    TRY(cattn_check_storage(problem));
    int64_t multiprocessors = max64(job->gpu->multiprocessors - spare_multiprocessors, 1);
    Resources resources = {.gpu = job->gpu, .multiprocessors = (int32_t)multiprocessors};
    job->workspace = (Arena){.base = workspace};
    job->staged = *problem;
    job->decoded = &job->staged;
    TRY(cattn_find_forced_kernel(problem, &resources.forced));
    if (has_fp8_queries(problem))
        cattn_stage_fp8_inputs(&job->workspace, &job->staged, cattn_keeps_fp8(problem, &resources));
    if (resources.forced)
        TRY(cattn_check_forced_kernel(resources.forced, &job->staged, job->gpu));
    job->family = resources.family = cattn_choose_family(&job->staged, &resources);
    job->is_forced = resources.forced != NULL;
    job->launch_count = 0;
    job->decoding = (Decoding){0};
    job->dq_sums = (View){0};
    job->to_clear = NULL;
    job->bytes_to_clear = 0;
    job->dbias_sums = NULL;
    job->multiprocessors = resources.multiprocessors;
    job->lost_token = problem->append ? take(&job->workspace, problem->sequences) : NULL;
    cattn_stage_tensors(job, &resources);
    find_room_for_summary(&job->workspace, &problem->mask, &job->staged.mask_summary);
    find_room_for_summary(&job->workspace, &problem->bias, &job->staged.bias_summary);
    if (problem->mask_mod && !problem->mask_mod_summary.bytes)
        job->staged.mask_mod_summary.data =
            take(&job->workspace, (int64_t)cattn_mask_mod_summary_bytes(problem));
    job->of_short = cattn_arrange_short(&job->staged, &resources);
    TRY((is_backward(problem) ? arrange_backward : add_forward_launches)(&resources, job));
    cattn_stage_bias(job);
    return CATTN_OK;
}

static bool can_stay(const cattn_tensor *tensor) {
    return !is_empty(tensor) && cattn_is_mappable(tensor);
}

bool cattn_move_job(const Problem *p, Job *job) {
    if (p->has_cache || has_functions(p) || job->launch_count + job->of_short.takes_all != 1 ||
        job->is_forced || cattn_forced_name() || !can_stay(&p->q) || !can_stay(&p->k) ||
        !can_stay(&p->v) || !can_stay(&p->out))
        return false;
    job->staged.q.data = p->q.data;
    job->staged.k.data = p->k.data;
    job->staged.v.data = p->v.data;
    job->staged.lse.data = p->lse.data;
    job->staged.out.data = job->launches[0].outputs[0].data = p->out.data;
    return true;
}
