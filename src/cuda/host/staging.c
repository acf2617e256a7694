#include "cuda/host/staging.h"

#include "base/error.h"
#include "cuda/host/fp8.h"
#include "cuda/host/launch.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/tensor_map.h"

void cattn_move_to_workspace(Arena *arena, cattn_tensor *tensor) {
    const int64_t *shape = tensor->shape;
    int64_t dim = shape[DIM], padded = ROUND_UP(dim, PIECE_COLUMNS);
    void *data = take(arena, cattn_extent(tensor).rows * padded * element_bytes(tensor->dtype));
    *tensor = cattn_dense(data, tensor->dtype, shape[BATCH], shape[TOKEN], shape[HEAD], padded);
    tensor->shape[DIM] = dim;
}

static void stage(Arena *arena, cattn_tensor *tensor, bool needs_whole_pieces) {
    if (!cattn_is_mappable(tensor) || (needs_whole_pieces && tensor->shape[DIM] % PIECE_COLUMNS))
        cattn_move_to_workspace(arena, tensor);
}

/* A scale that is given here goes into the wide copy. */
static void dequantize(Arena *arena, cattn_tensor *tensor, cattn_tensor *scale, int32_t dtype) {
    tensor->dtype = dtype;
    if (scale)
        *scale = (cattn_tensor){0};
    cattn_move_to_workspace(arena, tensor);
}

/* No kernel multiplies the values in FP8. Those of a cache are dequantised as they are read. An FP8
 * kernel applies a scale that they all share to its output, and so they need no second rounding. */
void cattn_stage_fp8_inputs(Arena *arena, Problem *p, bool keeps_fp8) {
    int32_t dtype = working_dtype(p);
    if (!keeps_fp8)
        dequantize(arena, &p->q, &p->q_scale, dtype);
    if (p->has_cache)
        return;
    if (!keeps_fp8)
        dequantize(arena, &p->k, &p->k_scale, dtype);
    if (p->weighing)
        return;
    bool scales_output = keeps_fp8 && !cattn_elements(&p->v_scale).view.token_stride;
    dequantize(arena, &p->v, scales_output ? NULL : &p->v_scale, dtype);
}

/* One row of zeros stands for all of an absent tangent. */
static void stage_tangent(Arena *arena, cattn_tensor *tangent, const cattn_tensor *primal,
                          bool needs_whole_pieces) {
    if (is_given(tangent)) {
        stage(arena, tangent, needs_whole_pieces);
        return;
    }
    *tangent = *primal;
    memset(tangent->stride, 0, sizeof tangent->stride);
    tangent->stride[DIM] = 1;
    tangent->data =
        take(arena, ROUND_UP(primal->shape[DIM], PIECE_COLUMNS) * element_bytes(primal->dtype));
}

static void stage_tangents(Job *job, bool needs_whole_pieces) {
    Arena *arena = &job->workspace;
    Problem *p = &job->staged;
    Tangents *tangents = &job->tangents;
    *tangents = *p->tangents;
    p->tangents = tangents;
    stage_tangent(arena, &tangents->q, &p->q, needs_whole_pieces);
    stage_tangent(arena, &tangents->k, &p->k, needs_whole_pieces);
    stage_tangent(arena, &tangents->v, &p->v, needs_whole_pieces);
    stage(arena, &tangents->out, true);
}

/* Only TMA's loads can stop in the middle of a piece. With functions, a portable kernel finds
 * dbias. */
void cattn_stage_tensors(Job *job, const Resources *resources) {
    Arena *arena = &job->workspace;
    Problem *p = &job->staged;
    const Family family = resources->family;
    const Kernel *forced = resources->forced;
    bool is_hoppers = family == SM90 && !(has_functions(p) && is_given(&p->dbias));
    bool by_tma = is_hoppers && !p->invariant && !(forced && is_paged(&forced->variant));
    stage(arena, &p->q, !is_hoppers || p->has_cache);
    if (!p->has_cache)
        stage(arena, &p->k, !by_tma);
    if (p->weighing)
        return;
    if (!p->has_cache)
        stage(arena, &p->v, !by_tma);
    if (p->tangents)
        stage_tangents(job, !by_tma);
    stage(arena, &p->out, true);
    if (!is_empty(&p->out_remainder) && !cattn_elements(&p->out_remainder).has_whole_pieces)
        cattn_move_to_workspace(arena, &p->out_remainder);
    if (!is_backward(p))
        return;
    stage(arena, &p->dout, true);
    stage(arena, &p->dq, true);
    stage(arena, &p->dk, true);
    stage(arena, &p->dv, true);
}

#define LARGEST_STAGED_BIAS ((int64_t)512 << 20) /* bytes */

#define MANY_READERS 64 /* sequences times heads */

/* A bias that differs by head is read in full. One that does not is likely a mask, of which little
 * may be read, so its copy must be cheap beside the work. */
static bool is_worth_a_copy(const Problem *p) {
    int64_t readers = (int64_t)p->heads * (p->bias.stride[BATCH] ? 1 : p->sequences);
    return !p->has_cache && p->bias.stride[DIM] &&
           (p->bias.stride[HEAD] || readers >= MANY_READERS);
}

/* TMA brings a bias twice as fast as a warp reads it, which pays for a copy with aligned rows. That
 * takes a kernel with room for it. */
static bool gains_from_aligned_bias(const Job *job) {
    const Problem *p = &job->staged;
    return job->launch_count > 0 && is_worth_a_copy(p) &&
           job->launches[0].choice.kernel->variant.features & cattn_tma_bias_feature(p);
}

