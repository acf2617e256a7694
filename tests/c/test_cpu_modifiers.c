/* Masks and the other modifiers, in both passes, at each level that this processor runs. */
#define _DEFAULT_SOURCE
#include "modified_problem.h"

#include <float.h>
#include <sys/mman.h>
#include <unistd.h>

static double rounding_of(int32_t dtype) {
    return dtype == CATTN_F32 ? 0 : dtype == CATTN_BF16 ? 0x1p-7 : 0x1p-11;
}

static void check_forward(Case expected, const Kernels *kernels) {
    Case actual = run_forward(expected, kernels, 2);
    const char *name = kernels->forward_name;
    assert_close(actual.p.out, expected.p.out, kernels->word_elements > 1 ? 0x1p-8 : 2e-6, name);
    for (int64_t i = 0; i < elements_of(actual.p.lse); i++) {
        double got = ((float *)actual.p.lse.data)[i], wanted = ((float *)expected.p.lse.data)[i];
        /* The bound of docs/semantics.md, for a largest sum of |q||k| scale of only 2. */
        bool is_right = isfinite(wanted) ? fabs(got - wanted) <= 2e-6 * (3 + fabs(wanted))
                        : isnan(wanted)  ? isnan(got)
                                         : got == wanted;
        if (!is_right)
            fail_msg("%s gives an LSE of %.9g for %.9g", name, got, wanted);
    }
}

static void check_backward(Case expected, const Kernels *kernels) {
    cattn_gradients actual = run_backward(expected, kernels, 3).g, wanted = expected.g;
    const char *name = kernels->backward_name;
    double tolerance = 1e-5 + rounding_of(wanted.dq.dtype);
    assert_close(actual.dq, wanted.dq, tolerance, name);
    assert_close(actual.dk, wanted.dk, tolerance, name);
    assert_close(actual.dv, wanted.dv, tolerance, name);
    /* One number that sums a whole head may cancel to far less than its terms. */
    if (is_given(&wanted.dbias))
        assert_close(actual.dbias, wanted.dbias,
                     (wanted.dbias.shape[3] > 1 ? 1e-5 : 1e-4) + rounding_of(wanted.dbias.dtype),
                     name);
    if (is_given(&wanted.dsinks))
        assert_close(actual.dsinks, wanted.dsinks, 1e-5 + rounding_of(wanted.dsinks.dtype), name);
}

static void check_every_level(Case c) {
    Case expected = run_backward(run_forward(c, NULL, 0), NULL, 0);
    const Kernels *kernels;
    for (int32_t index = 0; (kernels = level_kernels(index, c.p.q.dtype)); index++) {
        check_forward(expected, kernels);
        check_backward(expected, kernels);
    }
    release_all();
}

TEST(any_mix_of_modifiers_matches_the_reference) {
    for (int round = 0; round < 240; round++) {
        int64_t kv_heads = random_between(1, 2), most = round % 8 ? 100 : 260;
        Sizes sizes = {random_between(1, most),         random_between(1, 2 * most),
                       kv_heads * random_between(1, 3), kv_heads,
                       random_between(2, 12),           random_between(2, 12)};
        check_every_level(random_case(CATTN_F32 + round % 3, random_between(1, 3), sizes));
    }
}

static void assert_same_bits(cattn_tensor a, cattn_tensor b) {
    if (is_given(&a))
        assert_memory_equal(a.data, b.data, bytes_of(a));
}

static void assert_same_results(Case a, Case b) {
    assert_same_bits(a.p.out, b.p.out);
    assert_same_bits(a.p.lse, b.p.lse);
    assert_same_bits(a.g.dq, b.g.dq);
    assert_same_bits(a.g.dk, b.g.dk);
    assert_same_bits(a.g.dv, b.g.dv);
    assert_same_bits(a.g.dbias, b.g.dbias);
    assert_same_bits(a.g.dsinks, b.g.dsinks);
}

static Case run_both(Case c, const Kernels *kernels, int64_t threads) {
    return run_backward(run_forward(c, kernels, threads), kernels, threads);
}

