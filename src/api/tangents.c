#include "api/tangents.h"

#include "api/modifiers.h"
#include "api/sized.h"
#include "api/views.h"
#include "base/error.h"

static cattn_status check_of_input(const char *name, cattn_tensor *tangent,
                                   const cattn_tensor *of) {
    return is_left_out(tangent) ? CATTN_OK : cattn_expect_derivative(name, tangent, of, "tangent");
}

static cattn_status check_differentiable(const Problem *p) {
    if (p->has_cache)
        return FAIL(CATTN_INVALID, "{has_cache} is set; a KV cache has no derivatives");
    if (has_fp8_queries(p))
        return FAIL(CATTN_UNSUPPORTED, "{q} is fp8_e4m3; forward mode takes fp32, bf16 or fp16");
    if (p->invariant)
        return FAIL(CATTN_UNSUPPORTED, "{invariant} is set; it cannot be used in forward mode");
    if (is_given(&p->row_max))
        return FAIL(CATTN_UNSUPPORTED, "{row_max} is given; only cattn_forward writes it");
    return CATTN_OK;
}

cattn_status cattn_check_tangents(const cattn_tangents *descriptor, Tangents *t, Problem *p) {
    cattn_tangents given;
    TRY(cattn_read_sized("tangents", descriptor, &given, sizeof given));
    TRY(check_differentiable(p));
    *t = (Tangents){.q = given.q, .k = given.k, .v = given.v, .out = given.out, .lse = given.lse};
    p->tangents = t;
    TRY(check_of_input("tangents->q", &t->q, &p->q));
    TRY(check_of_input("tangents->k", &t->k, &p->k));
    TRY(check_of_input("tangents->v", &t->v, &p->v));
    TRY(cattn_check_modifier_tangents(&given, p, t));
    TRY(cattn_expect_derivative("tangents->out", &t->out, &p->out, "tangent"));
    return is_left_out(&t->lse) ? CATTN_OK : cattn_check_per_query("tangents->lse", &t->lse, &p->q);
}
