#include "api/scales.h"

#include "api/modifiers.h"
#include "api/views.h"
#include "base/error.h"

enum { LARGEST_BLOCK_LOG2 = 30 }; /* it holds CATTN_MAX_TOKENS */

cattn_status cattn_check_scale_block(const char *name, int64_t given, int32_t *log2) {
    if (given < 0 || given > 1 << LARGEST_BLOCK_LOG2 || given & (given - 1))
        return FAIL(CATTN_INVALID, "{%s} is %" PRId64 "; it must be a power of two, up to 2^%d",
                    name, given, LARGEST_BLOCK_LOG2);
    *log2 = given ? __builtin_ctzll(given) : 0;
    return CATTN_OK;
}

/* The scale's name begins with that of its tensor. */
static cattn_status check_dtypes(const char *name, cattn_tensor *scale, const cattn_tensor *of) {
    if (of->dtype != CATTN_F8_E4M3)
        return FAIL(CATTN_INVALID, "{%s} is given, and {%c} is %s; only fp8_e4m3 takes scales",
                    name, name[0], cattn_dtype_name((cattn_dtype)of->dtype));
    TRY(cattn_check_view(name, scale));
    return cattn_expect_dtype(name, scale, CATTN_F32, "");
}

static cattn_status check_shape(const char *name, cattn_tensor *scale, int64_t first, int64_t heads,
                                int64_t blocks, const char *reason) {
    int64_t shape[] = {scale->shape[0] == 1 ? 1 : first, scale->shape[1] == 1 ? 1 : heads, blocks,
                       1};
    TRY(cattn_expect_shape(name, scale, shape, reason));
    cattn_arrange_over_scores(scale);
    return CATTN_OK;
}

cattn_status cattn_check_cache_scale(const char *name, cattn_tensor *scale,
                                     const cattn_tensor *cache, const Pages *pages,
                                     int32_t sequences) {
    if (is_left_out(scale))
        return CATTN_OK;
    TRY(check_dtypes(name, scale, cache));
    if (!pages->has_scale_blocks)
        return check_shape(
            name, scale, sequences, cache->shape[HEAD], 1,
            "which without {cache_scale_block} is [sequences, kv_heads, 1, 1], where "
            "an axis may be 1");
    int64_t blocks = CEIL_DIV(cache->shape[TOKEN], (int64_t)1 << pages->scale_block_log2);
    return check_shape(name, scale, cache->shape[BATCH], cache->shape[HEAD],
                       scale->shape[2] == 1 ? 1 : blocks,
                       "which is [pages, kv_heads, blocks of {cache_scale_block} rows, 1], where "
                       "an axis may be 1");
}

static cattn_status check_scale(const char *name, cattn_tensor *scale, const cattn_tensor *of,
                                const Problem *p) {
    if (is_left_out(scale))
        return CATTN_OK;
    TRY(check_dtypes(name, scale, of));
    if (scale->shape[2] == 1)
        return check_shape(name, scale, p->sequences, of->shape[HEAD], 1,
                           "which is [sequences, heads, 1, 1], where an axis may be 1");
    return check_shape(name, scale, of->shape[BATCH], of->shape[HEAD],
                       CEIL_DIV(of->shape[TOKEN], (int64_t)1 << p->scale_block_log2),
                       "which is [batch, heads, blocks of {scale_block} tokens, 1], where an axis "
                       "may be 1");
}

cattn_status cattn_check_scales(const cattn_attention *given, Problem *p) {
    p->q_scale = given->q_scale;
    p->k_scale = given->k_scale;
    p->v_scale = given->v_scale;
    TRY(cattn_check_scale_block("scale_block", given->scale_block, &p->scale_block_log2));
    TRY(check_scale("q_scale", &p->q_scale, &p->q, p));
    if (!p->has_cache) {
        TRY(check_scale("k_scale", &p->k_scale, &p->k, p));
        return check_scale("v_scale", &p->v_scale, &p->v, p);
    }
    TRY(cattn_check_cache_scale("k_scale", &p->k_scale, &p->k, &p->pages, p->sequences));
    return cattn_check_cache_scale("v_scale", &p->v_scale, &p->v, &p->pages, p->sequences);
}
