/* The reference, on cases that can be worked out by hand. */
#include "harness.h"

#include <math.h>

enum { TOKENS = 4 };

#define FLOATS(...) ((const float[]){__VA_ARGS__})

static float out[TOKENS], lse[TOKENS];

/* With Q at 0, a query gets the mean of the values that it sees, and ln(their count) as its LSE. */
static cattn_attention averaging(cattn_attention problem, int64_t queries, int64_t keys) {
    static const float zeros[TOKENS], values[TOKENS] = {1, 2, 4, 8};
    problem.size = sizeof problem;
    problem.q = cattn_dense(zeros, CATTN_F32, 1, queries, 1, 1);
    problem.k = cattn_dense(values, CATTN_F32, 1, keys, 1, 1);
    problem.v = problem.k;
    problem.out = cattn_dense(out, CATTN_F32, 1, queries, 1, 1);
    problem.lse = cattn_dense(lse, CATTN_F32, 1, 1, queries, 1);
    return problem;
}

static void run(const cattn_attention *problem) {
    memset(out, 0xff, sizeof out);
    memset(lse, 0xff, sizeof lse);
    assert_int_equal(cattn_forward(problem, &on_reference), CATTN_OK);
}

static void assert_near(double got, double expected) {
    if (got != expected && !(fabs(got - expected) <= 1e-6))
        fail_msg("%.9g is not %.9g", got, expected);
}

/* `seen` has a word for each query, with an x for each key that it sees: "x... xx..". */
static void expect_seen(cattn_attention options, int64_t queries, int64_t keys, const char *seen) {
    cattn_attention problem = averaging(options, queries, keys);
    run(&problem);
    for (int64_t i = 0; i < queries; i++, seen += keys + 1) {
        double sum = 0, count = 0;
        for (int j = 0; j < keys; j++) {
            count += seen[j] == 'x';
            sum += seen[j] == 'x' ? 1 << j : 0;
        }
        assert_near(out[i], count ? sum / count : 0);
        assert_near(lse[i], log(count));
    }
}

#define SEES(queries, keys, seen, ...)                                                             \
    expect_seen((cattn_attention){__VA_ARGS__}, queries, keys, seen)

TEST(masks) {
    SEES(2, 4, "xxxx xxxx", 0);
    SEES(2, 0, " ", 0);
    SEES(2, 4, "xxx. xxxx", .causal = true);
    SEES(4, 2, ".. .. x. xx", .causal = true);
    SEES(2, 4, "x... xx..", .causal = true, .has_query_position = true);
    SEES(3, 4, ".... x... xx..", .causal = true, .query_position = -1);
    SEES(4, 4, "x... xx.. .xx. ..xx", .causal = true, .window_left = 1, .window_right = 2);
    SEES(4, 4, "xx.. .xx. ..xx ...x", .has_window_left = true, .window_right = 1);
    SEES(2, 4, "xxx. xxxx", .window_left = INT64_MAX, .has_window_right = true);
    SEES(4, 4, "xxx. xxx. xxx. ...x", .chunk = 3);
    SEES(4, 3, "... xx. xx. ..x", .chunk = 2);
}

TEST(ragged_batches) {
    SEES(4, 4, "xx.. xx.. ..xx ....", .sequences = 3, .q_offsets = INTEGERS(0, 2, 2, 3),
         .k_offsets = INTEGERS(0, 2, 2, 4));
    SEES(4, 4, ".x.. .... ..x. ..xx", .sequences = 2, .q_offsets = INTEGERS(0, 2, 4),
         .k_offsets = INTEGERS(1, 2, 4), .q_lengths = INTEGERS(1, 2), .causal = true);
    SEES(3, 4, "xx.. xxx. ....", .q_lengths = INTEGERS(2), .k_lengths = INTEGERS(3),
         .causal = true);
}

TEST(weights_follow_the_scale) {
    cattn_attention problem = averaging((cattn_attention){0}, 1, 2);
    problem.q = cattn_dense(FLOATS(1, 1, 1, 1), CATTN_F32, 1, 1, 1, 4);
    problem.k = cattn_dense(FLOATS(0, 0, 0, 0, 1, 1, 2, -2), CATTN_F32, 1, 2, 1, 4);
    run(&problem); /* the products are 0 and 2, and the default scale is 1/2 */
    assert_near(out[0], (1 + 2 * exp(1)) / (1 + exp(1)));
    assert_near(lse[0], log(1 + exp(1)));
    problem.scale = -log(3) / 2;
    run(&problem);
    assert_near(out[0], 1.25);
    problem.scale = 0x1p100;
    run(&problem);
    assert_near(out[0], 2);
    assert_near(lse[0], 0x1p101);
    problem.scale = 0;
    problem.has_scale = true;
    run(&problem);
    assert_near(out[0], 1.5);
}

TEST(neighbouring_heads_share_a_kv_head) {
    cattn_attention problem = averaging((cattn_attention){0}, 1, 1);
    problem.q = cattn_dense(FLOATS(1, 2, 3, 4), CATTN_F32, 1, 1, 4, 1);
    problem.k = problem.v = cattn_dense(FLOATS(5, 7), CATTN_F32, 1, 1, 2, 1);
    problem.out = cattn_dense(out, CATTN_F32, 1, 1, 4, 1);
    problem.lse = cattn_dense(lse, CATTN_F32, 1, 4, 1, 1);
    run(&problem);
    assert_memory_equal(out, FLOATS(5, 5, 7, 7), sizeof out);
    assert_memory_equal(lse, FLOATS(5, 10, 21, 28), sizeof lse);
}

TEST(a_nan_reaches_the_rows_that_see_it) {
    cattn_attention problem = averaging((cattn_attention){.causal = true}, 2, 2);
    problem.k.data = (void *)FLOATS(1, NAN);
    run(&problem);
    assert_near(out[0], 1);
    assert_true(isnan(out[1]) && isnan(lse[1]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(masks),
        cmocka_unit_test(ragged_batches),
        cmocka_unit_test(weights_follow_the_scale),
        cmocka_unit_test(neighbouring_heads_share_a_kv_head),
        cmocka_unit_test(a_nan_reaches_the_rows_that_see_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
