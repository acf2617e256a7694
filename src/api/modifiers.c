#include "api/modifiers.h"

#include "api/views.h"
#include "base/error.h"

#include <float.h>
#include <math.h>

#define SUMMARY_ALIGNMENT 16

static bool is_given_summary(Summary summary) {
    return summary.data || summary.bytes;
}

void cattn_arrange_over_scores(cattn_tensor *tensor) {
    cattn_swap_heads_and_queries(tensor);
    if (tensor->shape[DIM] <= 1)
        tensor->stride[DIM] = 0;
}

static cattn_status check_dtype(const char *name, const cattn_tensor *tensor, bool boolean,
                                const Problem *p) {
    if (boolean ? tensor->dtype == CATTN_BOOL : is_number(tensor->dtype))
        return CATTN_OK;
    int64_t scores[] = {p->sequences, p->heads, p->queries.tokens, p->keys.tokens};
    bool is_misplaced_mask = tensor == &p->bias && tensor->dtype == CATTN_BOOL;
    return FAIL(CATTN_INVALID,
                "{%s} is %s with shape " SHAPE_FORMAT "; for scores of shape " SHAPE_FORMAT
                " it must be %s",
                name, cattn_dtype_name((cattn_dtype)tensor->dtype), SHAPE_VALUES(tensor->shape),
                SHAPE_VALUES(scores),
                boolean             ? "bool (a mask that is added goes in {bias})"
                : is_misplaced_mask ? "fp32, bf16 or fp16 (a boolean mask goes in {mask})"
                                    : "fp32, bf16 or fp16");
}

/* Whether an axis of `size` cells suits a side. Where the side's tokens are only a capacity, as in
 * a packed batch or a cache, the axis has a size of its own, which bounds the sequences' lengths.
 */
static bool covers(int64_t size, int32_t cell, Sequences *side, const Problem *p) {
    int64_t whole = CEIL_DIV((int64_t)side->tokens, cell);
    bool is_cache = side == &p->keys && p->has_cache;
    if (size == 1 || size == whole || (size > whole && is_cache && p->pages.table))
        return true;
    if (size == 0 || !(side->offsets || (is_cache && side->lengths)))
        return false;
    side->longest = (int32_t)min64(size * cell, side->longest ? side->longest : side->tokens);
    return true;
}

/* A mask, a bias or a block mask, with one element for so many queries and keys. */
static cattn_status check_over_scores(const char *name, cattn_tensor *tensor, bool boolean,
                                      int32_t cell_queries, int32_t cell_keys, Problem *p) {
    TRY(cattn_check_view(name, tensor));
    TRY(check_dtype(name, tensor, boolean, p));
    const int64_t *shape = tensor->shape;
    int64_t whole[] = {p->sequences, p->heads, CEIL_DIV((int64_t)p->queries.tokens, cell_queries),
                       CEIL_DIV((int64_t)p->keys.tokens, cell_keys)};
    if ((shape[0] != 1 && shape[0] != whole[0]) || (shape[1] != 1 && shape[1] != whole[1]) ||
        !covers(shape[2], cell_queries, &p->queries, p) ||
        !covers(shape[3], cell_keys, &p->keys, p))
        return FAIL(CATTN_INVALID,
                    "{%s} has shape " SHAPE_FORMAT "; it must broadcast to " SHAPE_FORMAT
                    ", which is [batch, heads, %s]",
                    name, SHAPE_VALUES(shape), SHAPE_VALUES(whole),
                    tensor == &p->block_mask ? "blocks of queries, blocks of keys"
                                             : "queries, keys");
    cattn_arrange_over_scores(tensor);
    return CATTN_OK;
}

static cattn_status check_block_mask(const cattn_attention *given, Problem *p) {
    if (min64(given->block_queries, given->block_keys) < 1 ||
        max64(given->block_queries, given->block_keys) > CATTN_MAX_TOKENS)
        return FAIL(CATTN_INVALID,
                    "{block_queries} is %" PRId64 " and {block_keys} %" PRId64
                    "; with a {block_mask} each must be from 1 to %d",
                    given->block_queries, given->block_keys, CATTN_MAX_TOKENS);
    p->block_queries = (int32_t)given->block_queries;
    p->block_keys = (int32_t)given->block_keys;
    return check_over_scores("block_mask", &p->block_mask, true, p->block_queries, p->block_keys,
                             p);
}

static cattn_status check_alibi(cattn_tensor *alibi, const Problem *p) {
    TRY(cattn_check_view("alibi", alibi));
    TRY(check_dtype("alibi", alibi, false, p));
    int64_t shape[] = {alibi->shape[0] == 1 ? 1 : p->sequences, alibi->shape[1] == 1 ? 1 : p->heads,
                       1, 1};
    TRY(cattn_expect_shape("alibi", alibi, shape,
                           "a slope for each head, or for each sequence and head"));
    cattn_arrange_over_scores(alibi);
    return CATTN_OK;
}

static cattn_status check_sinks(cattn_tensor *sinks, const Problem *p) {
    TRY(cattn_check_view("sinks", sinks));
    TRY(check_dtype("sinks", sinks, false, p));
    TRY(cattn_expect_shape("sinks", sinks, (int64_t[]){1, p->heads, 1, 1}, "one for each head"));
    cattn_arrange_over_scores(sinks);
    return CATTN_OK;
}

static cattn_status check_softcap(double softcap, Problem *p) {
    if (softcap != 0 && !(softcap >= FLT_MIN && softcap <= FLT_MAX))
        return FAIL(CATTN_INVALID, "{softcap} is %g; it must be above 0, and finite as a float",
                    softcap);
    p->softcap = softcap;
    return CATTN_OK;
}

