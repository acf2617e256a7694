/* Quantising to FP8: check, and hand over to a back end. */
#include "api/memory.h"
#include "api/scales.h"
#include "api/sized.h"
#include "api/views.h"
#include "api/where.h"
#include "base/error.h"

static cattn_status check_quantization(const cattn_quantization *descriptor, Quantization *q) {
    cattn_quantization given;
    int32_t block_log2;
    TRY(cattn_read_sized("quantization", descriptor, &given, sizeof given));
    TRY(cattn_expect_zeros("quantization->reserved", given.reserved, sizeof given.reserved));
    TRY(cattn_check_scale_block("scale_block", given.scale_block, &block_log2));
    *q = (Quantization){given.input, given.out, given.scale, 1 << block_log2, given.rotate};
    TRY(cattn_check_numbers("input", &q->input, CATTN_MAX_CACHE_DIM));
    const int64_t *shape = q->input.shape;
    if (q->rotate && shape[DIM] % 2)
        return FAIL(CATTN_INVALID,
                    "{input} has a head dimension of %" PRId64 "; to {rotate} it must be even",
                    shape[DIM]);
    TRY(cattn_check_view("out", &q->out));
    TRY(cattn_expect_dtype("out", &q->out, CATTN_F8_E4M3, ""));
    TRY(cattn_expect_shape("out", &q->out, shape, "like {input}"));
    TRY(cattn_check_view("scale", &q->scale));
    TRY(cattn_expect_dtype("scale", &q->scale, CATTN_F32, ""));
    TRY(cattn_expect_shape(
        "scale", &q->scale,
        (int64_t[]){shape[BATCH], shape[HEAD], CEIL_DIV(shape[TOKEN], q->scale_block), 1},
        "which is [batch, heads, blocks of {scale_block} tokens, 1]"));
    cattn_swap_heads_and_queries(&q->scale);
    return CATTN_OK;
}

cattn_status cattn_quantize(const cattn_quantization *quantization, const cattn_where *where) {
    Quantization q;
    cattn_where checked;
    const Backend *backend;
    TRY(check_quantization(quantization, &q));
    TRY(cattn_check_where(where, &checked, &backend));
    Argument arguments[MOST_ARGUMENTS];
    TRY(cattn_check_memory(arguments, cattn_list_quantization_arguments(&q, arguments)));
    return is_empty(&q.out) ? CATTN_OK : backend->quantize(&q, &checked);
}
