/* Filling a KV cache: check, and hand over to a back end. */
#include "api/append.h"

#include "api/batch.h"
#include "api/cache.h"
#include "api/memory.h"
#include "api/scales.h"
#include "api/sized.h"
#include "api/views.h"
#include "api/where.h"
#include "base/contents.h"
#include "base/error.h"

static cattn_status check_values(Append *a) {
    const int64_t *cache = a->k_cache.shape, *k = a->k.shape;
    TRY(cattn_check_view("v", &a->v_cache));
    TRY(cattn_expect_head_dim("v", &a->v_cache, CATTN_MAX_DIM));
    int64_t value_dim = a->v_cache.shape[DIM];
    TRY(cattn_expect_shape("v", &a->v_cache,
                           (int64_t[]){cache[BATCH], cache[TOKEN], cache[HEAD], value_dim},
                           "with {k}'s batch, keys and heads"));
    TRY(cattn_check_view("tokens->v", &a->v));
    TRY(cattn_expect_dtype("tokens->v", &a->v, a->k.dtype, ", like {tokens->k}"));
    return cattn_expect_shape("tokens->v", &a->v,
                              (int64_t[]){k[BATCH], k[TOKEN], k[HEAD], value_dim},
                              "like {tokens->k} with {v}'s head dimension");
}

/* Whether writing k's rows writes all of v too, as in latent attention. */
static bool is_view_of_columns(const cattn_tensor *v, const cattn_tensor *k) {
    for (int axis = 0; axis < DIM; axis++)
        if (v->shape[axis] != k->shape[axis] || v->stride[axis] != k->stride[axis])
            return false;
    int64_t spare_bytes = storage_bytes(k->dtype, k->shape[DIM] - v->shape[DIM]);
    uintptr_t offset = (uintptr_t)v->data - (uintptr_t)k->data;
    return v->dtype == k->dtype && v->stride[DIM] == 1 && spare_bytes >= 0 &&
           offset <= (uintptr_t)spare_bytes &&
           offset % cattn_dtype_bytes((cattn_dtype)k->dtype) == 0;
}

/* The values of a cache are written exactly once: by tokens->v, or as a part of the keys. */
static cattn_status check_source_of_values(cattn_tensor v_cache, const Append *a) {
    if (is_left_out(&v_cache))
        return CATTN_OK;
    TRY(cattn_check_view("v", &v_cache));
    if (is_empty(&v_cache))
        return CATTN_OK;
    bool is_view = is_view_of_columns(&v_cache, &a->k_cache);
    if (is_view && is_given(&a->v))
        return FAIL(CATTN_INVALID,
                    "{v} is a view of {k}'s columns, so {tokens->k} holds the values "
                    "already; pass no {tokens->v}");
    if (!is_view && !is_given(&a->v))
        return FAIL(CATTN_INVALID,
                    "{tokens->v} is absent; it must be given, unless {v} is absent too "
                    "or is a view of {k}'s columns");
    return CATTN_OK;
}

static cattn_status check_tensors(const cattn_attention *problem, Append *a) {
    if (!problem->has_cache)
        return FAIL(CATTN_INVALID, "{has_cache} is not set; an append needs a cache to write to");
    const int64_t *cache = a->k_cache.shape, *k = a->k.shape;
    TRY(cattn_check_view("k", &a->k_cache));
    TRY(cattn_check_numbers("tokens->k", &a->k, CATTN_MAX_CACHE_DIM));
    TRY(cattn_expect_shape("tokens->k", &a->k,
                           (int64_t[]){k[BATCH], k[TOKEN], cache[HEAD], cache[DIM]},
                           "with {k}'s heads and head dimension"));
    if (!is_left_out(&a->v)) {
        a->v_cache = problem->v;
        a->v_scale = problem->v_scale;
        TRY(check_values(a));
    }
    TRY(cattn_check_cache_rows(&a->k_cache, &a->v_cache, "tokens->k", a->k.dtype));
    return check_source_of_values(problem->v, a);
}

