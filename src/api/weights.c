#include "api/weights.h"

#include "api/sized.h"
#include "api/views.h"
#include "base/error.h"

static cattn_status check_floats(const char *name, cattn_tensor *tensor, const int64_t shape[AXES],
                                 const char *axes) {
    TRY(cattn_check_view(name, tensor));
    TRY(cattn_expect_dtype(name, tensor, CATTN_F32, ""));
    TRY(cattn_expect_shape(name, tensor, shape, axes));
    cattn_swap_heads_and_queries(tensor);
    return CATTN_OK;
}

static cattn_status check_key_totals(cattn_tensor *totals, const Problem *p) {
    int64_t batch = p->has_cache ? p->sequences : p->k.shape[BATCH];
    return check_floats("key_totals", totals, (int64_t[]){batch, p->kv_heads, p->keys.tokens, 1},
                        "which is [batch, kv_heads, keys, 1]");
}

static cattn_status check_rows(cattn_tensor *rows, int64_t first_query, const Problem *p) {
    int64_t count = rows->shape[2], queries = p->q.shape[TOKEN];
    TRY(check_floats("rows", rows, (int64_t[]){p->q.shape[BATCH], p->heads, count, p->keys.tokens},
                     "which is [batch, heads, n, keys]"));
    if (first_query < 0 || first_query > queries - count)
        return FAIL(CATTN_INVALID,
                    "{first_query} is %" PRId64 "; the %" PRId64 " queries of {rows} must lie "
                    "among {q}'s %" PRId64,
                    first_query, count, queries);
    return CATTN_OK;
}

cattn_status cattn_check_weights(const cattn_weights *descriptor, Weighing *w, Problem *p) {
    cattn_weights given;
    TRY(cattn_read_sized("weights", descriptor, &given, sizeof given));
    if (!is_given(&p->lse))
        return FAIL(CATTN_INVALID, "{lse} is absent; the weights need the forward's");
    *w = (Weighing){0};
    if (take_optional(&w->key_totals, &given.key_totals))
        TRY(check_key_totals(&w->key_totals, p));
    if (take_optional(&w->rows, &given.rows)) {
        TRY(check_rows(&w->rows, given.first_query, p));
        w->first_query = (int32_t)given.first_query;
    }
    p->weighing = w;
    p->invariant = false;
    p->dropout = (Dropout){0};
    p->row_max = p->out_remainder = (cattn_tensor){0};
    return CATTN_OK;
}
