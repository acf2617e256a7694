/* The choice of instruction level, and each level that this processor runs against the reference.
 */
#include "test_cpu.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "api/check.h"
#include "cpu/forward.h"
#include "cpu/levels.h"
#include "cpu/system.h"

static const char *chosen(const char *cap, int32_t runnable) {
    const Level *level;
    assert_int_equal(cattn_choose_cpu_level(cap, runnable, &level), CATTN_OK);
    return level->name;
}

TEST(a_cap_only_ever_lowers_the_level) {
    for (int32_t highest = 0; cattn_cpu_level(highest); highest++) {
        const char *name = cattn_cpu_level(highest)->name;
        assert_string_equal(chosen(NULL, highest + 1), name);
        assert_string_equal(chosen("", highest + 1), name);
        for (int32_t cap = 0; cattn_cpu_level(cap); cap++)
            assert_string_equal(chosen(cattn_cpu_level(cap)->name, highest + 1),
                                cattn_cpu_level(min32(cap, highest))->name);
    }
}

TEST(a_cap_for_another_architecture_allows_all) {
#if defined(__x86_64__)
    assert_string_equal(chosen("neon", 5), "amx");
    assert_string_equal(chosen("neon-bf16", 2), "avx2");
#elif defined(__aarch64__)
    assert_string_equal(chosen("avx2", 3), "neon-bf16");
#endif
    assert_string_equal(chosen("amx", 1), "portable");
}

TEST(an_unknown_cap_is_refused) {
    const Level *level;
    assert_refused(cattn_choose_cpu_level("AVX2", 1, &level), CATTN_INVALID,
                   "CATTN_CPU_LEVEL is \"AVX2\"; it must be portable, avx2, avx512, avx512-bf16, "
                   "amx, neon or neon-bf16");
}

#ifdef __x86_64__
static bool linux_lists(const char *feature) {
    bool found = false;
    FILE *file = fopen("/proc/cpuinfo", "r");
    for (char word[64]; file && !found && fscanf(file, "%63s", word) == 1;)
        found = strcmp(word, feature) == 0;
    if (file)
        (void)fclose(file);
    return found;
}

TEST(the_level_is_the_one_that_others_detect) {
    const char *expected = "portable";
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        expected = "avx2";
    if (__builtin_cpu_supports("avx512vl"))
        expected = __builtin_cpu_supports("avx512bf16") ? "avx512-bf16" : "avx512";
    if (linux_lists("amx_bf16")) /* clang 14 cannot be asked */
        expected = "amx";
    if (getenv("CATTN_CPU_LEVEL"))
        skip();
    cattn_device device = {.size = sizeof device};
    assert_int_equal(cattn_describe_device(NULL, &device), CATTN_OK);
    assert_string_equal(device.architecture, expected);
}
#endif

/* Frees the problem. */
static void check_every_level(cattn_attention expected) {
    assert_int_equal(cattn_forward(&expected, &on_reference), CATTN_OK);
    const Kernels *kernels;
    for (int32_t index = 0; (kernels = level_kernels(index, expected.q.dtype)); index++) {
        cattn_attention actual = with_new_outputs(expected);
        Problem problem;
        assert_int_equal(cattn_check_problem(&actual, &problem), CATTN_OK);
        cattn_where where = {.size = sizeof where, .threads = 1};
        give_workspace(&where, cattn_cpu_forward_bytes(&problem, kernels, &where));
        cattn_cpu_forward(&problem, kernels, &where);
        free(where.workspace);

        /* With two elements to a word, the weights are rounded to bf16. */
        assert_close(actual.out, expected.out, kernels->word_elements == 1 ? 2e-6 : 0x1p-8,
                     kernels->forward_name);
        assert_close(actual.lse, expected.lse, 2e-6, kernels->forward_name);
        free_outputs(actual);
    }
    free_problem(expected);
}

TEST(every_size_of_patch_and_staircase) {
    for (int round = 0; round < 300; round++)
        check_every_level(random_masked_problem(round, 40));
}

/* Small integers times powers of two, so that the dot products are exact in any order. */
static cattn_attention exact_problem(cattn_dtype dtype, int q_exponent, int k_exponent) {
    cattn_attention problem = random_problem(dtype, (Sizes){20, 301, 1, 1, 4, 8});
    for (int64_t i = 0; i < elements_of(problem.q); i++)
        store_element(problem.q.data, dtype, i, ldexpf((float)random_between(-2, 2), q_exponent));
    for (int64_t i = 0; i < elements_of(problem.k); i++)
        store_element(problem.k.data, dtype, i, ldexpf((float)random_between(-2, 2), k_exponent));
    return problem;
}