TEST(the_thread_count_changes_no_bit) {
    static const int64_t counts[] = {2, 5, 24};
    static const Sizes sizes[] = {
        {150, 401, 6, 2, 16, 16}, {333, 290, 2, 2, 24, 16}, {7, 2001, 3, 1, 32, 32}};
    for (int round = 0; round < 60; round++) {
        Case c = random_case(CATTN_F32 + round % 2, random_between(1, 3), sizes[round % 3]);
        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, c.p.q.dtype)); index++) {
            Case alone = run_both(c, kernels, 1);
            for (size_t i = 0; i < COUNT(counts); i++)
                assert_same_results(alone, run_both(c, kernels, counts[i]));
            Case cramped = c; /* nor does a wrong hint, which cuts the heads */
            cramped.g.longest_keys = 1 + round;
            assert_same_results(alone, run_both(cramped, kernels, 2));
        }
        release_all();
    }
}

/* The threads change which heads take their steps together, and a mask may hide only some. */
TEST(decoding_takes_any_mix_of_modifiers_on_any_threads) {
    for (int round = 0; round < 90; round++) {
        int64_t kv_heads = random_between(1, 6), dim = round % 5 == 0 ? 64
                                                       : round % 2    ? 16
                                                                      : random_between(2, 12);
        Sizes sizes = {random_between(1, 3),
                       random_between(1, round % 6 > 1 ? 500 : 1500),
                       kv_heads * random_between(1, 3),
                       kv_heads,
                       dim,
                       dim};
        Case c = random_case(CATTN_F32 + round % 3, random_between(1, 2), sizes);
        Case expected = run_forward(c, NULL, 0);
        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, c.p.q.dtype)); index++) {
            check_forward(expected, kernels);
            assert_same_bits(run_forward(c, kernels, 1).p.out, run_forward(c, kernels, 24).p.out);
        }
        release_all();
    }
}

TEST(q_and_k_may_have_576_columns_in_both_passes) {
    for (int round = 0; round < 6; round++)
        check_every_level(
            random_case(CATTN_F32 + round % 3, 1,
                        (Sizes){round < 3 ? 2 : 35, 110, 2, 1, CATTN_MAX_CACHE_DIM - round % 2 * 33,
                                CATTN_MAX_DIM}));
}

static cattn_tensor converted(cattn_tensor tensor, int32_t dtype) {
    cattn_tensor copy = tensor;
    copy.dtype = dtype;
    copy = blank_like(copy);
    assert_int_equal(
        cattn_convert(copy.data, dtype, tensor.data, tensor.dtype, (size_t)elements_of(tensor)),
        CATTN_OK);
    return copy;
}

TEST(keys_in_16_bits_under_fp32_queries_give_the_bits_of_their_upcast_copies) {
    for (int round = 0; round < 24; round++) {
        int32_t dtype = round % 2 ? CATTN_BF16 : CATTN_F16;
        Sizes sizes = {round % 3 ? 70 : 1, 300, 4, 2, round % 4 < 2 ? 32 : 21, 16};
        Case narrow = random_case(CATTN_F32, 2, sizes), wide = narrow;
        narrow.g.dk = narrow.p.k = converted(narrow.p.k, dtype);
        narrow.g.dv = narrow.p.v = converted(narrow.p.v, dtype);
        wide.p.k = converted(narrow.p.k, CATTN_F32);
        wide.p.v = converted(narrow.p.v, CATTN_F32);
        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, CATTN_F32)); index++) {
            Case expected = run_both(wide, kernels, 1);
            expected.g.dk = converted(expected.g.dk, dtype);
            expected.g.dv = converted(expected.g.dv, dtype);
            assert_same_results(run_both(narrow, kernels, 3), expected);
        }
        release_all();
    }
}

static const void *summary_of(const cattn_tensor *tensor, size_t *bytes) {
    if (!is_given(tensor))
        return NULL;
    assert_int_equal(cattn_plan_summary(tensor, NULL, bytes), CATTN_OK);
    void *summary = hold(*bytes);
    assert_int_equal(cattn_summarize(tensor, summary, *bytes, NULL), CATTN_OK);
    return summary;
}

