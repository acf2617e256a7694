/* cattn_jvp: its values beside finite differences, and what it refuses. */
#include "small_problem.h"

#include <math.h>

static const cattn_where on_cpu = {.size = sizeof on_cpu};

/* The tangents lie where the gradients would: those of the inputs, then tout in dout. */
static cattn_tangents small_tangents(const cattn_attention *p) {
    cattn_tangents t = {
        .size = sizeof t, .q = p->q, .k = p->k, .v = p->v, .out = p->out, .lse = p->lse};
    t.q.data = memory.dq;
    t.k.data = memory.dk;
    t.v.data = memory.dv;
    t.out.data = memory.dout;
    t.lse.data = memory.dlse;
    for (size_t i = 0; i < COUNT(memory.dq); i++)
        memory.dq[i] = (float)(i % 5) / 4 - 0.5F;
    for (size_t i = 0; i < COUNT(memory.dk); i++) {
        memory.dk[i] = (float)(i % 3) / 2 - 0.5F;
        memory.dv[i] = (float)(i % 7) - 3;
    }
    return t;
}

static void move_inputs(float step) {
    for (size_t i = 0; i < COUNT(memory.q); i++)
        memory.q[i] += step * memory.dq[i];
    for (size_t i = 0; i < COUNT(memory.k); i++) {
        memory.k[i] += step * memory.dk[i];
        memory.v[i] += step * memory.dv[i];
    }
}

static void assert_slopes(const cattn_where *where) {
    const float step = 0x1p-7F;
    float out[COUNT(memory.out)], lse[COUNT(memory.lse)];
    cattn_attention p = small_problem();
    cattn_tangents t = small_tangents(&p);
    p.causal = true;
    p.softcap = 2;
    p.dropout = 0.25;
    assert_int_equal(cattn_jvp(&p, &t, where), CATTN_OK);
    move_inputs(-step);
    assert_int_equal(cattn_forward(&p, &on_reference), CATTN_OK);
    memcpy(out, memory.out, sizeof out);
    memcpy(lse, memory.lse, sizeof lse);
    move_inputs(2 * step);
    assert_int_equal(cattn_forward(&p, &on_reference), CATTN_OK);
    for (size_t i = 0; i < COUNT(out); i++)
        assert_true(fabsf(memory.dout[i] - (memory.out[i] - out[i]) / (2 * step)) < 1e-3F);
    for (size_t i = 0; i < COUNT(lse); i++)
        assert_true(fabsf(memory.dlse[i] - (memory.lse[i] - lse[i]) / (2 * step)) < 1e-4F);
}

TEST(the_tangents_are_the_slopes_of_the_forward_pass) {
    assert_slopes(&on_reference);
    assert_slopes(&on_cpu);
}

TEST(an_unused_query_has_tangents_of_zero) {
    cattn_attention p = small_problem();
    cattn_tangents t = small_tangents(&p);
    p.q_lengths = INTEGERS(QUERIES, 0);
    assert_int_equal(cattn_jvp(&p, &t, &on_cpu), CATTN_OK);
    for (size_t i = COUNT(memory.dout) / 2; i < COUNT(memory.dout); i++)
        assert_true(memory.dout[i] == 0 && memory.out[i] == 0);
    for (size_t i = COUNT(memory.dlse) / 2; i < COUNT(memory.dlse); i++)
        assert_true(memory.dlse[i] == 0 && memory.lse[i] == -INFINITY);
}

#define assert_spoilt(change, status, text)                                                        \
    do {                                                                                           \
        cattn_attention p = small_problem();                                                       \
        cattn_tangents t = small_tangents(&p);                                                     \
        Snapshot before = snapshot();                                                              \
        change;                                                                                    \
        assert_refused(cattn_jvp(&p, &t, NULL), status, text);                                     \
        assert_memory_is(before);                                                                  \
    } while (0)

TEST(wrong_tangents_are_named_and_nothing_is_written) {
    assert_spoilt(t.q.shape[1]--, CATTN_INVALID, "tangents->q has shape");
    assert_spoilt(t.k.dtype = CATTN_F16, CATTN_INVALID, "tangents->k is fp16");
    assert_spoilt(t.v.data = NULL, CATTN_INVALID, "tangents->v.data is NULL");
    assert_spoilt(t.bias = t.q, CATTN_INVALID, "tangents->bias is given; it needs bias");
    assert_spoilt(t.sinks = t.q, CATTN_INVALID, "tangents->sinks is given; it needs sinks");
    assert_spoilt(t.out = (cattn_tensor){0}, CATTN_INVALID, "tangents->out");
    assert_spoilt(t.out = t.q, CATTN_INVALID, "tangents->out overlaps tangents->q");
    assert_spoilt(t.lse = p.lse, CATTN_INVALID, "lse overlaps tangents->lse");
    assert_spoilt(t.size = 0, CATTN_INVALID, "tangents->size");
}

TEST(what_has_no_forward_mode_is_refused) {
    assert_spoilt(p.has_cache = true, CATTN_INVALID, "a KV cache has no derivatives");
    assert_spoilt(p.invariant = true, CATTN_UNSUPPORTED, "invariant is set");
    assert_spoilt(p.row_max = t.lse, CATTN_UNSUPPORTED, "row_max is given");
}

TEST(a_workspace_that_is_too_small_names_its_plan) {
    static char workspace[64];
    cattn_attention p = small_problem();
    cattn_tangents t = small_tangents(&p);
    cattn_where where = {.size = sizeof where, .workspace = workspace, .workspace_bytes = 64};
    cattn_plan plan = {.size = sizeof plan};
    assert_int_equal(cattn_plan_jvp(&p, &t, &where, &plan), CATTN_OK);
    assert_true(plan.workspace_bytes > sizeof workspace);
    assert_refused(cattn_jvp(&p, &t, &where), CATTN_WORKSPACE_TOO_SMALL, "cattn_plan_jvp");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tangents_are_the_slopes_of_the_forward_pass),
        cmocka_unit_test(an_unused_query_has_tangents_of_zero),
        cmocka_unit_test(wrong_tangents_are_named_and_nothing_is_written),
        cmocka_unit_test(what_has_no_forward_mode_is_refused),
        cmocka_unit_test(a_workspace_that_is_too_small_names_its_plan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