TEST(scores_and_scales_span_the_range_of_a_float) {
    static const struct {
        int q_exponent, k_exponent;
        double scale;
    } cases[] = {
        {17, 17, 0.3},         /* scores near 1e10 */
        {62, 61, -1.9},        /* differences of scores overflow */
        {70, 70, 0x1.8p-18},   /* the dot products overflow, but the scores do not */
        {60, 60, 0x1p-121},    /* a tiny scale with ordinary scores */
        {-62, -63, -FLT_MAX},  /* a huge one */
        {100, -120, 0x1.3p50}, /* the scale times a query overflows */
        {60, 60, 0},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_BF16; dtype++) {
            cattn_attention problem =
                exact_problem(dtype, cases[i].q_exponent, cases[i].k_exponent);
            problem.scale = cases[i].scale;
            problem.has_scale = problem.causal = true;
            check_every_level(problem);
        }
    }
}

TEST(nan_reaches_the_rows_that_see_it) {
    for (int round = 0; round < 90; round++) {
        cattn_dtype dtype = CATTN_F32 + round % 3;
        cattn_attention problem = random_problem(dtype, (Sizes){20, 301, 1, 1, 32, 16});
        cattn_tensor spoiled = (cattn_tensor[]){problem.q, problem.k, problem.v}[round / 3 % 3];
        store_element(spoiled.data, dtype, random_between(0, elements_of(spoiled) - 1), NAN);
        problem.has_scale = round % 2;
        check_every_level(problem);
    }
}

TEST(the_callers_float_mode_is_neither_used_nor_lost) {
    volatile float one = 1, tiny = 1e-30F;
    assert_int_equal(fesetround(FE_UPWARD), 0);
    assert_int_equal(feclearexcept(FE_ALL_EXCEPT), 0);
    FloatMode saved = cattn_enter_float_mode();
    volatile float inside = one + tiny;
    cattn_restore_float_mode(saved);
    int raised = fetestexcept(FE_ALL_EXCEPT);
    volatile float outside = one + tiny;
    assert_int_equal(fesetround(FE_TONEAREST), 0);
    assert_true(inside == 1 && outside > 1);
    assert_int_equal(raised, 0);
}

TEST(a_long_row_keeps_fp32_accuracy) {
    cattn_attention problem = random_problem(CATTN_F32, (Sizes){8, 131072, 1, 1, 8, 8});
    for (int64_t i = 0; i < elements_of(problem.v); i++)
        ((float *)problem.v.data)[i] += 10;
    check_every_level(problem);
}

TEST(the_workspace_stops_growing_with_length) {
    size_t bytes[2];
    for (int i = 0; i < 2; i++) {
        cattn_tensor tensor = cattn_dense(NULL, CATTN_BF16, 1, i ? CATTN_MAX_TOKENS : 4096, 8, 128);
        cattn_attention problem = {
            .size = sizeof problem, .q = tensor, .k = tensor, .v = tensor, .out = tensor};
        cattn_where where = {.size = sizeof where, .threads = 4};
        cattn_plan plan = {.size = sizeof plan};
        assert_int_equal(cattn_plan_forward(&problem, &where, &plan), CATTN_OK);
        bytes[i] = plan.workspace_bytes;
    }
    assert_int_equal(bytes[0], bytes[1]);
    assert_in_range(bytes[0], 1, 5 << 20); /* a strip of 1 MiB and a block, for each thread */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cap_only_ever_lowers_the_level),
        cmocka_unit_test(a_cap_for_another_architecture_allows_all),
        cmocka_unit_test(an_unknown_cap_is_refused),
#ifdef __x86_64__
        cmocka_unit_test(the_level_is_the_one_that_others_detect),
#endif
        cmocka_unit_test(every_size_of_patch_and_staircase),
        cmocka_unit_test(scores_and_scales_span_the_range_of_a_float),
        cmocka_unit_test(nan_reaches_the_rows_that_see_it),
        cmocka_unit_test(the_callers_float_mode_is_neither_used_nor_lost),
        cmocka_unit_test(a_long_row_keeps_fp32_accuracy),
        cmocka_unit_test(the_workspace_stops_growing_with_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