TEST(a_prepared_summary_changes_no_bit) {
    for (int round = 0; round < 12; round++) {
        Case c = random_case(CATTN_F32, 2, (Sizes){150, 260, 2, 1, 8, 8}), prepared = c;
        prepared.p.mask_summary = summary_of(&c.p.mask, &prepared.p.mask_summary_bytes);
        if (round % 2)
            prepared.p.bias_summary = summary_of(&c.p.bias, &prepared.p.bias_summary_bytes);
        const Kernels *kernels = level_kernels(0, CATTN_F32);
        assert_same_results(run_both(c, kernels, 2), run_both(prepared, kernels, 2));
        release_all();
    }
}

/* Attention that multiplied them by weights of 0 would give NaN. */
/* A row of the mask takes two pages, and only its first may be touched. */
TEST(a_window_reads_only_its_band_of_a_mask) {
    enum { QUERIES = 200 };
    size_t page = (size_t)sysconf(_SC_PAGESIZE), row = 2 * page;
    Case c = plain_case(CATTN_F32, 1, (Sizes){QUERIES, (int64_t)row, 1, 1, 4, 4});
    c.p.has_query_position = true;
    c.p.window_left = c.p.window_right = 70;
    char *mask =
        mmap(NULL, QUERIES * row, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(mask != MAP_FAILED);
    c.p.mask = cattn_dense(mask, CATTN_BOOL, 1, 1, QUERIES, (int64_t)row);
    draw_pattern(&c.p.mask, 0);
    Case expected = run_backward(run_forward(c, NULL, 0), NULL, 0);
    for (size_t query = 0; query < QUERIES; query++)
        assert_int_equal(mprotect(mask + query * row + page, page, PROT_NONE), 0);
    check_forward(expected, level_kernels(0, CATTN_F32));
    check_backward(expected, level_kernels(0, CATTN_F32));
    munmap(mask, QUERIES * row);
    release_all();
}

TEST(the_keys_of_hidden_cells_are_not_used) {
    for (int source = 0; source < 3; source++) {
        Case c = plain_case(CATTN_F32, 1, (Sizes){70, 448, 1, 1, 8, 8});
        cattn_tensor *t = source == 0 ? &c.p.mask : source == 1 ? &c.p.bias : &c.p.block_mask;
        int64_t cell = c.p.block_queries = c.p.block_keys = source == 2 ? 64 : 1;
        *t = blank_like(
            cattn_dense(NULL, source == 1 ? CATTN_F32 : CATTN_BOOL, 1, 1, 1, 448 / cell));
        for (int64_t key = 0; key < 448; key++) {
            bool visible = key >= 128 && key < 320;
            set_visible(t, pair_at(t, 0, 0, key / cell), visible);
            if (!visible)
                *(float *)row_at(&c.p.k, 0, key, 0) = *(float *)row_at(&c.p.v, 0, key, 0) = NAN;
        }
        check_every_level(c);
    }
}

TEST(a_bias_of_the_least_number_hides_only_beside_larger_ones) {
    static const float least[] = {
        [CATTN_F32] = -FLT_MAX, [CATTN_BF16] = -0x1.fep127F, [CATTN_F16] = -65504};
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++) {
        Case c = plain_case(dtype, 1, (Sizes){20, 201, 1, 1, 24, 8});
        c.p.q = random_like(c.p.q, 0, 0); /* in fp32, -65504 would round the scores */
        c.g.dbias = c.p.bias = random_like(cattn_dense(NULL, dtype, 1, 1, 20, 201), 0, 1);
        for (int64_t i = 0; i < 20; i++)
            for (int64_t j = 0; j < (i % 2 ? 201 : 195); j++)
                store_element(pair_at(&c.p.bias, 0, i, j), dtype, 0,
                              i == 3 ? -INFINITY : least[dtype]);
        check_every_level(c);
    }
}

