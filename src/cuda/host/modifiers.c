#include "cuda/host/modifiers.h"

#include "base/summary.h"
#include "cuda/host/features.h"
#include "cuda/host/launch.h"
#include "cuda/host/tensor_map.h"

#include <float.h>
#include <math.h>

#define LOG2_E 1.4426950408889634

size_t cattn_cuda_summary_bytes(const cattn_tensor *tensor) {
    size_t cells = (size_t)cattn_count_cells(tensor);
    size_t bits = tensor->dtype == CATTN_BOOL ? cells * CELL_WORDS * sizeof(uint32_t) : 0;
    return KINDS_BYTES(cells) + bits;
}

static uint32_t *bits_of(const cattn_tensor *mask, const void *summary) {
    return mask->dtype == CATTN_BOOL && summary
               ? (uint32_t *)((char *)summary + KINDS_BYTES(cattn_count_cells(mask)))
               : NULL;
}

cattn_status cattn_launch_summarize(const cattn_tensor *tensor, void *summary, const Gpu *gpu,
                                    CUstream stream) {
    int64_t cells = cattn_count_cells(tensor), columns = cattn_cells_along(tensor, DIM);
    if (cells == 0)
        return CATTN_OK;
    View view = cattn_view(tensor);
    int64_t offsets =
        (int64_t)(intptr_t)view.data | view.batch_stride | view.token_stride | view.head_stride;
    SummarizeParams params = {
        .tensor = view,
        .kinds = summary,
        .bits = bits_of(tensor, summary),
        .cells = {cells / columns, (int32_t)cattn_cells_along(tensor, TOKEN),
                  (int32_t)cattn_cells_along(tensor, HEAD), (int32_t)columns},
        .queries = (int32_t)tensor->shape[TOKEN],
        .keys = (int32_t)tensor->shape[DIM],
        .element_bytes = (int32_t)element_bytes(tensor->dtype),
        .minus_infinity = tensor->dtype == CATTN_F32   ? bits_of_float(-INFINITY)
                          : tensor->dtype == CATTN_F16 ? float_to_f16(-INFINITY) * 0x10001U
                                                       : float_to_bf16(-INFINITY) * 0x10001U,
        .magnitude = tensor->dtype == CATTN_F32 ? 0x7fffffff : 0x7fff7fff,
        .has_aligned_rows = tensor->stride[DIM] == 1 && offsets % 16 == 0};
    int64_t blocks = min64(CEIL_DIV(cells, SUMMARIZE_THREADS / 32), INT32_MAX);
    return cattn_launch(helper_for(SUMMARIZE, tensor->dtype), gpu, stream, blocks, &params);
}

uint32_t cattn_tma_bias_feature(const Problem *p) {
    if (is_empty(&p->bias) || has_functions(p) || p->bias.shape[DIM] > INT32_MAX / 2)
        return 0;
    return p->bias.dtype == CATTN_F32 ? HAS_WIDE_BIAS
                                      : HAS_NARROW_BIAS * (p->bias.dtype == p->q.dtype);
}

uint32_t cattn_modifier_features(const Problem *p) {
    return HAS_CELLS * skips_blocks(p) | HAS_TREE * is_given(&p->tree_mask) |
           HAS_SOFTCAP * (p->softcap != 0) | HAS_ALIBI * is_given(&p->alibi) |
           HAS_BIAS * is_given(&p->bias) | cattn_tma_bias_feature(p) * cattn_is_mappable(&p->bias) |
           HAS_DROPOUT * (p->dropout.threshold != 0) | HAS_SCORE_MOD * (p->score_mod != NULL) |
           HAS_MASK_MOD * (p->mask_mod != NULL);
}

/* The kernels need a score over the cap as a normal float. A larger cap than this changes no score
 * below 1e26, and the order of no others. */
static double softcap_of(const Problem *p) {
    return fmin(p->softcap, 1e30);
}

Modifiers cattn_describe_modifiers(const Problem *p) {
    double scale = p->softcap != 0 ? p->scale / softcap_of(p) : p->scale;
    Modifiers modifiers = {.mask_bits = bits_of(&p->mask, p->mask_summary.data),
                           .mask = cattn_view(&p->mask),
                           .tree = cattn_view(&p->tree_mask),
                           .tree_size = (int32_t)p->tree_mask.shape[TOKEN],
                           .bias = cattn_elements(&p->bias),
                           .alibi = cattn_elements(&p->alibi),
                           .dropout = p->dropout,
                           .softcap = (float)softcap_of(p),
                           .scale = (float)fmax(fmin(scale, FLT_MAX), -FLT_MAX),
                           .has = cattn_features_of(p)};
    cattn_find_cells(p, modifiers.cells);
    return modifiers;
}

static double last_factor(const Problem *p) {
    if (p->score_mod || is_given(&p->alibi) || is_given(&p->bias))
        return 1;
    return p->softcap != 0 ? softcap_of(p) : p->scale;
}

/* The online softmax looks for the largest score before it scales, so it needs a scale above 0. */
void cattn_split_last_factor(const Problem *p, float *sign, float *scale, float *scale_log2) {
    double factor = last_factor(p);
    *sign = 1;
    if ((float)factor <= 0) {
        *sign = (float)factor < 0 ? -1 : 0;
        factor = (float)factor < 0 ? -factor : 1;
    }
    *scale = (float)factor;
    *scale_log2 = (float)(factor * LOG2_E);
}

LastFactor cattn_last_factor(const Problem *p) {
    double factor = last_factor(p);
    return (LastFactor){(float)factor, (float)(factor * LOG2_E), 1 / (float)factor};
}

Epilogue cattn_describe_epilogue(const Problem *p) {
    return (Epilogue){cattn_elements(&p->sinks), cattn_view(&p->lse), cattn_view(&p->lse_remainder),
                      cattn_view(&p->row_max), cattn_view(&p->out_remainder)};
}

JvpParams cattn_describe_jvp(const Problem *p) {
    const Tangents *tangents = p->tangents;
    return (JvpParams){cattn_elements(&tangents->bias), cattn_elements(&tangents->sinks),
                       cattn_view(&tangents->lse), (float)p->scale};
}

cattn_status cattn_map_bias(const Problem *p, int32_t block_queries, int32_t heads,
                            TensorMap *map) {
    cattn_tensor whole = p->bias; /* a map has no size that means "broadcast" */
    whole.shape[BATCH] = p->sequences;
    whole.shape[HEAD] = p->heads;
    if (whole.shape[TOKEN] == 1)
        whole.shape[TOKEN] = p->queries.tokens;
    return cattn_modifier_features(p) & HAS_TMA_BIAS
               ? cattn_map_packed(&whole, block_queries, heads, map)
               : CATTN_OK;
}

uint32_t cattn_unknown_block_kind(const Problem *p) {
    return is_given(&p->mask) * MUST_READ(OF_MASK) | is_given(&p->bias) * MUST_READ(OF_BIAS) |
           (is_given(&p->block_mask) || p->mask_mod) * MUST_READ(OF_BLOCK_MASK);
}