static cattn_status check_places(const cattn_attention *problem, Append *a) {
    Arrivals *arrivals = &a->arrivals;
    TRY(cattn_check_queries(problem, "tokens->k", &a->k, &a->sequences, &arrivals->tokens));
    TRY(cattn_check_keys(problem, &a->k_cache, &arrivals->keys));
    TRY(cattn_check_pages(problem, &a->k_cache, a->sequences, &arrivals->keys, &arrivals->pages));
    /* Slots name their own pages. With no tokens, they may have no address. */
    if (!is_paged(problem) && !arrivals->slots && a->k.shape[BATCH] && a->k.shape[TOKEN])
        TRY(cattn_expect_batch("k", &a->k_cache, "k", &arrivals->keys, a->sequences));
    TRY(cattn_check_index_array(problem, CATTN_SLOTS, "slots", arrivals->slots,
                                &arrivals->int64_slots));
    return cattn_check_index_array(problem, CATTN_POSITIONS, "positions", arrivals->positions,
                                   &arrivals->int64_positions);
}

static cattn_status check_scale(const char *name, bool is_found, cattn_tensor *scale,
                                const cattn_tensor *cache, const Append *a) {
    const Pages *pages = &a->arrivals.pages;
    TRY(cattn_check_cache_scale(name, scale, cache, pages, a->sequences));
    bool is_by_row = is_given(scale) && pages->has_scale_blocks && pages->scale_block_log2 == 0 &&
                     memcmp(scale->shape, cache->shape, DIM * sizeof *cache->shape) == 0;
    if (is_found && !is_by_row)
        return FAIL(
            CATTN_INVALID,
            "{finds_%s} is set; it needs {tokens->%c}, a {cache_scale_block} of 1, and a {%s} with "
            "an entry for each page, head and row",
            name, name[0], name);
    return CATTN_OK;
}

static cattn_status check_tables(int64_t column, Append *a) {
    const int64_t *shape = a->cos.shape;
    TRY(cattn_check_view("cos", &a->cos));
    TRY(cattn_check_view("sin", &a->sin));
    if (a->cos.dtype != CATTN_F32)
        TRY(cattn_expect_dtype("cos", &a->cos, a->k.dtype,
                               a->k.dtype == CATTN_F32 ? ", like {tokens->k}"
                                                       : ", like {tokens->k}, or fp32"));
    TRY(cattn_expect_dtype("sin", &a->sin, a->cos.dtype, ", like {cos}"));
    TRY(cattn_expect_shape("cos", &a->cos,
                           (int64_t[]){1, max64(shape[TOKEN], 1), 1, max64(shape[DIM], 1)},
                           "which is [1, positions, 1, pairs], with at least one of each"));
    TRY(cattn_expect_shape("sin", &a->sin, shape, "like {cos}"));
    if (column < 0 || column > a->k.shape[DIM] - 2 * shape[DIM])
        return FAIL(CATTN_INVALID,
                    "{rotary_column} is %" PRId64 " and {cos} has %" PRId64
                    " pairs; they must lie within {k}'s %" PRId64 " columns",
                    column, shape[DIM], a->k.shape[DIM]);
    a->rotary_column = (int32_t)column;
    a->arrivals.positions_in_tables = (int32_t)shape[TOKEN];
    return CATTN_OK;
}

static cattn_status check_rotated_q(Append *a) {
    const int64_t *k = a->k.shape;
    TRY(cattn_check_view("q", &a->q));
    TRY(cattn_expect_dtype("q", &a->q, a->k.dtype, ", like {tokens->k}"));
    TRY(cattn_expect_shape("q", &a->q, (int64_t[]){k[BATCH], k[TOKEN], a->q.shape[HEAD], k[DIM]},
                           "with the batch, tokens and head dimension of {tokens->k}"));
    TRY(cattn_check_view("rotated_q", &a->rotated_q));
    TRY(cattn_expect_dtype("rotated_q", &a->rotated_q, a->q.dtype, ", like {q}"));
    return cattn_expect_shape("rotated_q", &a->rotated_q, a->q.shape, "like {q}");
}

static cattn_status check_rotation(const cattn_attention *problem, int64_t column, Append *a) {
    bool has_cos = !is_left_out(&a->cos), has_sin = !is_left_out(&a->sin);
    bool turns_q = !is_left_out(&a->rotated_q);
    if (!has_cos && !has_sin && !turns_q && !a->arrivals.positions)
        return CATTN_OK;
    if (!has_cos || !has_sin)
        return FAIL(
            CATTN_INVALID,
            "{%s} is absent; a rotation, its {positions} and {rotated_q} need both {cos} and {sin}",
            has_cos ? "sin" : "cos");
    TRY(check_tables(column, a));
    if (!turns_q)
        return CATTN_OK;
    a->q = problem->q;
    return check_rotated_q(a);
}

