/* Random score and mask functions beside every other modifier, at each level that this processor
 * runs. The fuzzer has the other passes, and caches. */
#include "modified_problem.h"
#include "random_function.h"

#include "cpu/captured_sums.h"
#include "cpu/intervals.h"
#include "ref/functions.h"

static Draft score_mod, mask_mod;

static Draft new_draft(void) {
    return (Draft){.between = random_between, .allocate = hold};
}

static Case case_with_functions(cattn_dtype dtype, Sizes sizes) {
    Case c = random_case(dtype, random_between(1, 2), sizes);
    score_mod = mask_mod = new_draft();
    c.p.score_mod = one_in(4) ? NULL : random_score_mod(&score_mod);
    c.p.mask_mod = c.p.score_mod && one_in(2) ? NULL : random_mask_mod(&mask_mod);
    c.p.query_position = one_in(4) ? random_between(-30, 300) : 0;
    return c;
}

/* All the gradients of captured tensors lie end to end in `all`. */
static Case differentiate(Case c, const Kernels *kernels, int64_t threads, cattn_tensor *all) {
    static cattn_captured dcaptured[CATTN_MAX_CAPTURED];
    int64_t count = 0;
    for (int32_t t = 0; t < score_mod.function.captured_count; t++)
        count += is_number(score_mod.captured[t].dtype) * captured_elements(&score_mod.captured[t]);
    *all = blank_like(cattn_dense(NULL, CATTN_F32, 1, 1, 1, count));
    float *next = all->data;
    for (int32_t t = 0; t < score_mod.function.captured_count; t++) {
        const cattn_captured *of = &score_mod.captured[t];
        dcaptured[t] = is_number(of->dtype) ? contiguous(next, CATTN_F32, of->rank, of->shape)
                                            : (cattn_captured){0};
        next += is_number(of->dtype) * captured_elements(of);
    }
    c.g.dcaptured = c.p.score_mod ? dcaptured : NULL;
    return run_backward(c, kernels, threads);
}

TEST(any_functions_match_the_reference) {
    for (int round = 0; round < 120; round++) {
        int64_t kv_heads = random_between(1, 2), most = round % 8 ? 50 : 140;
        Sizes sizes = {random_between(2, most),
                       random_between(2, 2 * most),
                       kv_heads * random_between(1, 3),
                       kv_heads,
                       random_between(2, 6),
                       random_between(2, 6)};
        cattn_tensor wanted, got;
        Case c = case_with_functions(CATTN_F32 + round % 2, sizes);
        Case expected = differentiate(run_forward(c, NULL, 0), NULL, 0, &wanted);
        double tolerance = c.p.q.dtype == CATTN_F32 ? 2e-5 : 0x1p-7;
        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, c.p.q.dtype)); index++) {
            const char *name = kernels->forward_name;
            Case actual = run_forward(c, kernels, 2);
            assert_close(actual.p.out, expected.p.out, tolerance, name);
            assert_close(actual.p.lse, expected.p.lse, 2e-6, name);
            actual = differentiate(expected, kernels, 3, &got);
            assert_close(actual.g.dq, expected.g.dq, tolerance, name);
            assert_close(actual.g.dk, expected.g.dk, tolerance, name);
            assert_close(actual.g.dv, expected.g.dv, tolerance, name);
            /* One number that sums a whole head may cancel to far less than its terms. */
            assert_close(got, wanted, 2e-4, name);
        }
        release_all();
    }
}

static void assert_same_bits(cattn_tensor a, cattn_tensor b) {
    assert_memory_equal(a.data, b.data, bytes_of(a));
}

TEST(the_thread_count_changes_no_bit) {
    static const Sizes sizes[] = {{150, 401, 6, 2, 16, 16}, {333, 290, 2, 2, 24, 16}};
    for (int round = 0; round < 24; round++) {
        Case c = case_with_functions(CATTN_F32 + round / 2 % 2, sizes[round % 2]);
        const Kernels *kernels;
        assert_int_equal(cattn_current_cpu_kernels(c.p.q.dtype, &kernels), CATTN_OK);
        cattn_tensor alone, shared;
        Case one = differentiate(run_forward(c, kernels, 1), kernels, 1, &alone);
        for (int64_t threads = 3; threads < 30; threads *= 8) {
            Case many = differentiate(run_forward(c, kernels, threads), kernels, threads, &shared);
            assert_same_bits(one.p.out, many.p.out);
            assert_same_bits(one.g.dq, many.g.dq);
            assert_same_bits(one.g.dk, many.g.dk);
            assert_same_bits(alone, shared);
        }
        release_all();
    }
}