static cattn_status check_dropout(const cattn_attention *given, Problem *p) {
    double rate = given->dropout;
    if (!(rate >= 0 && rate <= 1))
        return FAIL(CATTN_INVALID, "{dropout} is %g; it must be from 0 to 1", rate);
    p->dropout.factor = rate < 1 ? (float)(1 / (1 - rate)) : 0;
    p->dropout.threshold = (uint32_t)min64((int64_t)(rate * 0x1p32), UINT32_MAX);
    if (!p->dropout.threshold)
        return CATTN_OK;
    if (((uintptr_t)given->dropout_seed_at | (uintptr_t)given->dropout_offset_at) % 8)
        return FAIL(CATTN_INVALID,
                    "{dropout_seed_at} is %p and {dropout_offset_at} %p; both must be aligned to 8",
                    (const void *)given->dropout_seed_at, (const void *)given->dropout_offset_at);
    p->dropout.seed = given->dropout_seed;
    p->dropout.offset = given->dropout_offset;
    p->dropout.seed_at = given->dropout_seed_at;
    p->dropout.offset_at = given->dropout_offset_at;
    return CATTN_OK;
}

cattn_status cattn_check_modifiers(const cattn_attention *given, Problem *p) {
    p->mask_summary = (Summary){given->mask_summary, given->mask_summary_bytes};
    p->bias_summary = (Summary){given->bias_summary, given->bias_summary_bytes};
    p->mask_mod_summary = (Summary){given->mask_mod_summary, given->mask_mod_summary_bytes};
    p->given = (GivenFunctions){given->score_mod, given->mask_mod, NULL};
    if (!given->mask_mod && is_given_summary(p->mask_mod_summary))
        return FAIL(CATTN_INVALID, "{mask_mod_summary} is given; it needs {mask_mod}");
    if (take_optional(&p->mask, &given->mask))
        TRY(check_over_scores("mask", &p->mask, true, 1, 1, p));
    if (take_optional(&p->bias, &given->bias))
        TRY(check_over_scores("bias", &p->bias, false, 1, 1, p));
    if (take_optional(&p->block_mask, &given->block_mask))
        TRY(check_block_mask(given, p));
    if (take_optional(&p->alibi, &given->alibi))
        TRY(check_alibi(&p->alibi, p));
    if (take_optional(&p->sinks, &given->sinks))
        TRY(check_sinks(&p->sinks, p));
    TRY(check_softcap(given->softcap, p));
    return check_dropout(given, p);
}

/* A gradient or a tangent. */
static cattn_status check_derivative(const char *name, cattn_tensor *derivative,
                                     const char *of_name, cattn_tensor of, const char *kind) {
    if (is_left_out(derivative))
        return CATTN_OK;
    if (!is_given(&of))
        return FAIL(CATTN_INVALID, "{%s} is given; it needs {%s}", name, of_name);
    cattn_swap_heads_and_queries(&of);
    TRY(cattn_expect_derivative(name, derivative, &of, kind));
    cattn_arrange_over_scores(derivative);
    return CATTN_OK;
}

cattn_status cattn_check_modifier_gradients(const cattn_gradients *given, Problem *p) {
    p->dbias = given->dbias;
    p->dsinks = given->dsinks;
    p->given.dcaptured = given->dcaptured;
    if (given->dcaptured && !p->given.score_mod)
        return FAIL(CATTN_INVALID, "{dcaptured} is given; it needs {score_mod}");
    TRY(check_derivative("dbias", &p->dbias, "bias", p->bias, "gradient"));
    return check_derivative("dsinks", &p->dsinks, "sinks", p->sinks, "gradient");
}

cattn_status cattn_check_modifier_tangents(const cattn_tangents *given, const Problem *p,
                                           Tangents *t) {
    t->bias = given->bias;
    t->sinks = given->sinks;
    TRY(check_derivative("tangents->bias", &t->bias, "bias", p->bias, "tangent"));
    return check_derivative("tangents->sinks", &t->sinks, "sinks", p->sinks, "tangent");
}

/* `source` is what the summary is of, and `planner` the call that reports its `bytes`. */
static cattn_status expect_summary(const char *name, Summary summary, size_t bytes,
                                   const char *source, const char *planner) {
    if (bytes && summary.bytes != bytes)
        return FAIL(CATTN_INVALID, "{%s_bytes} is %zu; for this %s it must be %zu, as %s reports",
                    name, summary.bytes, source, bytes, planner);
    if ((uintptr_t)summary.data % SUMMARY_ALIGNMENT)
        return FAIL(CATTN_INVALID, "{%s} is %p; it must be aligned to %d", name, summary.data,
                    SUMMARY_ALIGNMENT);
    return CATTN_OK;
}

cattn_status cattn_check_summary(const char *name, Summary summary, const cattn_tensor *tensor,
                                 const Backend *backend) {
    if (!is_given_summary(summary))
        return CATTN_OK;
    if (!is_given(tensor))
        return FAIL(CATTN_INVALID, "{%s} is given; it needs the tensor that it was made from",
                    name);
    return expect_summary(name, summary, backend->summary_bytes(tensor), "tensor",
                          "cattn_plan_summary");
}

cattn_status cattn_check_mask_mod_summary(const char *name, Summary summary, const Problem *problem,
                                          const Backend *backend) {
    return is_given_summary(summary)
               ? expect_summary(name, summary, backend->mask_mod_summary_bytes(problem), "problem",
                                "cattn_plan_mask_mod_summary")
               : CATTN_OK;
}
