#include "api/cache.h"

#include "api/batch.h"
#include "api/modifiers.h"
#include "api/scales.h"
#include "api/views.h"
#include "base/error.h"

static cattn_status expect_contiguous_rows(const char *name, const cattn_tensor *cache) {
    if (is_empty(cache) || cache->stride[DIM] == 1)
        return CATTN_OK;
    return FAIL(CATTN_INVALID,
                "{%s} has strides " SHAPE_FORMAT
                "; the last must be 1, since a cache is never copied",
                name, SHAPE_VALUES(cache->stride));
}

static cattn_status expect_storage(const char *name, const cattn_tensor *cache, const char *other,
                                   int32_t dtype) {
    if (dtype == CATTN_F8_E4M3)
        TRY(cattn_expect_dtype(name, cache, dtype, ", like {q}"));
    if (cache->dtype == dtype || cache->dtype == CATTN_F8_E4M3 || has_quant_blocks(cache->dtype) ||
        (dtype == CATTN_F32 && is_number(cache->dtype)))
        return expect_contiguous_rows(name, cache);
    return FAIL(CATTN_INVALID,
                "{%s} is %s; a cache must be %s, like {%s}, or %sfp8_e4m3, q8_0 or q4_0", name,
                cattn_dtype_name((cattn_dtype)cache->dtype), cattn_dtype_name((cattn_dtype)dtype),
                other, dtype == CATTN_F32 ? "bf16, fp16, " : "");
}

cattn_status cattn_check_cache_rows(const cattn_tensor *k, const cattn_tensor *v, const char *name,
                                    int32_t dtype) {
    TRY(expect_storage("k", k, name, dtype));
    return is_given(v) ? expect_storage("v", v, name, dtype) : CATTN_OK;
}

cattn_status cattn_refuse_quant_blocks(cattn_status status, const cattn_tensor *k,
                                       const cattn_tensor *v, const char *reason) {
    const cattn_tensor *tensor = has_quant_blocks(k->dtype) ? k : v;
    if (!has_quant_blocks(tensor->dtype))
        return CATTN_OK;
    return FAIL(status, "{%s} is %s; %s", tensor == k ? "k" : "v",
                cattn_dtype_name((cattn_dtype)tensor->dtype), reason);
}

cattn_status cattn_check_gpu_cache(const cattn_tensor *k, const cattn_tensor *v) {
    TRY(cattn_refuse_quant_blocks(
        CATTN_UNSUPPORTED, k, v, "only a CPU takes that, and a GPU's quantised cache is fp8_e4m3"));
    return is_given(v) ? cattn_expect_dtype("v", v, k->dtype, ", like {k}, on a GPU") : CATTN_OK;
}

static cattn_status check_table(const cattn_attention *given, int32_t page_size,
                                int32_t sequences) {
    int64_t columns = given->pages_per_sequence, most = CATTN_MAX_TOKENS / max32(page_size, 1);
    if (!given->page_table && sequences)
        return FAIL(CATTN_INVALID, "{pages_per_sequence} is %" PRId64 "; it needs a {page_table}",
                    columns);
    if (columns < 1 || columns > most)
        return FAIL(CATTN_INVALID,
                    "{pages_per_sequence} is %" PRId64
                    "; with a {page_table} and pages of %d it must "
                    "be from 1 to %" PRId64,
                    columns, page_size, most);
    int64_t stride = given->page_table_stride;
    if (stride && (stride < columns || stride > CATTN_MAX_TOKENS))
        return FAIL(CATTN_INVALID,
                    "{page_table_stride} is %" PRId64
                    "; it must be from {pages_per_sequence}, which "
                    "is %" PRId64 ", to %d, or 0 for the default",
                    stride, columns, CATTN_MAX_TOKENS);
    return CATTN_OK;
}

