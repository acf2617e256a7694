#include "api/check.h"

#include "api/batch.h"
#include "api/cache.h"
#include "api/modifiers.h"
#include "api/sized.h"
#include "api/views.h"
#include "base/error.h"

#include <float.h>
#include <math.h>

static cattn_status check_kv_dtypes(const Problem *p) {
    TRY(cattn_refuse_quant_blocks(CATTN_INVALID, &p->k, &p->v, "that needs {has_cache}"));
    bool is_upcast = p->q.dtype == CATTN_F32 && is_number(p->k.dtype);
    if (!is_upcast)
        TRY(cattn_expect_dtype("k", &p->k, p->q.dtype,
                               p->q.dtype == CATTN_F32 ? ", like {q}, or bf16 or fp16"
                                                       : ", like {q}"));
    return cattn_expect_dtype("v", &p->v, p->k.dtype,
                              p->k.dtype == p->q.dtype ? ", like {q}" : ", like {k}");
}

static cattn_status check_inputs(Problem *p) {
    TRY(cattn_check_view("q", &p->q));
    if (!is_number(p->q.dtype) && !has_fp8_queries(p))
        return FAIL(CATTN_INVALID, "{q} is %s; it must be fp32, bf16, fp16 or fp8_e4m3",
                    cattn_dtype_name((cattn_dtype)p->q.dtype));
    TRY(cattn_expect_head_dim("q", &p->q, CATTN_MAX_CACHE_DIM));
    TRY(cattn_check_view("k", &p->k));
    TRY(cattn_check_view("v", &p->v));
    TRY(p->has_cache ? cattn_check_cache_rows(&p->k, &p->v, "q", p->q.dtype) : check_kv_dtypes(p));
    TRY(cattn_expect_head_dim("v", &p->v, CATTN_MAX_DIM));
    p->heads = (int32_t)p->q.shape[HEAD];
    p->kv_heads = (int32_t)p->k.shape[HEAD];
    p->dim = (int32_t)p->q.shape[DIM];
    p->value_dim = (int32_t)p->v.shape[DIM];

    const int64_t *k = p->k.shape;
    TRY(cattn_expect_shape("k", &p->k, (int64_t[]){k[BATCH], k[TOKEN], k[HEAD], p->dim},
                           "with {q}'s head dimension"));
    TRY(cattn_expect_shape("v", &p->v, (int64_t[]){k[BATCH], k[TOKEN], k[HEAD], p->value_dim},
                           "with {k}'s batch, keys and heads"));
    if (p->heads != p->kv_heads && (!p->heads || !p->kv_heads || p->heads % p->kv_heads))
        return FAIL(CATTN_INVALID,
                    "{k} has %d heads; that must divide {q}'s %d (the layout is "
                    "[batch, tokens, heads, dim])",
                    p->kv_heads, p->heads);
    return CATTN_OK;
}

static cattn_status check_wide_dtype(int32_t given, Problem *p) {
    if (given && !has_fp8_queries(p))
        return FAIL(CATTN_INVALID,
                    "{wide_dtype} is given, and {q} is %s; only fp8_e4m3 is dequantised",
                    cattn_dtype_name((cattn_dtype)p->q.dtype));
    if (given && given != CATTN_BF16 && given != CATTN_F16)
        return FAIL(CATTN_INVALID, "{wide_dtype} is %d; it must be CATTN_BF16 or CATTN_F16", given);
    p->wide_dtype = given ? given : p->out.dtype == CATTN_F16 ? CATTN_F16 : CATTN_BF16;
    return CATTN_OK;
}

static cattn_status check_outputs(const cattn_attention *given, Problem *p) {
    const int64_t *q = p->q.shape;
    TRY(cattn_check_view("out", &p->out));
    TRY(check_wide_dtype(given->wide_dtype, p));
    if (p->out.dtype != CATTN_F32)
        TRY(cattn_expect_dtype("out", &p->out, working_dtype(p),
                               has_fp8_queries(p)        ? ", like {wide_dtype}, or fp32"
                               : p->q.dtype == CATTN_F32 ? ", like {q}"
                                                         : ", like {q}, or fp32"));
    TRY(cattn_expect_shape("out", &p->out, (int64_t[]){q[BATCH], q[TOKEN], q[HEAD], p->value_dim},
                           "like {q} with {v}'s head dimension"));
    if (take_optional(&p->row_max, &given->row_max))
        TRY(cattn_check_per_query("row_max", &p->row_max, &p->q));
    return take_optional(&p->lse, &given->lse) ? cattn_check_per_query("lse", &p->lse, &p->q)
                                               : CATTN_OK;
}

static cattn_status check_remainders(const cattn_attention *given, Problem *p) {
    bool of_out = take_optional(&p->out_remainder, &given->out_remainder);
    bool of_lse = take_optional(&p->lse_remainder, &given->lse_remainder);
    const char *name = of_out ? "out_remainder" : "lse_remainder";
    if (!of_out && !of_lse)
        return CATTN_OK;
    if (of_out && (p->has_cache || has_fp8_queries(p)))
        return FAIL(CATTN_INVALID, "{%s} is given; a KV cache and FP8 have no backward pass", name);
    if (!is_given(&p->lse))
        return FAIL(CATTN_INVALID, "{%s} is given; it needs {lse}", name);
    if (of_lse)
        TRY(cattn_check_per_query("lse_remainder", &p->lse_remainder, &p->q));
    if (!of_out)
        return CATTN_OK;
    if (p->out.dtype == CATTN_F32)
        return FAIL(CATTN_INVALID, "{out_remainder} is given; an {out} in fp32 has none");
    TRY(cattn_check_view(name, &p->out_remainder));
    TRY(cattn_expect_dtype(name, &p->out_remainder, CATTN_U8, ""));
    return cattn_expect_shape(name, &p->out_remainder, p->out.shape, "like {out}");
}