/* To attention, no k_lengths means a full cache. An append that took it so would write the last
 * rows, and rotate its tokens by their positions. */
static cattn_status expect_lengths_where_needed(const Append *a) {
    const Arrivals *arrivals = &a->arrivals;
    /* An array with no entries may have no address. */
    if (arrivals->keys.lengths || !a->sequences || is_empty(&a->k))
        return CATTN_OK;
    if (!arrivals->slots)
        return FAIL(CATTN_INVALID, "{k_lengths} and {slots} are both absent; one of them must say "
                                   "where the new tokens go");
    if (arrivals->positions_in_tables && !arrivals->positions)
        return FAIL(CATTN_INVALID,
                    "{k_lengths} and {positions} are both absent; a rotation needs one "
                    "of them, since a slot is no position");
    return CATTN_OK;
}

cattn_status cattn_check_append(const cattn_attention *given_problem,
                                const cattn_new_tokens *given_tokens, Append *a) {
    cattn_attention problem;
    cattn_new_tokens tokens;
    TRY(cattn_read_sized("problem", given_problem, &problem, sizeof problem));
    TRY(cattn_read_sized("tokens", given_tokens, &tokens, sizeof tokens));
    TRY(cattn_expect_zeros("tokens->reserved", tokens.reserved, sizeof tokens.reserved));
    *a = (Append){.k_cache = problem.k,
                  .k = tokens.k,
                  .v = tokens.v,
                  .rotated_q = tokens.rotated_q,
                  .cos = tokens.cos,
                  .sin = tokens.sin,
                  .k_scale = problem.k_scale,
                  .arrivals = {.slots = tokens.slots, .positions = tokens.positions},
                  .interleaved = tokens.interleaved,
                  .finds_k_scale = tokens.finds_k_scale,
                  .finds_v_scale = tokens.finds_v_scale};
    TRY(check_tensors(&problem, a));
    TRY(check_places(&problem, a));
    TRY(check_scale("k_scale", a->finds_k_scale, &a->k_scale, &a->k_cache, a));
    TRY(check_scale("v_scale", a->finds_v_scale, &a->v_scale, &a->v_cache, a));
    TRY(check_rotation(&problem, tokens.rotary_column, a));
    return expect_lengths_where_needed(a);
}

cattn_status cattn_check_new_tokens(const cattn_attention *given, Append *append, Problem *p) {
    const cattn_new_tokens *tokens =
        given->size >= offsetof(cattn_attention, int64_arrays) ? given->new_tokens : NULL;
    if (!tokens)
        return CATTN_OK;
    TRY(cattn_check_append(given, tokens, append));
    const int64_t *q = p->q.shape, *k = append->k.shape;
    TRY(cattn_expect_shape("tokens->k", &append->k,
                           (int64_t[]){q[BATCH], q[TOKEN], k[HEAD], k[DIM]},
                           "like {q}'s before the heads, with a new key for each query"));
    p->append = is_empty(&append->k) ? NULL : append;
    if (is_given(&append->rotated_q))
        p->q = append->rotated_q;
    return CATTN_OK;
}

cattn_status cattn_append(const cattn_attention *problem, const cattn_new_tokens *tokens,
                          const cattn_where *where) {
    Append append;
    cattn_where checked;
    const Backend *backend;
    TRY(cattn_check_append(problem, tokens, &append));
    TRY(cattn_check_where(where, &checked, &backend));
    if (!backend->on_host)
        TRY(cattn_check_gpu_cache(&append.k_cache, &append.v_cache));
    Argument arguments[MOST_ARGUMENTS];
    TRY(cattn_check_memory(arguments, cattn_list_append_arguments(&append, arguments)));
    if (is_empty(&append.k) && is_empty(&append.rotated_q))
        return CATTN_OK;
    if (backend->on_host)
        TRY(cattn_check_append_contents(&append));
    return backend->append(&append, &checked);
}