cattn_status cattn_check_pages(const cattn_attention *given, const cattn_tensor *k,
                               int32_t sequences, Sequences *keys, Pages *pages) {
    if (given->k_offsets)
        return FAIL(CATTN_INVALID,
                    "{k_offsets} is given; a cache takes only {k_lengths} and {k_starts}");
    *pages = (Pages){.count = (int32_t)k->shape[BATCH],
                     .size = (int32_t)k->shape[TOKEN],
                     .has_scale_blocks = given->cache_scale_block != 0};
    if (given->cache_scale_block && k->dtype != CATTN_F8_E4M3 && given->v.dtype != CATTN_F8_E4M3)
        return FAIL(CATTN_INVALID,
                    "{cache_scale_block} is given, and {k} is %s; only fp8_e4m3 takes scales",
                    cattn_dtype_name((cattn_dtype)k->dtype));
    TRY(cattn_check_scale_block("cache_scale_block", given->cache_scale_block,
                                &pages->scale_block_log2));
    if (!is_paged(given))
        return CATTN_OK;
    TRY(check_table(given, pages->size, sequences));
    TRY(cattn_check_index_array(given, CATTN_PAGE_TABLE, "page_table", given->page_table,
                                &pages->int64_table));

    /* No entry can name a row of an empty cache. So a back end that has a table has a page to fall
     * back on, and a size to divide by. */
    if (!pages->count || !pages->size) {
        keys->tokens = 0;
        return CATTN_OK;
    }
    pages->table = given->page_table;
    pages->table_stride =
        given->page_table_stride ? given->page_table_stride : given->pages_per_sequence;
    keys->tokens = (int32_t)given->pages_per_sequence * pages->size;
    return CATTN_OK;
}

static cattn_status check_tree_mask(cattn_tensor *mask, int32_t sequences) {
    if (is_left_out(mask))
        return CATTN_OK;
    TRY(cattn_check_view("tree_mask", mask));
    TRY(cattn_expect_dtype("tree_mask", mask, CATTN_BOOL, ""));
    int64_t drafts = mask->shape[2];
    if (drafts < 1 || drafts > CATTN_MAX_TREE)
        return FAIL(CATTN_INVALID, "{tree_mask} is for %" PRId64 " queries; it must be for 1 to %d",
                    drafts, CATTN_MAX_TREE);
    int64_t shape[] = {mask->shape[0] == 1 ? 1 : sequences, 1, drafts, drafts};
    TRY(cattn_expect_shape("tree_mask", mask, shape, "which is [sequences or 1, 1, n, n]"));
    cattn_arrange_over_scores(mask);
    return CATTN_OK;
}

/* The name of the first such option that is given, or NULL. */
static const char *option_needing_a_cache(const cattn_attention *given) {
    return given->page_table                                      ? "page_table"
           : given->pages_per_sequence                            ? "pages_per_sequence"
           : is_given(&given->tree_mask) || given->tree_mask.data ? "tree_mask"
           : given->cache_scale_block                             ? "cache_scale_block"
           : given->new_tokens                                    ? "new_tokens"
                                                                  : NULL;
}

cattn_status cattn_check_serving_options(const cattn_attention *given, Problem *p) {
    TRY(cattn_expect_zeros("problem->reserved_too", given->reserved_too,
                           sizeof given->reserved_too));
    const char *misfit = p->has_cache ? NULL : option_needing_a_cache(given);
    if (misfit)
        return FAIL(CATTN_INVALID, "{%s} is given; it needs {has_cache}", misfit);
    if (p->has_cache && given->dropout != 0)
        return FAIL(CATTN_INVALID, "{dropout} is given; it cannot be used with {has_cache}");
    if (given->invariant && has_fp8_queries(p))
        return FAIL(CATTN_UNSUPPORTED, "{invariant} is set; {q} must then be fp32, bf16 or fp16");
    p->invariant = given->invariant;
    p->tree_mask = given->tree_mask;
    TRY(cattn_check_scales(given, p));
    return check_tree_mask(&p->tree_mask, p->sequences);
}