TEST(a_bias_has_no_effect_where_another_rule_hides_the_key) {
    Case c = plain_case(CATTN_F32, 1, (Sizes){41, 41, 1, 1, 8, 8});
    c.p.causal = true;
    c.p.softcap = 2;
    c.g.dbias = c.p.bias = random_like(cattn_dense(NULL, CATTN_F32, 1, 1, 41, 41), -1, 1);
    c.p.mask = blank_like(cattn_dense(NULL, CATTN_BOOL, 1, 1, 1, 41));
    set_visible(&c.p.mask, pair_at(&c.p.mask, 0, 0, 5), false);
    for (int64_t i = 0; i < 41; i++)
        for (int64_t j = 0; j < 41; j++)
            if (j > i || j == 5)
                *(float *)pair_at(&c.p.bias, 0, i, j) = j % 2 ? NAN : INFINITY;
    check_every_level(c);
}

/* With one key of 1 in one dimension, the LSE is the capped query. */
TEST(the_cap_is_accurate_for_scores_and_caps_of_any_size) {
    static const double caps[] = {FLT_MIN, 1e-3, 1, 50, 1e20, FLT_MAX};
    enum { SCORES = 4000 };
    for (int round = 0; round < 2 * (int)COUNT(caps); round++) {
        cattn_dtype dtype = CATTN_F32 + round % 2;
        Case c = plain_case(dtype, 1, (Sizes){SCORES, 1, 1, 1, 1, 1});
        double cap = c.p.softcap = caps[round / 2];
        store_element(c.p.k.data, dtype, 0, 1);
        for (int i = 0; i < SCORES; i++) {
            double size = i < SCORES / 2 ? cap * i / 200 : pow(10, (i - 3000) / 30.0);
            store_element(c.p.q.data, dtype, i, (float)(fmin(size, 3e38) * (i % 2 ? -1 : 1)));
        }
        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, dtype)); index++) {
            const float *lse = run_forward(c, kernels, 1).p.lse.data;
            double tolerance = kernels->word_elements > 1 ? 1e-6 : 3e-7;
            for (int i = 0; i < SCORES; i++) {
                double wanted = cap * tanh(load_element(c.p.q.data, dtype, i) / cap);
                if (!(fabs(lse[i] - wanted) <= tolerance * fabs(wanted) + 2 * FLT_MIN))
                    fail_msg("%s gives %.9g for %.9g", kernels->forward_name, lse[i], wanted);
            }
        }
        release_all();
    }
}

/* Tiles, decoding, and splits that overflow only once they are combined. Head 0 stays small. */
TEST(values_near_the_largest_float_give_their_weighted_mean) {
    static const Sizes sizes[] = {
        {70, 300, 2, 2, 8, 19}, {1, 300, 4, 2, 16, 32}, {2, 5000, 2, 2, 8, 16}};
    for (int round = 0; round < 36; round++) {
        cattn_dtype dtype = CATTN_F32 + round % 2;
        Case small = round < 12 ? plain_case(dtype, 1, sizes[round % 3])
                                : random_case(dtype, 1, sizes[round % 3]),
             c = small;
        float most = round / 6 % 2 ? 2e38F : 3e36F;
        c.p.v = blank_like(c.p.v);
        for (int64_t i = 0; i < elements_of(c.p.v); i++)
            store_element(c.p.v.data, dtype, i, most / 100 * (float)random_between(50, 100));
        size_t row_bytes = c.p.v.shape[DIM] * element_bytes(dtype);
        for (int64_t key = 0; key < c.p.v.shape[TOKEN]; key++)
            memcpy(row_at(&c.p.v, 0, key, 0), row_at(&small.p.v, 0, key, 0), row_bytes);
        Case expected = run_forward(c, NULL, 0);
        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, dtype)); index++) {
            check_forward(expected, kernels);
            cattn_tensor out = run_forward(c, kernels, 1).p.out;
            assert_same_bits(out, run_forward(c, kernels, 5).p.out);
            assert_memory_equal(out.data, run_forward(small, kernels, 1).p.out.data,
                                out.shape[DIM] * sizeof(float));
        }
        release_all();
    }
}

TEST(a_sink_may_be_far_from_the_scores) {
    static const float sinks[] = {-INFINITY, -1e30F, -200, 0, 95, 1e30F};
    Case c = plain_case(CATTN_F32, 1, (Sizes){30, 21, COUNT(sinks), 2, 8, 8});
    c.p.causal = true; /* which leaves nine rows without a key */
    c.g.dsinks = c.p.sinks = cattn_dense(sinks, CATTN_F32, 1, COUNT(sinks), 1, 1);
    check_every_level(c);
}

