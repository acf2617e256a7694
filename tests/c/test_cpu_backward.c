/* The backward pass at each level that this processor runs, and on any number of threads. */
#include "test_cpu.h"

#include "api/check.h"
#include "cpu/backward.h"
#include "cpu/partition.h"

static cattn_gradients with_new_gradients(cattn_gradients g) {
    g.dq = new_like(g.dq);
    g.dk = new_like(g.dk);
    g.dv = new_like(g.dv);
    return g;
}

static void free_gradients(cattn_gradients g) {
    free(g.dq.data);
    free(g.dk.data);
    free(g.dv.data);
}

/* Runs the forward pass, and draws the gradients of its outputs. */
static cattn_gradients random_gradients(const cattn_attention *p) {
    assert_int_equal(cattn_forward(p, NULL), CATTN_OK);
    const int64_t *shape = p->out.shape;
    return with_new_gradients((cattn_gradients){
        .size = sizeof(cattn_gradients),
        .dout = random_tensor(p->q.dtype, shape[TOKEN], shape[HEAD], shape[DIM]),
        .dlse = random_tensor(CATTN_F32, shape[HEAD], shape[TOKEN], 1),
        .dq = p->q,
        .dk = p->k,
        .dv = p->v,
    });
}

static void free_all(cattn_attention p, cattn_gradients g) {
    free_problem(p);
    free_gradients(g);
    free(g.dout.data);
    free(g.dlse.data);
}

/* Into new gradients, with a workspace that has no byte to spare and starts as NaN. */
static cattn_gradients differentiate(const cattn_attention *p, cattn_gradients g,
                                     const Kernels *kernels, int64_t threads) {
    g = with_new_gradients(g);
    Problem problem;
    assert_int_equal(cattn_check_problem(p, &problem), CATTN_OK);
    assert_int_equal(cattn_check_gradients(&g, &problem), CATTN_OK);
    cattn_where where = {.size = sizeof where, .threads = threads};
    give_workspace(&where, cattn_cpu_backward_bytes(&problem, kernels, &where));
    cattn_cpu_backward(&problem, kernels, &where);
    free(where.workspace);
    return g;
}

static void check_every_level(const cattn_attention *p, cattn_gradients expected,
                              double fp32_tolerance) {
    assert_int_equal(cattn_backward(p, &expected, &on_reference), CATTN_OK);
    int32_t dtype = p->q.dtype;
    double tolerance = dtype == CATTN_F32 ? fp32_tolerance : dtype == CATTN_BF16 ? 0x1p-7 : 0x1p-11;
    const Kernels *kernels;
    for (int32_t index = 0; (kernels = level_kernels(index, dtype)); index++) {
        cattn_gradients actual = differentiate(p, expected, kernels, 2);
        assert_close(actual.dq, expected.dq, tolerance, kernels->backward_name);
        assert_close(actual.dk, expected.dk, tolerance, kernels->backward_name);
        assert_close(actual.dv, expected.dv, tolerance, kernels->backward_name);
        free_gradients(actual);
    }
}

TEST(every_size_of_patch_and_staircase) {
    for (int round = 0; round < 200; round++) {
        cattn_attention p = random_masked_problem(round, 90);
        cattn_gradients g = random_gradients(&p);
        check_every_level(&p, g, 2e-6);
        free_all(p, g);
    }
}

/* On either side of each level's limit for thin tiles, with rows that end inside a vector. */
TEST(heads_of_a_few_rows) {
    for (int round = 0; round < 108; round++) {
        int64_t rows = 1 + round % 9, group = rows % 3 ? 1 : 3;
        Sizes sizes = {rows / group,
                       random_between(1, round % 2 ? 9 : 300),
                       2 * group,
                       2,
                       random_between(1, 140),
                       random_between(1, 140)};
        cattn_attention p = random_problem(CATTN_F32 + round / 9 % 3, sizes);
        p.causal = round % 4 < 2;
        cattn_gradients g = random_gradients(&p);
        check_every_level(&p, g, 2e-6);
        free_all(p, g);
    }
}

TEST(a_key_that_very_many_rows_see_keeps_fp32_accuracy) {
    cattn_attention p = random_problem(CATTN_F32, (Sizes){20000, 5, 4, 1, 4, 4});
    cattn_gradients g = random_gradients(&p);
    for (int64_t i = 0; i < elements_of(g.dout); i++)
        ((float *)g.dout.data)[i] += 1;
    check_every_level(&p, g, 5e-7);
    free_all(p, g);
}

TEST(an_lse_far_below_zero_overflows_no_padding) {
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++) {
        cattn_attention p = random_problem(dtype, (Sizes){37, 101, 1, 1, 16, 16});
        for (int64_t token = 0; token < 101; token++) {
            store_element(row_at(&p.q, 0, token % 37, 0), dtype, 0, 32);
            store_element(row_at(&p.k, 0, token, 0), dtype, 0, -16);
        }
        cattn_gradients g = random_gradients(&p);
        assert_true(*(float *)p.lse.data < -100);
        check_every_level(&p, g, 1e-4);
        free_all(p, g);
    }
}

