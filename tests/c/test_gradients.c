/* The backward pass's descriptor, and its reference against finite differences of the forward. */
#include "small_problem.h"

#include <math.h>

#include "base/tensor.h"

static cattn_attention p;
static cattn_gradients g;

static cattn_tensor at(float *data, cattn_tensor like) {
    like.data = data;
    return like;
}

/* Gives `p` its outputs, and `g` its inputs. */
static void prepare(void) {
    assert_int_equal(cattn_forward(&p, &on_reference), CATTN_OK);
    for (size_t i = 0; i < COUNT(memory.dout); i++)
        memory.dout[i] = (float)(i % 5) / 2 - 1;
    for (size_t i = 0; i < COUNT(memory.dlse); i++)
        memory.dlse[i] = (float)(i % 3) * 4 - 3;
    g = (cattn_gradients){.size = sizeof g,
                          .dout = at(memory.dout, p.out),
                          .dlse = at(memory.dlse, p.lse),
                          .dq = at(memory.dq, p.q),
                          .dk = at(memory.dk, p.k),
                          .dv = at(memory.dv, p.v)};
}

static void reset(void) {
    p = small_problem();
    prepare();
}

static void expect_invalid(const char *text, bool by_plan_too) {
    Snapshot before = snapshot();
    cattn_plan plan = {.size = sizeof plan};
    if (by_plan_too)
        assert_refused(cattn_plan_backward(&p, &g, NULL, &plan), CATTN_INVALID, text);
    else
        assert_int_equal(cattn_plan_backward(&p, &g, NULL, &plan), CATTN_OK);
    assert_refused(cattn_backward(&p, &g, NULL), CATTN_INVALID, text);
    assert_memory_is(before);
}

/* Make the changes that follow the text to a valid `p` and `g`. A plan does not look at memory. */
#define BOTH_REFUSE(text, ...) (reset(), __VA_ARGS__, expect_invalid(text, true))
#define CALL_REFUSES(text, ...) (reset(), __VA_ARGS__, expect_invalid(text, false))

TEST(each_gradient_is_checked) {
    const char *names[] = {"dout", "dlse", "dq", "dk", "dv"};
    cattn_tensor *tensors[] = {&g.dout, &g.dlse, &g.dq, &g.dk, &g.dv};
    for (size_t i = 0; i < COUNT(names); i++) {
        cattn_tensor *t = tensors[i];
#define NAMES_IT(refusal)                                                                          \
    (refusal, assert_ptr_equal(strstr(cattn_last_error(), names[i]), cattn_last_error()))
        NAMES_IT(BOTH_REFUSE(".dtype is 99", t->dtype = 99));
        NAMES_IT(BOTH_REFUSE(".dtype is 0", t->dtype = CATTN_ABSENT));
        NAMES_IT(BOTH_REFUSE(" is bf16; it must be fp32", t->dtype = CATTN_BF16));
        NAMES_IT(BOTH_REFUSE(".reserved is 1", t->reserved = 1));
        NAMES_IT(BOTH_REFUSE("aligned", t->data = (char *)t->data + 2));
        NAMES_IT(BOTH_REFUSE("2^48", t->stride[1] = INT64_MAX));
        NAMES_IT(CALL_REFUSES(".data is NULL", t->data = NULL));
        for (int axis = 0; axis < 4; axis++)
            NAMES_IT(BOTH_REFUSE(" has shape ", t->shape[axis]++));
    }
}

TEST(the_rest_of_the_call_is_checked) {
    BOTH_REFUSE("lse is absent", p.lse = (cattn_tensor){0});
    BOTH_REFUSE("gradients->reserved", g.reserved[6] = 1);
    BOTH_REFUSE("gradients->size is 0", g.size = 0);
    BOTH_REFUSE("chunk is -3", p.chunk = -3);
    CALL_REFUSES("k_lengths[1] is 6", p.k_lengths = INTEGERS(5, 6));
    reset();
    assert_refused(cattn_backward(&p, NULL, NULL), CATTN_INVALID, "gradients is NULL");
    assert_refused(cattn_plan_backward(&p, &g, NULL, NULL), CATTN_INVALID, "plan is NULL");
    char byte;
    cattn_where where = {.size = sizeof where, .workspace = &byte, .workspace_bytes = 1};
    assert_refused(cattn_backward(&p, &g, &where), CATTN_WORKSPACE_TOO_SMALL,
                   "cattn_plan_backward");
}

