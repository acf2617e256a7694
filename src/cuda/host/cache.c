#include "cuda/host/cache.h"

#include "base/error.h"
#include "cuda/host/launch.h"
#include "cuda/host/tensor_map.h"

#include <inttypes.h>

static cattn_status check_layout(const char *name, const cattn_tensor *cache) {
    int64_t row_bytes = cache->shape[DIM] * element_bytes(cache->dtype);
    if (cattn_is_mappable(cache) && row_bytes % 16 == 0)
        return CATTN_OK;
    return FAIL(CATTN_UNSUPPORTED,
                "{%s} is a cache at %p with rows of %" PRId64 " bytes and strides [%" PRId64
                ", %" PRId64 ", %" PRId64 "]; on a GPU each row must be a multiple of 16 bytes and "
                "aligned to that, and no stride negative",
                name, cache->data, row_bytes, cache->stride[BATCH], cache->stride[TOKEN],
                cache->stride[HEAD]);
}

cattn_status cattn_check_storage(const Problem *p) {
    if (p->k.dtype != p->q.dtype && (p->k.dtype != CATTN_F8_E4M3 || p->q.dtype == CATTN_F32))
        return FAIL(
            CATTN_UNSUPPORTED,
            "{k} is %s under {q} in %s; on a GPU it must have q's dtype, or be an FP8 cache "
            "under bf16 or fp16",
            cattn_dtype_name(p->k.dtype), cattn_dtype_name(p->q.dtype));
    if (!p->has_cache)
        return CATTN_OK;
    TRY(check_layout("k", &p->k));
    return check_layout("v", &p->v);
}

Cache cattn_describe_cache(const Problem *p) {
    Storage fp8 = p->pages.has_scale_blocks ? FP8_BLOCK_SCALED : FP8_SCALED;
    Cache cache = {.pages = p->pages,
                   .scales = {cattn_elements(&p->k_scale).view, cattn_elements(&p->v_scale).view},
                   .storage = p->k.dtype == CATTN_F8_E4M3 ? fp8 : UNQUANTIZED,
                   .invariant = p->invariant};
    cache.pages.count = (int32_t)p->k.shape[BATCH];
    return cache;
}

static Transfer transfer_of(const cattn_tensor *to, const cattn_tensor *from,
                            const cattn_tensor *scale, int64_t pairs) {
    int64_t bytes = from->shape[DIM] * element_bytes(from->dtype);
    bool is_copy = to->dtype == from->dtype && to->dtype != CATTN_F8_E4M3 && !pairs &&
                   bytes % 16 == 0 && cattn_is_mappable(to) && cattn_is_mappable(from);
    return (Transfer){cattn_elements(to),
                      cattn_elements(from),
                      cattn_elements(scale).view,
                      (int32_t)from->shape[HEAD],
                      (int32_t)from->shape[DIM],
                      (int32_t)pairs,
                      is_copy ? (int32_t)(bytes / 16) : 0,
                      false};
}

cattn_status cattn_launch_append(const Append *a, bool *lost_token, const Gpu *gpu,
                                 CUstream stream) {
    int64_t pairs = a->cos.shape[DIM];
    AppendParams params = {
        .transfers = {transfer_of(&a->k_cache, &a->k, &a->k_scale, pairs),
                      transfer_of(&a->v_cache, &a->v, &a->v_scale, 0),
                      transfer_of(&a->rotated_q, &a->q, &(cattn_tensor){0}, pairs)},
        .cos = cattn_elements(&a->cos),
        .sin = cattn_elements(&a->sin),
        .arrivals = a->arrivals,
        .tokens = a->k.shape[BATCH] * a->k.shape[TOKEN],
        .lost_token = lost_token,
        .sequences = a->sequences,
        .rotary_column = a->rotary_column,
        .interleaved = a->interleaved};
    params.transfers[0].finds_scale = a->finds_k_scale;
    params.transfers[1].finds_scale = a->finds_v_scale;
    /* A count that is no multiple of three gives each block its share of K, V and Q. */
    int64_t blocks = min64(3 * params.tokens + (lost_token ? a->sequences : 0),
                           blocks_to_fill(gpu, APPEND_THREADS) / 3 * 3 + 1);
    return cattn_launch(&cattn_helper_kernels[APPEND], gpu, stream, blocks, &params);
}
