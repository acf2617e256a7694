#include "cuda/host/modifier_gradients.h"

#include "base/error.h"
#include "cuda/host/launch.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/tensor_map.h"

#include <math.h>

/* Scores are taken in tiles along their queries and keys, and one by one along the other axes. */
static int64_t steps_along(int axis, int64_t size) {
    return axis == TOKEN || axis == DIM ? CEIL_DIV(size, DBIAS_TILE) : size;
}

static int64_t steps_summed(const Problem *p, int axis) {
    int64_t scores[] = {p->sequences, p->queries.tokens, p->heads, p->keys.tokens};
    return p->dbias.shape[axis] == 1 ? steps_along(axis, scores[axis]) : 1;
}

/* Fewer steps than this would not pay for storing their sums. */
#define FEWEST_STEPS 4

cattn_status cattn_split_dbias(const Problem *p, int32_t multiprocessors, int32_t *splits) {
    double tiles = 1, steps = 1;
    for (int axis = 0; axis < AXES; axis++) {
        tiles *= (double)steps_along(axis, p->dbias.shape[axis]);
        steps *= (double)steps_summed(p, axis);
    }
    *splits = tiles > 0 ? (int32_t)fmax(fmin(multiprocessors / tiles, steps / FEWEST_STEPS), 1) : 1;
    if (tiles == 0 || (tiles <= INT32_MAX && steps <= INT32_MAX))
        return CATTN_OK;
    return FAIL(
        CATTN_UNSUPPORTED,
        "{dbias} has %.0f tiles that each sum %.0f tiles of scores; a GPU takes 2^31 - 1 of either",
        tiles, steps);
}

static cattn_status add_splits(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    AddSplitsParams params = {cattn_elements(&p->dbias), job->dbias_sums, cattn_extent(&p->dbias),
                              job->dbias_splits};
    int64_t blocks = CEIL_DIV(params.extent.rows * params.extent.dim, ADD_SPLITS_THREADS);
    return cattn_launch(&cattn_helper_kernels[ADD_SPLITS], job->gpu, stream, blocks, &params);
}

static cattn_status launch_sm80(const Job *job, const DbiasParams *common, int64_t blocks,
                                CUstream stream) {
    const Problem *p = &job->staged;
    Sm80DbiasParams params = {
        *common, {cattn_view(&p->q), cattn_view(&p->dout)}, {cattn_view(&p->k), cattn_view(&p->v)}};
    Kernel *kernel = helper_for(has_functions(p) ? PROGRAMMED_DBIAS : SM80_DBIAS, p->q.dtype);
    return launch_for(kernel, (Purpose){.problem = p}, job->gpu, stream, blocks, &params);
}

static cattn_status launch_sm90(const Job *job, const DbiasParams *common, int64_t blocks,
                                CUstream stream) {
    const Problem *p = &job->staged;
    Sm90DbiasParams params = {.common = *common};
    TRY(cattn_map_tensor(&p->q, DBIAS_TILE, &params.of_queries[0]));
    TRY(cattn_map_tensor(&p->dout, DBIAS_TILE, &params.of_queries[1]));
    TRY(cattn_map_tensor(&p->k, DBIAS_TILE, &params.of_keys[0]));
    TRY(cattn_map_tensor(&p->v, DBIAS_TILE, &params.of_keys[1]));
    TRY(cattn_map_bias(p, GROUP_ROWS, 1, &params.bias));
    TRY(cattn_map_blank(&p->q, DBIAS_TILE, &params.blank));
    return cattn_launch(helper_for(SM90_DBIAS, p->q.dtype), job->gpu, stream, blocks, &params);
}

cattn_tensor cattn_dbias_or_sums(const Job *job) {
    const int64_t *shape = job->staged.dbias.shape;
    if (!job->dbias_sums)
        return job->staged.dbias;
    return cattn_dense(job->dbias_sums, CATTN_F32, job->dbias_splits * shape[BATCH], shape[TOKEN],
                       shape[HEAD], shape[DIM]);
}

static cattn_status launch_dbias_kernel(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    const int64_t *shape = p->dbias.shape;
    int32_t splits = job->dbias_splits;
    cattn_tensor to = cattn_dbias_or_sums(job);
    DbiasParams params = {.modifiers = cattn_describe_modifiers(p),
                          .queries = p->queries,
                          .keys = p->keys,
                          .rules = p->rules,
                          .sequences = p->sequences,
                          .heads = p->heads,
                          .group = p->heads / max32(p->kv_heads, 1),
                          .input_dims = {p->dim, p->value_dim},
                          .row_stats = job->row_stats,
                          .dbias = cattn_elements(&to),
                          .tiles = 1,
                          .splits = (uint32_t)splits};
    for (int axis = 0; axis < AXES; axis++) {
        params.shape[axis] = (int32_t)shape[axis];
        params.steps[axis] = (uint32_t)steps_summed(p, axis);
        params.tiles *= (uint32_t)steps_along(axis, shape[axis]);
    }
    int64_t blocks = min64((int64_t)params.tiles * splits, job->multiprocessors);
    bool is_for_hopper = job->family == SM90 && !has_functions(p);
    return (is_for_hopper ? launch_sm90 : launch_sm80)(job, &params, blocks, stream);
}

cattn_status cattn_launch_dbias(const Job *job, CUstream stream) {
    if (needs_dbias_kernel(job))
        TRY(launch_dbias_kernel(job, stream));
    return job->dbias_sums ? add_splits(job, stream) : CATTN_OK;
}

cattn_status cattn_launch_dsinks(const Job *job, CUstream stream) {
    const Problem *p = &job->staged;
    DsinksParams params = {.sinks = cattn_elements(&p->sinks),
                           .dsinks = cattn_elements(&p->dsinks),
                           .lse = cattn_view(&p->lse),
                           .row_stats = job->row_stats,
                           .queries = p->queries,
                           .sequences = p->sequences,
                           .batch = (int32_t)p->q.shape[BATCH]};
    return cattn_launch(&cattn_helper_kernels[DSINKS], job->gpu, stream, p->heads, &params);
}
