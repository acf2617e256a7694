/* Which kernels, schedule and workspace a problem gets on an H100. */
#include "harness.h"

#include "cuda/host/job.h"

static const Means h100 = {.multiprocessors = 132, .cache_bytes = 50 << 20};

static Problem dense(int32_t batch, int32_t tokens, int32_t heads, int32_t kv_heads, int32_t dim) {
    return (Problem){.q.dtype = CATTN_BF16,
                     .queries.tokens = tokens,
                     .keys.tokens = tokens,
                     .sequences = batch,
                     .heads = heads,
                     .kv_heads = kv_heads,
                     .dim = dim,
                     .value_dim = dim,
                     .rules = {.left = UNBOUNDED, .right = UNBOUNDED}};
}

static Choice choose(int32_t part, Problem problem) {
    Choice choice;
    assert_int_equal(cattn_choose(part, &problem, &h100, &choice), CATTN_OK);
    return choice;
}

TEST(every_pair_of_dimensions_has_its_kernels) {
    Problem problem = dense(1, 100, 1, 1, 1);
    for (int i = 0; i < 2 * 256 * 256; i++) {
        problem.q.dtype = i % 2 ? CATTN_F16 : CATTN_BF16;
        problem.dim = 1 + i / 2 % 256;
        problem.value_dim = 1 + i / 512;
        for (int32_t part = FORWARD; part <= BACKWARD_DV; part++)
            if (part != BACKWARD_DKV)
                assert_true(cattn_kernel_holds(choose(part, problem).kernel, &problem));
    }
}

TEST(what_no_kernel_holds_is_refused_by_name) {
    Choice choice;
    Problem problem = dense(1, 100, 1, 1, 257);
    assert_refused(cattn_choose(FORWARD, &problem, &h100, &choice), CATTN_UNSUPPORTED, "most 256");
    problem = dense(1, 100, 1, 1, 64);
    problem.q.dtype = CATTN_F32;
    assert_refused(cattn_choose(FORWARD, &problem, &h100, &choice), CATTN_UNSUPPORTED, "fp32");
    problem = dense(1 << 20, 100, 1 << 12, 1, 64);
    assert_refused(cattn_choose(FORWARD, &problem, &h100, &choice), CATTN_UNSUPPORTED, "tiles");
}

TEST(tiles_follow_the_shape) {
    assert_int_equal(choose(FORWARD, dense(4, 8192, 32, 32, 64)).kernel->variant.tile_queries, 192);
    assert_int_equal(choose(FORWARD, dense(64, 256, 32, 32, 64)).kernel->variant.tile_queries, 128);
    assert_int_equal(choose(FORWARD, dense(256, 77, 12, 12, 64)).kernel->variant.tile_keys, 80);
    assert_int_equal(choose(FORWARD, dense(1, 100, 1, 1, 72)).kernel->variant.dim, 96);
}

static uint32_t features(int32_t part, Problem problem) {
    return choose(part, problem).kernel->variant.features;
}

TEST(a_problem_gets_the_fewest_features_that_serve) {
    for (int32_t part = FORWARD; part <= BACKWARD_DKV; part++) {
        Problem p = dense(2, 512, 4, 4, 64);
        p.sinks = cattn_dense(NULL, CATTN_F32, 1, 1, 4, 1);
        assert_int_equal(features(part, p), PLAIN);
        p.mask = cattn_dense(NULL, CATTN_BOOL, 2, 512, 4, 512);
        assert_int_equal(features(part, p), MASKED);
        p.bias = cattn_dense(NULL, CATTN_F32, 2, 512, 4, 512);
        assert_int_equal(features(part, p), MODIFIED);
        p.bias.dtype = CATTN_BF16;
        assert_int_equal(features(part, p), BIASED);
        p.bias.stride[TOKEN]++;
        assert_int_equal(features(part, p), MODIFIED);
    }
}

TEST(every_head_dimension_takes_every_modifier) {
    Problem problem = dense(1, 128, 1, 1, 1);
    problem.bias = cattn_dense(NULL, CATTN_BF16, 1, 128, 1, 128);
    for (problem.dim = 1; problem.dim <= 256; problem.dim++) {
        problem.value_dim = 257 - problem.dim;
        for (int32_t part = FORWARD; part <= BACKWARD_DV; part++)
            if (part != BACKWARD_DKV)
                assert_int_equal(features(part, problem) & MODIFIED, MODIFIED);
    }
}

