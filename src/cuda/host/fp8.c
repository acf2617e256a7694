#include "cuda/host/fp8.h"

#include "base/error.h"
#include "cuda/abi/fp8.h"
#include "cuda/host/launch.h"
#include "cuda/host/tensor_map.h"

_Static_assert(CATTN_MAX_CACHE_DIM <= MOST_PIECES * 32 * PIECE_COLUMNS,
               "a warp quantises a whole row");

/* There are fewer head dimensions in FP8, so a narrower 16-bit kernel may be the faster. */
static bool is_cheaper_in_fp8(const Problem *p, Resources resources) {
    Problem wide = *p;
    wide.q.dtype = p->wide_dtype;
    resources.family = SM90;
    return cattn_cost_of_score(FORWARD, p, &resources) <
           cattn_cost_of_score(FORWARD, &wide, &resources);
}

bool cattn_keeps_fp8(const Problem *p, const Resources *resources) {
    bool is_wanted = resources->forced ? resources->forced->variant.features & HAS_FP8_QK
                                       : is_cheaper_in_fp8(p, *resources);
    return is_wanted && !p->weighing && p->dim % 2 == 0 && cattn_is_mappable(&p->q) &&
           cattn_is_mappable(&p->k);
}

Fp8Scales cattn_describe_scales(const Problem *p) {
    return (Fp8Scales){cattn_elements(&p->q_scale).view, cattn_elements(&p->k_scale).view,
                       cattn_elements(&p->v_scale).view, p->scale_block_log2};
}

static cattn_status dequantize(const cattn_tensor *to, const cattn_tensor *from,
                               const cattn_tensor *scale, const Sequences *side, const Problem *p,
                               const Gpu *gpu, CUstream stream) {
    if (to->dtype == from->dtype || is_empty(to))
        return CATTN_OK;
    DequantizeParams params = {.to = cattn_view(to),
                               .from = cattn_elements(from),
                               .scale = cattn_elements(scale).view,
                               .extent = cattn_extent(to),
                               .side = *side,
                               .sequences = p->sequences,
                               .scale_block_log2 = p->scale_block_log2};
    int64_t threads = params.extent.rows * CEIL_DIV(params.extent.dim, PIECE_COLUMNS);
    return cattn_launch(helper_for(DEQUANTIZE, to->dtype), gpu, stream,
                        CEIL_DIV(threads, DEQUANTIZE_THREADS), &params);
}

cattn_status cattn_launch_dequantize(const Problem *fp8, const Problem *wide, const Gpu *gpu,
                                     CUstream stream) {
    TRY(dequantize(&wide->q, &fp8->q, &fp8->q_scale, &fp8->queries, fp8, gpu, stream));
    TRY(dequantize(&wide->k, &fp8->k, &fp8->k_scale, &fp8->keys, fp8, gpu, stream));
    const cattn_tensor *v_scale = wide->v_scale.data ? &(cattn_tensor){0} : &fp8->v_scale;
    return dequantize(&wide->v, &fp8->v, v_scale, &fp8->keys, fp8, gpu, stream);
}

static cattn_status launch_pass(QuantizeParams *params, int32_t pass, const cattn_tensor *walked,
                                const Gpu *gpu, CUstream stream) {
    params->pass = pass;
    params->extent = cattn_extent(walked);
    params->lanes_log2 = lanes_log2_for(walked->shape[DIM]);
    int64_t blocks = CEIL_DIV(params->extent.rows, QUANTIZE_THREADS >> params->lanes_log2);
    return cattn_launch(&cattn_helper_kernels[QUANTIZE], gpu, stream, blocks, params);
}

cattn_status cattn_launch_quantize(const Quantization *q, const Gpu *gpu, CUstream stream) {
    QuantizeParams params = {.input = cattn_elements(&q->input),
                             .out = cattn_elements(&q->out),
                             .scale = cattn_view(&q->scale),
                             .scale_block = q->scale_block,
                             .rotate = q->rotate};
    if (q->scale_block == 1)
        return launch_pass(&params, SCALES_ROWS, &q->input, gpu, stream);
    TRY(launch_pass(&params, CLEARS_SCALES, &q->scale, gpu, stream));
    TRY(launch_pass(&params, RAISES_SCALES, &q->input, gpu, stream));
    return launch_pass(&params, SCALES_BLOCKS, &q->input, gpu, stream);
}