TEST(a_dropout_of_one_leaves_zeros) {
    Case c = plain_case(CATTN_BF16, 1, (Sizes){30, 21, 1, 1, 8, 8});
    c.p.dropout = 1;
    check_every_level(c);
}

TEST(without_scores_dbias_and_dsinks_are_zero) {
    for (int empty = 1; empty < 8; empty++) {
        Case c = plain_case(CATTN_BF16, empty & 1 ? 0 : 2,
                            (Sizes){empty & 2 ? 0 : 5, empty & 4 ? 0 : 5, 2, 1, 8, 8});
        c.p.bias = random_like(cattn_dense(NULL, CATTN_BF16, 1, 2, 1, 1), 1, 2);
        c.p.sinks = random_like(c.p.bias, 1, 2);
        c.g.dlse = (cattn_tensor){0};
        c.p.out = blank_like(c.p.out);
        c.p.lse = blank_like(c.p.lse);
        c.g.dbias = c.p.bias;
        c.g.dsinks = c.p.sinks;
        blank_gradients(&c.g);
        assert_int_equal(cattn_forward(&c.p, NULL), CATTN_OK);
        assert_int_equal(cattn_backward(&c.p, &c.g, NULL), CATTN_OK);
        for (int head = 0; head < 2; head++) {
            assert_true(load_element(c.g.dbias.data, CATTN_BF16, head) == 0);
            assert_true(load_element(c.g.dsinks.data, CATTN_BF16, head) == 0);
        }
        release_all();
    }
}

TEST(the_sums_of_dbias_do_not_grow_with_the_batch_or_the_threads) {
    enum { TOKENS = 8192 };
    for (int64_t threads = 1; threads <= 64; threads *= 4) {
        cattn_tensor t = cattn_dense(NULL, CATTN_BF16, 64, TOKENS, 16, 64);
        cattn_tensor bias = cattn_dense(NULL, CATTN_BF16, 1, 1, TOKENS, TOKENS);
        cattn_attention p = {.size = sizeof p, .q = t, .k = t, .v = t, .out = t, .bias = bias};
        p.lse = cattn_dense(NULL, CATTN_F32, 64, 16, TOKENS, 1);
        cattn_gradients g = {.size = sizeof g, .dout = t, .dq = t, .dk = t, .dv = t, .dbias = bias};
        cattn_where where = {.size = sizeof where, .threads = threads};
        cattn_plan plan = {.size = sizeof plan};
        assert_int_equal(cattn_plan_backward(&p, &g, &where, &plan), CATTN_OK);
        assert_in_range(plan.workspace_bytes, 1, 5 * bytes_of(bias) + (threads << 22));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_mix_of_modifiers_matches_the_reference),
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(decoding_takes_any_mix_of_modifiers_on_any_threads),
        cmocka_unit_test(q_and_k_may_have_576_columns_in_both_passes),
        cmocka_unit_test(keys_in_16_bits_under_fp32_queries_give_the_bits_of_their_upcast_copies),
        cmocka_unit_test(a_prepared_summary_changes_no_bit),
        cmocka_unit_test(a_window_reads_only_its_band_of_a_mask),
        cmocka_unit_test(the_keys_of_hidden_cells_are_not_used),
        cmocka_unit_test(a_bias_of_the_least_number_hides_only_beside_larger_ones),
        cmocka_unit_test(a_bias_has_no_effect_where_another_rule_hides_the_key),
        cmocka_unit_test(the_cap_is_accurate_for_scores_and_caps_of_any_size),
        cmocka_unit_test(values_near_the_largest_float_give_their_weighted_mean),
        cmocka_unit_test(a_sink_may_be_far_from_the_scores),
        cmocka_unit_test(a_dropout_of_one_leaves_zeros),
        cmocka_unit_test(without_scores_dbias_and_dsinks_are_zero),
        cmocka_unit_test(the_sums_of_dbias_do_not_grow_with_the_batch_or_the_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