static float binned_sum(const float addends[], int32_t count) {
    static Program program = {.captured_count = 1, .wanted = 1};
    static double memory[CACHE_LINE];
    float sum;
    CapturedSums sums;
    program.gradients[0] = &sum;
    cattn_start_captured_sums(&sums, &program, memory);
    for (int32_t i = 0; i < count; i++)
        cattn_move_to_sums(&sums, 0, &(Layout){.first = &(Value){0}, .size = 1, .period = 1},
                           &(Value){addends[i]});
    cattn_finish_captured_sums(&sums);
    program.gradients[0] = NULL;
    return sum;
}

/* The addends' sizes span several bins, and the largest cancel. */
TEST(a_binned_sum_is_accurate_and_the_same_in_any_order) {
    enum { ADDENDS = 30 };
    for (int round = 0; round < 2000; round++) {
        float addends[ADDENDS], largest = ldexpf(1, (int)random_between(-60, 120));
        double exact = 0;
        for (int i = 2; i < ADDENDS; i++)
            exact += addends[i] = largest * ldexpf((float)random_between(-999999, 999999),
                                                   -(int)random_between(20, 80));
        addends[0] = largest;
        addends[1] = -largest;
        float sum = binned_sum(addends, ADDENDS);
        assert_true(fabs(sum - exact) <= 0x1p-24 * fabs(exact) + ADDENDS * 0x1p-31 * largest);
        for (int i = 0; i < ADDENDS; i++) {
            int64_t other = random_between(0, i);
            float moved = addends[other];
            addends[other] = addends[i];
            addends[i] = moved;
        }
        assert_true(binned_sum(addends, ADDENDS) == sum);
    }
    assert_true(isnan(binned_sum((float[]){1, NAN, 1e30F}, 3)));
}

static Range random_range(int32_t most_size) {
    int32_t begin = (int32_t)random_between(0, 300);
    return (Range){begin, begin + (int32_t)random_between(1, most_size)};
}

static void assert_all_pairs_are(int32_t kind, const Program *program, Box box) {
    static Evaluation values;
    for (int32_t h = box.heads.begin; h < box.heads.end; h++)
        for (int32_t i = box.queries.begin; i < box.queries.end; i++)
            for (int32_t j = box.keys.begin; j < box.keys.end; j++)
                if (cattn_reference_evaluate(program, (double[]){0, box.sequence, h, i, j},
                                             &values) != (kind == FULL))
                    fail_msg("a box of kind %d has another pair at %d, %d", kind, i, j);
}

TEST(what_bounds_prove_holds_at_every_pair) {
    static Program program;
    static Interval intervals[MOST_NODES];
    int proven = 0, boxes = 0;
    for (int round = 0; round < 1500; round++) {
        mask_mod = new_draft();
        random_mask_mod(&mask_mod);
        memcpy(program.captured, mask_mod.captured, sizeof program.captured);
        cattn_lower_function(&mask_mod.function, false, &program);
        for (int i = 0; i < 8; i++, boxes++) {
            Box box = {i % 2, {i % 3, 3}, random_range(6), random_range(12)};
            int32_t kind = cattn_bound_mask(&program, box, intervals);
            proven += kind != PARTIAL;
            if (kind != PARTIAL)
                assert_all_pairs_are(kind, &program, box);
        }
        release_all();
    }
    assert_true(proven > boxes / 2);
}

TEST(bounds_know_that_ints_wrap) {
    static Program program;
    Interval intervals[5];
    Draft *d = &(Draft){0};
    OP(d, LESS, OP(d, ADD, ARGUMENT(d, KEY), an_int(d, INT32_MAX - 10)), an_int(d, 0));
    cattn_lower_function(&d->function, false, &program);
    assert_int_equal(cattn_bound_mask(&program, (Box){.keys = {0, 11}}, intervals), HIDDEN);
    assert_int_equal(cattn_bound_mask(&program, (Box){.keys = {0, 12}}, intervals), PARTIAL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_functions_match_the_reference),
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(a_binned_sum_is_accurate_and_the_same_in_any_order),
        cmocka_unit_test(what_bounds_prove_holds_at_every_pair),
        cmocka_unit_test(bounds_know_that_ints_wrap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