TEST(only_uneven_or_long_work_needs_an_agenda) {
    Problem few = dense(1, 128, 8, 8, 64), many = dense(8, 1024, 16, 16, 64);
    assert_false(choose(FORWARD, many).needs_agenda);
    assert_true(choose(FORWARD, dense(8, 8192, 16, 16, 64)).needs_agenda);
    few.rules.right = many.rules.right = 0;
    assert_false(choose(FORWARD, few).needs_agenda);
    assert_true(choose(FORWARD, many).needs_agenda);
    few.keys.lengths = INTEGERS(5);
    assert_true(choose(FORWARD, few).needs_agenda);
}

TEST(light_tiles_are_shared_among_all_blocks) {
    /* Six tiles a head, the first with one group: 132 blocks would leave those to every sixth. */
    assert_int_equal(choose(FORWARD, dense(8, 1024, 16, 16, 64)).blocks, 131);
    assert_int_equal(choose(FORWARD, dense(8, 1152, 16, 16, 64)).blocks, 132);
}

TEST(head_groups_are_split_only_if_tiles_are_few) {
    assert_int_equal(choose(BACKWARD_DKV, dense(16, 4096, 32, 8, 128)).work.splits, 1);
    for (int32_t group = 8; group <= 40; group++) {
        Work work = choose(BACKWARD_DKV, dense(1, 1024, group, 1, 128)).work;
        assert_true(work.splits >= 8);
        assert_int_equal(work.heads, work.splits);
        assert_int_equal(work.splits * work.repeats, group);
    }
}

static size_t workspace(Problem p, int32_t batch, int32_t queries, int32_t keys, size_t *bound) {
    static Gpu gpu = {.architecture = 90, .multiprocessors = 132, .cache_bytes = 50 << 20};
    p.sequences = batch;
    p.queries.tokens = queries;
    p.keys.tokens = keys;
    p.q = p.out = cattn_dense(NULL, CATTN_BF16, batch, queries, p.heads, p.dim);
    p.k = p.v = cattn_dense(NULL, CATTN_BF16, batch, keys, p.kv_heads, p.dim);
    if (is_backward(&p)) {
        p.dq = p.dout = p.q;
        p.dk = p.dv = p.k;
    }
    Job job = {.gpu = &gpu};
    assert_int_equal(cattn_arrange_job(&p, 0, NULL, &job), CATTN_OK);
    *bound = cattn_workspace_bound(&job);
    return job.workspace.used;
}

static int32_t any_size(int32_t most) {
    return (int32_t)max64(random_between(1, most) >> random_between(0, 4), 1);
}

TEST(the_bound_serves_every_smaller_problem) {
    int larger = 0;
    for (int trial = 0; trial < 3000; trial++) {
        int32_t kv_heads = any_size(16), batch = any_size(16);
        int32_t queries = any_size(100000), keys = any_size(100000);
        Problem p = dense(0, 0, kv_heads * any_size(32), kv_heads, any_size(256));
        p.rules.right = trial % 2 ? 0 : UNBOUNDED;
        p.dq.dtype = trial % 3 ? CATTN_BF16 : CATTN_ABSENT;
        p.deterministic = trial % 3 == 1;
        size_t bound, unused, own = workspace(p, batch, queries, keys, &bound);
        for (int i = 0; i < 20; i++) {
            size_t bytes =
                workspace(p, any_size(batch), any_size(queries), any_size(keys), &unused);
            assert_true(bytes <= bound);
            larger += bytes > own;
        }
    }
    assert_true(larger > 0); /* or there would be no need of a bound */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pair_of_dimensions_has_its_kernels),
        cmocka_unit_test(what_no_kernel_holds_is_refused_by_name),
        cmocka_unit_test(tiles_follow_the_shape),
        cmocka_unit_test(a_problem_gets_the_fewest_features_that_serve),
        cmocka_unit_test(every_head_dimension_takes_every_modifier),
        cmocka_unit_test(only_uneven_or_long_work_needs_an_agenda),
        cmocka_unit_test(light_tiles_are_shared_among_all_blocks),
        cmocka_unit_test(head_groups_are_split_only_if_tiles_are_few),
        cmocka_unit_test(the_bound_serves_every_smaller_problem),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