static cattn_status check_batch(const cattn_attention *given, Problem *p) {
    TRY(cattn_check_queries(given, "q", &p->q, &p->sequences, &p->queries));
    TRY(cattn_check_keys(given, &p->k, &p->keys));
    if (p->has_cache)
        TRY(cattn_check_pages(given, &p->k, p->sequences, &p->keys, &p->pages));
    return is_paged(given) ? CATTN_OK : cattn_expect_batch("k", &p->k, "k", &p->keys, p->sequences);
}

/* A count of keys: beyond 32 bits, all mean the same. */
static cattn_status read_extent(const char *name, int64_t value, bool given, int32_t *extent) {
    if (value < 0)
        return FAIL(CATTN_INVALID,
                    "{%s} is %" PRId64 "; it must not be negative (leave it unset for no bound)",
                    name, value);
    if (value || given)
        *extent = (int32_t)min64(value, UNBOUNDED);
    return CATTN_OK;
}

static cattn_status check_options(const cattn_attention *given, Problem *p) {
    TRY(cattn_expect_zeros("problem->reserved", given->reserved, sizeof given->reserved));
    if (!(fabs(given->scale) <= FLT_MAX))
        return FAIL(CATTN_INVALID, "{scale} is %g; it must be finite as a float", given->scale);
    p->scale = given->scale != 0 || given->has_scale ? given->scale : 1 / sqrt(p->dim);

    if (given->query_position < -CATTN_MAX_TOKENS || given->query_position > CATTN_MAX_TOKENS)
        return FAIL(CATTN_INVALID, "{query_position} is %" PRId64 "; it must be within %d of 0",
                    given->query_position, CATTN_MAX_TOKENS);
    p->rules = (Visibility){.left = UNBOUNDED,
                            .right = UNBOUNDED,
                            .position = (int32_t)given->query_position,
                            .has_position = given->query_position || given->has_query_position};
    TRY(read_extent("window_left", given->window_left, given->has_window_left, &p->rules.left));
    TRY(read_extent("window_right", given->window_right, given->has_window_right, &p->rules.right));
    TRY(read_extent("chunk", given->chunk, false, &p->rules.chunk));
    if (given->causal)
        p->rules.right = 0;
    return CATTN_OK;
}

cattn_status cattn_check_problem(const cattn_attention *given, Problem *problem) {
    cattn_attention resized;
    if (!has_size(given, sizeof *given)) {
        TRY(cattn_read_sized("problem", given, &resized, sizeof resized));
        given = &resized;
    }
    *problem = (Problem){0};
    problem->q = given->q;
    problem->k = given->k;
    problem->v = given->v;
    problem->out = given->out;
    problem->has_cache = given->has_cache;
    TRY(check_inputs(problem));
    TRY(check_batch(given, problem));
    TRY(check_outputs(given, problem));
    TRY(check_remainders(given, problem));
    TRY(check_options(given, problem));
    if (has_serving_options(given))
        TRY(cattn_check_serving_options(given, problem));
    return cattn_check_modifiers(given, problem);
}

static cattn_status check_gradient(const char *name, cattn_tensor *gradient, const cattn_tensor *of,
                                   const Problem *p) {
    bool is_upcast = (of == &p->k || of == &p->v) && p->k.dtype != p->q.dtype;
    TRY(cattn_check_view(name, gradient));
    TRY(cattn_expect_dtype(name, gradient, is_upcast ? p->k.dtype : p->q.dtype,
                           is_upcast ? ", like {k}" : ", like {q}"));
    return cattn_expect_shape(name, gradient, of->shape,
                              "like the tensor that it is the gradient of");
}

cattn_status cattn_check_gradients(const cattn_gradients *descriptor, Problem *p) {
    cattn_gradients given;
    TRY(cattn_read_sized("gradients", descriptor, &given, sizeof given));
    TRY(cattn_expect_zeros("gradients->reserved", given.reserved, sizeof given.reserved));
    if (p->has_cache)
        return FAIL(CATTN_INVALID, "{has_cache} is set; a KV cache has no backward pass");
    if (has_fp8_queries(p))
        return FAIL(CATTN_UNSUPPORTED,
                    "{q} is fp8_e4m3; the backward pass takes fp32, bf16 or fp16");
    if (!is_given(&p->lse))
        return FAIL(CATTN_INVALID, "{lse} is absent; the backward pass needs the forward's");
    if (given.longest_keys < 0)
        return FAIL(CATTN_INVALID, "{longest_keys} is %" PRId64 "; it must not be negative",
                    given.longest_keys);
    p->longest_keys = (int32_t)min64(given.longest_keys, CATTN_MAX_TOKENS);
    p->dout = given.dout;
    p->dlse = given.dlse;
    p->dq = given.dq;
    p->dk = given.dk;
    p->dv = given.dv;
    p->deterministic = given.deterministic;
    p->invariant = false; /* a promise of the forward pass alone */
    p->row_max = (cattn_tensor){0};
    TRY(check_gradient("dout", &p->dout, &p->out, p));
    TRY(check_gradient("dq", &p->dq, &p->q, p));
    TRY(check_gradient("dk", &p->dk, &p->k, p));
    TRY(check_gradient("dv", &p->dv, &p->v, p));
    if (!is_left_out(&p->dlse))
        TRY(cattn_check_per_query("dlse", &p->dlse, &p->q));
    return cattn_check_modifier_gradients(&given, p);
}