TEST(gradients_need_their_own_memory) {
    CALL_REFUSES("dq overlaps q", g.dq.data = memory.q);
    CALL_REFUSES("dq overlaps out", g.dq.data = memory.out);
    CALL_REFUSES("dq overlaps dout", g.dq.data = memory.dout);
    CALL_REFUSES("dk overlaps lse", p.lse.data = memory.dk);
    CALL_REFUSES("dv overlaps dlse", g.dlse.data = memory.dv);
    CALL_REFUSES("dk overlaps dv", g.dv.data = memory.dk + 1);
    CALL_REFUSES("dv has strides that overlap", g.dv.stride[0] = 0);
    reset();
    g.dout = p.out; /* both are only read */
    assert_int_equal(cattn_backward(&p, &g, NULL), CATTN_OK);
}

TEST(gradients_may_be_slices_of_one_packed_tensor) {
    enum { ALL_HEADS = HEADS + 2 * KV_HEADS };
    float packed[SEQUENCES][QUERIES][ALL_HEADS][WIDTH];
    reset();
    p.k.shape[1] = p.v.shape[1] = g.dk.shape[1] = g.dv.shape[1] = QUERIES;
    assert_int_equal(cattn_backward(&p, &g, NULL), CATTN_OK);

    cattn_gradients apart = g;
    cattn_tensor *slices[] = {&g.dq, &g.dk, &g.dv};
    const cattn_tensor *expected[] = {&apart.dq, &apart.dk, &apart.dv};
    for (int64_t i = 0, head = 0; i < 3; head += expected[i++]->shape[2]) {
        *slices[i] =
            cattn_dense(packed[0][0][head], CATTN_F32, SEQUENCES, QUERIES, ALL_HEADS, WIDTH);
        slices[i]->shape[2] = expected[i]->shape[2];
    }
    assert_int_equal(cattn_backward(&p, &g, NULL), CATTN_OK);
    for (int i = 0; i < 3; i++)
        for (int64_t row = 0; row < (int64_t)SEQUENCES * QUERIES; row++)
            assert_memory_equal(row_at(slices[i], row / QUERIES, row % QUERIES, 0),
                                row_at(expected[i], row / QUERIES, row % QUERIES, 0),
                                slices[i]->shape[2] * sizeof packed[0][0][0]);

    g.dv.data = (float *)g.dv.data - 1;
    assert_refused(cattn_backward(&p, &g, NULL), CATTN_INVALID, "dk overlaps dv");
}

/* The loss whose derivatives are dout and dlse, with one input moved by `step`. */
static double loss_after(float *input, float step) {
    float saved = *input;
    *input += step;
    assert_int_equal(cattn_forward(&p, &on_reference), CATTN_OK);
    *input = saved;
    double loss = 0;
    for (size_t i = 0; i < COUNT(memory.out); i++)
        loss += (double)memory.out[i] * memory.dout[i];
    for (size_t i = 0; g.dlse.dtype && i < COUNT(memory.lse); i++)
        loss += isinf(memory.lse[i]) ? 0 : (double)memory.lse[i] * memory.dlse[i];
    return loss;
}

static void assert_slopes(float *inputs, const float *gradient, size_t count) {
    const float step = 0x1p-6F;
    for (size_t i = 0; i < count; i++) {
        double slope = (loss_after(inputs + i, step) - loss_after(inputs + i, -step)) / (2 * step);
        if (!(fabs(slope - gradient[i]) < 1e-3))
            fail_msg("element %zu has a gradient of %g, but a slope of %g", i, gradient[i], slope);
    }
}

TEST(the_reference_matches_finite_differences) {
    static const int32_t q_lengths[] = {2, 3}, k_lengths[] = {5, 2};
    for (int variant = 0; variant < 16; variant++) {
        p = small_problem();
        p.causal = variant & 1;
        if (variant & 2) {
            p.scale = -0.4;
            p.window_left = 1;
        }
        if (variant & 4) {
            p.q_lengths = q_lengths;
            p.k_lengths = k_lengths;
        }
        prepare();
        if (variant & 8)
            g.dlse = (cattn_tensor){0};
        assert_int_equal(cattn_backward(&p, &g, &on_reference), CATTN_OK);
        assert_slopes(memory.q, memory.dq, COUNT(memory.q));
        assert_slopes(memory.k, memory.dk, COUNT(memory.k));
        assert_slopes(memory.v, memory.dv, COUNT(memory.v));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_gradient_is_checked),
        cmocka_unit_test(the_rest_of_the_call_is_checked),
        cmocka_unit_test(gradients_need_their_own_memory),
        cmocka_unit_test(gradients_may_be_slices_of_one_packed_tensor),
        cmocka_unit_test(the_reference_matches_finite_differences),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