static int64_t staged_bias_bytes(const Problem *p) {
    cattn_tensor own = without_repeats(p->bias);
    Arena arena = {0};
    cattn_move_to_workspace(&arena, &own);
    return (int64_t)arena.used;
}

int64_t cattn_staged_bias_bound(const Problem *p) {
    return is_worth_a_copy(p) ? min64(staged_bias_bytes(p), LARGEST_STAGED_BIAS) : 0;
}

void cattn_stage_bias(Job *job) {
    cattn_tensor *bias = &job->staged.bias;
    if (!gains_from_aligned_bias(job) || cattn_is_mappable(bias) ||
        staged_bias_bytes(&job->staged) > LARGEST_STAGED_BIAS)
        return;
    cattn_tensor own = without_repeats(*bias);
    cattn_move_to_workspace(&job->workspace, &own);
    bias->data = own.data;
    for (int axis = 0; axis < AXES; axis++)
        bias->stride[axis] = bias->stride[axis] ? own.stride[axis] : 0;
}

/* Each row of `to` gets so many `columns`, and zeros from there up to `padded_dim`. */
static cattn_status launch_copy(const cattn_tensor *to, const cattn_tensor *from, int64_t columns,
                                int64_t padded_dim, const Gpu *gpu, CUstream stream) {
    if (is_empty(to))
        return CATTN_OK;
    CopyParams params = {cattn_view(to), cattn_view(from), cattn_extent(to),
                         (int32_t)element_bytes(to->dtype), (int32_t)padded_dim};
    params.extent.dim = (int32_t)columns;
    int64_t runs = params.extent.rows * CEIL_DIV(padded_dim, COPY_RUN);
    int64_t blocks = min64(CEIL_DIV(runs, COPY_THREADS / 32), blocks_to_fill(gpu, COPY_THREADS));
    return cattn_launch(helper_for(COPY, to->dtype), gpu, stream, blocks, &params);
}

/* Between a caller's tensor and its stand-in, if it has one. A stand-in gets whole pieces. */
static cattn_status copy(const cattn_tensor *to, const cattn_tensor *from, bool to_stand_in,
                         const Gpu *gpu, CUstream stream) {
    int64_t dim = to->shape[DIM];
    return to->data == from->data
               ? CATTN_OK
               : launch_copy(to, from, from->shape[DIM],
                             to_stand_in ? ROUND_UP(dim, PIECE_COLUMNS) : dim, gpu, stream);
}

static cattn_status copy_tangent(const cattn_tensor *to, const cattn_tensor *from, const Gpu *gpu,
                                 CUstream stream) {
    const cattn_tensor own = is_given(from) ? *to : without_repeats(*to);
    return copy(&own, from, true, gpu, stream);
}

/* The kernel adds to one, and writes no 0 to the other. A warp clears a row, so keys go last. */
static cattn_status clear_weights(const Weighing *weighing, const Gpu *gpu, CUstream stream) {
    const cattn_tensor *rows = &weighing->rows, *by_token = &weighing->key_totals;
    cattn_tensor totals = *by_token;
    totals.shape[DIM] = by_token->shape[TOKEN];
    totals.stride[DIM] = by_token->stride[TOKEN];
    totals.shape[TOKEN] = 1;
    TRY(launch_copy(&totals, &totals, 0, totals.shape[DIM], gpu, stream));
    return launch_copy(rows, rows, 0, rows->shape[DIM], gpu, stream);
}

/* An FP8 input that cannot be read where it is gets a wide stand-in. */
cattn_status cattn_copy_inputs(const Problem *p, const Job *job, CUstream stream) {
    const cattn_tensor bias = without_repeats(job->staged.bias);
    TRY(copy(&bias, &p->bias, true, job->gpu, stream));
    if (p->weighing)
        TRY(clear_weights(p->weighing, job->gpu, stream));
    if (p->tangents) {
        TRY(copy_tangent(&job->tangents.q, &p->tangents->q, job->gpu, stream));
        TRY(copy_tangent(&job->tangents.k, &p->tangents->k, job->gpu, stream));
        TRY(copy_tangent(&job->tangents.v, &p->tangents->v, job->gpu, stream));
    }
    if (has_fp8_queries(p))
        return cattn_launch_dequantize(p, job->decoding.kernel ? job->decoded : &job->staged,
                                       job->gpu, stream);
    TRY(copy(&job->staged.q, &p->q, true, job->gpu, stream));
    TRY(copy(&job->staged.k, &p->k, true, job->gpu, stream));
    TRY(copy(&job->staged.v, &p->v, true, job->gpu, stream));
    if (!is_backward(p))
        return CATTN_OK;
    TRY(copy(&job->staged.out, &p->out, true, job->gpu, stream));
    TRY(copy(&job->staged.out_remainder, &p->out_remainder, true, job->gpu, stream));
    return copy(&job->staged.dout, &p->dout, true, job->gpu, stream);
}

cattn_status cattn_copy_results(const Problem *p, const Job *job, CUstream stream) {
    if (p->tangents)
        TRY(copy(&p->tangents->out, &job->tangents.out, false, job->gpu, stream));
    if (!is_backward(p)) {
        TRY(copy(&p->out, &job->staged.out, false, job->gpu, stream));
        return copy(&p->out_remainder, &job->staged.out_remainder, false, job->gpu, stream);
    }
    TRY(copy(&p->dq, &job->staged.dq, false, job->gpu, stream));
    TRY(copy(&p->dk, &job->staged.dk, false, job->gpu, stream));
    return copy(&p->dv, &job->staged.dv, false, job->gpu, stream);
}
