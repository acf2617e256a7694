#include "cuda/host/forward.h"

#include "base/error.h"
#include "cuda/abi/params.h"
#include "cuda/host/choose.h"
#include "cuda/host/staging.h"
#include "cuda/host/tensor_map.h"
#include "cuda/host/validate.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#define LOG2_E 1.4426950408889634

/* A problem as the kernels will see it. */
typedef struct Job {
    Gpu *gpu;
    Choice choice;
    cattn_tensor q, k, v, out; /* the caller's, or their stand-ins in the workspace */
    Agenda *agenda;
} Job;

static cattn_status arrange(const Problem *p, int32_t device, Arena *arena, Job *job) {
    const char *forced = getenv("CATTN_CUDA_KERNEL");
    TRY(cattn_find_gpu(device, &job->gpu));
    TRY(cattn_check_architecture(job->gpu));
    TRY(cattn_choose(p, job->gpu, forced && *forced ? forced : NULL, &job->choice));

    size_t entries = has_ragged_side(p) ? (size_t)p->sequences : 0;
    job->agenda = job->choice.needs_agenda
                      ? cattn_take(arena, sizeof(Agenda) + entries * sizeof(Entry))
                      : NULL;
    job->q = cattn_is_readable(&p->q) ? p->q : cattn_stage(arena, &p->q);
    job->k = cattn_is_readable(&p->k) ? p->k : cattn_stage(arena, &p->k);
    job->v = cattn_is_readable(&p->v) ? p->v : cattn_stage(arena, &p->v);
    job->out = cattn_is_writable(&p->out) ? p->out : cattn_stage(arena, &p->out);
    return CATTN_OK;
}

static Work work_of(const Problem *p, const Job *job) {
    return (Work){.queries = p->queries,
                  .keys = p->keys,
                  .agenda = job->agenda,
                  .rules = p->rules,
                  .sequences = p->sequences,
                  .heads = p->heads,
                  .heads_per_kv_head = p->heads / p->kv_heads,
                  .most_tiles = (int32_t)job->choice.most_tiles,
                  .section_keys = job->choice.section_keys};
}

static cattn_status launch_planner(const Problem *p, const Job *job, CUstream stream) {
    int64_t row_bytes = p->value_dim * element_bytes(p->out.dtype);
    PlannerParams params = {.work = work_of(p, job),
                            .tile_queries = job->choice.kernel->variant.tile_queries,
                            .out = cattn_view(&job->out),
                            .lse = cattn_view(&p->lse),
                            .out_batch = (int32_t)p->out.shape[BATCH],
                            .row_bytes = (int32_t)ROUND_UP(row_bytes, ROW_ALIGNMENT)};
    int64_t to_look_up = is_ragged(&p->queries) ? p->out.shape[BATCH] * p->out.shape[TOKEN] : 0;
    int64_t clearers =
        min64(CEIL_DIV(to_look_up, PLANNER_THREADS), 2 * (int64_t)job->gpu->multiprocessors);
    return cattn_launch(&cattn_planner_kernel, job->gpu, stream, 1 + clearers, &params);
}

/* The softmax looks for the largest score before it scales, so its scale must be above 0. */
static void split_scale(double scale, ForwardParams *params) {
    bool zero = (float)scale == 0;
    params->sign = zero ? 0 : copysignf(1, (float)scale);
    params->scale = zero ? 1 : fabsf((float)scale);
    params->scale_log2 = (float)fmin(zero ? LOG2_E : fabs(scale) * LOG2_E, FLT_MAX);
}

static cattn_status launch_attention(const Problem *p, const Job *job, CUstream stream) {
    Kernel *kernel = job->choice.kernel;
    ForwardParams params = {
        .work = work_of(p, job), .lse = cattn_view(&p->lse), .value_dim = p->value_dim};
    split_scale(p->scale, &params);
    TRY(cattn_map_tensor(&job->q, GROUP_QUERIES, &params.q));
    TRY(cattn_map_tensor(&job->k, kernel->variant.tile_keys, &params.k));
    TRY(cattn_map_tensor(&job->v, kernel->variant.tile_keys, &params.v));
    if (p->out.dtype == CATTN_F32)
        params.out_fp32 = cattn_view(&job->out);
    else
        TRY(cattn_map_tensor(&job->out, GROUP_QUERIES, &params.out));
    int64_t tiles = max64(job->choice.most_tiles * p->heads, 1);
    return cattn_launch(kernel, job->gpu, stream, min64(tiles, job->gpu->multiprocessors), &params);
}

static cattn_status enqueue(const Problem *p, const Job *job, const cattn_where *where) {
    TRY(cattn_validate(p, where, job->gpu));
    TRY(cattn_copy(&job->q, &p->q, job->gpu, where->stream));
    TRY(cattn_copy(&job->k, &p->k, job->gpu, where->stream));
    TRY(cattn_copy(&job->v, &p->v, job->gpu, where->stream));
    if (job->agenda)
        TRY(launch_planner(p, job, where->stream));
    TRY(launch_attention(p, job, where->stream));
    return cattn_copy(&p->out, &job->out, job->gpu, where->stream);
}

cattn_status cattn_cuda_plan(const Problem *problem, const cattn_where *where, cattn_plan *plan) {
    Arena counted = {0};
    Job job;
    TRY(arrange(problem, where->device, &counted, &job));
    plan->workspace_bytes = counted.used;
    plan->kernel = job.choice.kernel->name;
    plan->tile_queries = job.choice.kernel->variant.tile_queries;
    plan->tile_keys = job.choice.kernel->variant.tile_keys;
    return CATTN_OK;
}

cattn_status cattn_cuda_forward(const Problem *problem, const cattn_where *where) {
    Arena arena = {.base = where->workspace};
    Job job;
    bool pushed;
    TRY(arrange(problem, where->device, &arena, &job));
    TRY(cattn_enter_gpu(job.gpu, &pushed));
    cattn_status status = enqueue(problem, &job, where);
    cattn_leave_gpu(job.gpu, pushed);
    return status;
}