TEST(nan_in_a_row_without_keys_has_no_effect) {
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++) {
        cattn_attention p = random_problem(dtype, (Sizes){50, 41, 1, 1, 16, 16});
        p.causal = true;
        cattn_gradients g = random_gradients(&p);
        store_element(row_at(&p.q, 0, 8, 0), dtype, 0, NAN);
        store_element(row_at(&g.dout, 0, 8, 0), dtype, 0, NAN);
        store_element(g.dlse.data, CATTN_F32, 8, NAN);
        check_every_level(&p, g, 2e-6);
        free_all(p, g);
    }
}

static bool has_same_bits(cattn_tensor a, cattn_tensor b) {
    return memcmp(a.data, b.data, bytes_of(a)) == 0;
}

static void check_thread_counts(const cattn_attention *p, cattn_gradients g) {
    static const int64_t counts[] = {2, 3, 7, 40};
    const Kernels *kernels;
    for (int32_t index = 0; (kernels = level_kernels(index, p->q.dtype)); index++) {
        cattn_gradients alone = differentiate(p, g, kernels, 1);
        for (size_t i = 0; i < COUNT(counts); i++) {
            cattn_gradients shared = differentiate(p, g, kernels, counts[i]);
            assert_true(has_same_bits(alone.dq, shared.dq) && has_same_bits(alone.dk, shared.dk) &&
                        has_same_bits(alone.dv, shared.dv));
            free_gradients(shared);
        }
        free_gradients(alone);
    }
}

TEST(the_thread_count_changes_no_bit) {
    static const int32_t q_offsets[] = {0, 200, 200, 201, 330},
                         k_offsets[] = {0, 251, 260, 260, 401};
    static const Sizes sizes[] = {{333, 401, 3, 3, 32, 24},
                                  {1100, 300, 4, 1, 8, 16}, /* several runs of tiles */
                                  {3, 3001, 1, 1, 32, 32}};
    for (int variant = 0; variant < 26; variant++) {
        int mask = variant / 6;
        cattn_attention p = random_problem(CATTN_F32 + variant % 2, sizes[variant / 2 % 3]);
        p.causal = mask == 1 || mask == 2;
        p.window_left = mask == 2 ? 101 : 0;
        p.chunk = mask == 3 ? 77 : 0;
        if (mask == 4) {
            p.sequences = COUNT(q_offsets) - 1;
            p.q_offsets = q_offsets;
            p.k_offsets = k_offsets;
        }
        cattn_gradients g = random_gradients(&p);
        check_thread_counts(&p, g);
        free_all(p, g);
    }
}

static cattn_attention unallocated(int64_t tokens, int64_t heads, cattn_gradients *g) {
    cattn_tensor t = cattn_dense(NULL, CATTN_BF16, 1, tokens, heads, 128);
    *g = (cattn_gradients){.size = sizeof *g, .dout = t, .dq = t, .dk = t, .dv = t};
    return (cattn_attention){.size = sizeof(cattn_attention),
                             .q = t,
                             .k = t,
                             .v = t,
                             .out = t,
                             .lse = cattn_dense(NULL, CATTN_F32, 1, heads, tokens, 1)};
}

static int64_t count_slices(int64_t heads, int32_t threads) {
    cattn_gradients g;
    cattn_attention p = unallocated(16384, heads, &g);
    Problem problem;
    assert_int_equal(cattn_check_problem(&p, &problem), CATTN_OK);
    Partition partition;
    cattn_plan_partition(&partition, &problem, &cattn_portable_kernels, threads);
    cattn_start_partition(&partition);
    assert_int_equal(partition.threads, threads);
    int64_t slices = 0;
    for (Slice slice = {0}; cattn_claim_slice(&partition, &slice);)
        slices++;
    return slices;
}

TEST(a_head_is_cut_only_for_threads_that_would_be_idle) {
    assert_int_equal(count_slices(1, 1), 1);
    assert_int_equal(count_slices(1, 2), 2);
    assert_int_equal(count_slices(1, 64), 64);
    assert_int_equal(count_slices(2, 2), 2);
    assert_int_equal(count_slices(8, 2), 8);
    assert_int_equal(count_slices(8, 32), 32);
}

TEST(the_workspace_is_linear_on_any_number_of_threads) {
    for (int64_t threads = 1; threads <= 256; threads *= 4) {
        cattn_gradients g;
        cattn_attention p = unallocated(1 << 20, 1, &g);
        cattn_where where = {.size = sizeof where, .threads = threads};
        cattn_plan plan = {.size = sizeof plan};
        assert_int_equal(cattn_plan_backward(&p, &g, &where, &plan), CATTN_OK);
        assert_in_range(plan.workspace_bytes, 1, 8 * bytes_of(g.dk) + (threads << 21));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_size_of_patch_and_staircase),
        cmocka_unit_test(heads_of_a_few_rows),
        cmocka_unit_test(a_key_that_very_many_rows_see_keeps_fp32_accuracy),
        cmocka_unit_test(an_lse_far_below_zero_overflows_no_padding),
        cmocka_unit_test(nan_in_a_row_without_keys_has_no_effect),
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(a_head_is_cut_only_for_threads_that_would_be_idle),
        cmocka_unit_test(the_workspace_is_linear_on_any_number_of_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
