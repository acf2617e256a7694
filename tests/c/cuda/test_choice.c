/* Which kernels, schedule and workspace a problem gets. */
#include "harness.h"

#include "cuda/host/job.h"

#define GPU(hopper, kib)                                                                           \
    {                                                                                              \
        .has_hopper_kernels = (hopper), .multiprocessors = 132, .cache_bytes = 50 << 20,           \
        .shared_bytes = (kib) << 10, .all_shared_bytes = ((kib) + 1) << 10                         \
    }
static Gpu gpus[] = {GPU(WITH_HOPPER, 227), GPU(false, 163), GPU(false, 99)};
enum { H100, A100, SMALL, GPUS };

static Resources resources_of(int gpu, const Problem *problem) {
    Resources resources = {.gpu = &gpus[gpu], .multiprocessors = 132};
    resources.family = cattn_choose_family(problem, &resources);
    return resources;
}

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

static Choice choose_on(int gpu, int32_t part, Problem problem) {
    Choice choice;
    problem.dq.dtype = part == FORWARD ? CATTN_ABSENT : problem.q.dtype;
    Resources resources = resources_of(gpu, &problem);
    assert_int_equal(cattn_choose(part, &problem, &resources, &choice), CATTN_OK);
    return choice;
}

static Choice choose(int32_t part, Problem problem) {
    return choose_on(H100, part, problem);
}

static Job arrange(int gpu, Problem p, int32_t batch, int32_t queries, int32_t keys,
                   size_t *bound) {
    cattn_dtype dtype = p.q.dtype;
    p.sequences = batch;
    p.queries.tokens = queries;
    p.keys.tokens = keys;
    p.q = cattn_dense(NULL, dtype, batch, queries, p.heads, p.dim);
    p.k = cattn_dense(NULL, dtype, batch, keys, p.kv_heads, p.dim);
    p.v = cattn_dense(NULL, dtype, batch, keys, p.kv_heads, p.value_dim);
    p.out = cattn_dense(NULL, working_dtype(&p), batch, queries, p.heads, p.value_dim);
    if (is_backward(&p)) {
        p.dout = p.out;
        p.dq = p.q;
        p.dk = p.k;
        p.dv = p.v;
    }
    Job job = {.gpu = &gpus[gpu]};
    assert_int_equal(cattn_arrange_job(&p, 0, NULL, &job), CATTN_OK);
    *bound = cattn_workspace_bound(&job);
    return job;
}

static int32_t any_size(int32_t most) {
    return (int32_t)max64(random_between(1, most) >> random_between(0, 4), 1);
}

TEST(every_problem_has_kernels_that_its_gpu_can_run) {
    for (int trial = 0; trial < 30000; trial++) {
        int gpu = trial % GPUS;
        Problem p = dense(0, 0, 2, 1, any_size(512));
        p.value_dim = any_size(512);
        p.q.dtype = (int32_t)random_between(CATTN_F32, CATTN_F16);
        p.dq.dtype = random_between(0, 1) ? p.q.dtype : CATTN_ABSENT;
        p.deterministic = random_between(0, 1);
        p.softcap = (double)random_between(0, 1);
        size_t bound;
        Job job = arrange(gpu, p, 1, 4096, 4096, &bound);
        for (const Launch *part = job.launches; part < job.launches + job.launch_count; part++) {
            const Kernel *kernel = part->choice.kernel;
            assert_true(kernel->shared_bytes <= gpus[gpu].shared_bytes);
            assert_true(kernel->family == job.family && (gpu == H100 || kernel->family == SM80));
            assert_true(kernel->variant.dim >= p.dim);
            assert_true(kernel->variant.value_dim >= part->outputs[0].shape[DIM] ||
                        part_of(part) != FORWARD);
            assert_true(cattn_kernel_holds(kernel, &p));
            assert_false(p.deterministic && part_of(part) == BACKWARD_DQKV);
        }
    }
}

TEST(too_many_tiles_are_refused) {
    Choice choice;
    Problem problem = dense(1 << 20, 100, 1 << 12, 1, 64);
    Resources resources = resources_of(H100, &problem);
    assert_refused(cattn_choose(FORWARD, &problem, &resources, &choice), CATTN_UNSUPPORTED,
                   "tiles");
}

TEST(tiles_follow_the_shared_memory) {
    Problem problem = dense(4, 4096, 16, 16, 128);
    assert_int_equal(choose_on(A100, BACKWARD_DQKV, problem).kernel->variant.tile_keys, 128);
    assert_int_equal(choose_on(SMALL, BACKWARD_DQKV, problem).kernel->variant.tile_keys, 64);
    assert_int_equal(choose_on(A100, FORWARD, problem).blocks, 2 * 132);
    assert_int_equal(choose_on(SMALL, FORWARD, problem).blocks, 132);
}

#if WITH_HOPPER
TEST(tiles_follow_the_shape) {
    assert_int_equal(choose(FORWARD, dense(4, 8192, 32, 32, 64)).kernel->variant.tile_queries, 192);
    assert_int_equal(choose(FORWARD, dense(64, 256, 32, 32, 64)).kernel->variant.tile_queries, 128);
    assert_int_equal(choose(FORWARD, dense(256, 77, 12, 12, 64)).kernel->variant.tile_keys, 80);
    assert_int_equal(choose(FORWARD, dense(1, 100, 1, 1, 72)).kernel->variant.dim, 96);
}

/* Without those that come along with others. */
static uint32_t features(int32_t part, Problem problem) {
    return choose(part, problem).kernel->variant.features & ~(HAS_PACKED_HEADS | HAS_ROW_MAX);
}

static bool runs_in_fp8(int32_t dim, int32_t value_dim) {
    Problem p = dense(0, 0, 4, 4, dim);
    p.q.dtype = CATTN_F8_E4M3;
    p.wide_dtype = CATTN_BF16;
    p.value_dim = value_dim;
    size_t bound;
    return arrange(H100, p, 1, 4096, 4096, &bound).launches[0].choice.kernel->variant.features &
           HAS_FP8_QK;
}

TEST(fp8_is_dequantized_where_that_is_faster) {
    assert_true(runs_in_fp8(64, 64) && runs_in_fp8(96, 96));
    assert_true(runs_in_fp8(128, 128) && runs_in_fp8(256, 256));
    assert_false(runs_in_fp8(192, 128) || runs_in_fp8(192, 192) || runs_in_fp8(512, 512));
}

TEST(a_problem_gets_the_fewest_features_that_serve) {
    for (int32_t part = FORWARD; part <= BACKWARD_DKV; part++) {
        Problem p = dense(2, 512, 4, 4, 64);
        p.sinks = cattn_dense(NULL, CATTN_F32, 1, 1, 4, 1);
        assert_int_equal(features(part, p), PLAIN);
        assert_false(choose(part, p).kernel->variant.features & HAS_ROW_MAX);
        p.mask = cattn_dense(NULL, CATTN_BOOL, 2, 512, 4, 512);
        assert_int_equal(features(part, p), MASKED);
        p.bias = cattn_dense(NULL, CATTN_F32, 2, 512, 4, 512);
        assert_int_equal(features(part, p), BIASED32);
        p.bias.dtype = CATTN_F16;
        assert_int_equal(features(part, p), MODIFIED);
        p.bias.dtype = CATTN_BF16;
        assert_int_equal(features(part, p), BIASED);
        p.bias.stride[TOKEN]++;
        assert_int_equal(features(part, p), BIASED);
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

TEST(only_uneven_or_long_work_needs_a_tile_queue) {
    Problem few = dense(1, 128, 8, 8, 64), many = dense(8, 1024, 16, 16, 64);
    assert_false(choose(FORWARD, many).needs_queue);
    assert_true(choose(FORWARD, dense(8, 8192, 16, 16, 64)).needs_queue);
    few.rules.right = many.rules.right = 0;
    assert_false(choose(FORWARD, few).needs_queue);
    assert_true(choose(FORWARD, many).needs_queue);
    few.keys.lengths = INTEGERS(5);
    assert_false(choose(FORWARD, few).needs_queue); /* it is over before sorting would pay */
    Problem ragged = dense(1, 8192, 8, 8, 64);
    ragged.keys.lengths = INTEGERS(5);
    assert_true(choose(FORWARD, ragged).needs_queue);
}

static Problem few_queries(int32_t batch, int32_t queries, int32_t keys, int32_t heads,
                           int32_t kv_heads) {
    Problem p = dense(batch, keys, heads, kv_heads, 128);
    p.queries.tokens = queries;
    p.rules.right = 0;
    return p;
}

TEST(few_queries_are_packed_and_their_keys_split) {
    for (int gpu = H100; gpu < GPUS; gpu++) {
        Choice chat = choose_on(gpu, FORWARD, few_queries(1, 40, 60000, 32, 8));
        assert_int_equal(chat.schedule.packing.heads, 4);
        assert_true(chat.schedule.column_splits >= 4 && chat.blocks > 120);
        assert_int_equal(
            choose_on(gpu, FORWARD, few_queries(1, 9, 9000, 28, 4)).schedule.packing.heads, 7);
    }
    Choice prompt = choose(FORWARD, few_queries(4, 4096, 4096, 32, 8));
    assert_true(prompt.schedule.packing.heads == 1 && prompt.slots == 0);

    Problem p = few_queries(1, 9, 9000, 28, 4);
    p.dropout.threshold = 1;
    assert_int_equal(choose(FORWARD, p).schedule.packing.heads, 1);
}

TEST(the_invariant_mode_splits_only_at_fixed_keys) {
    Problem p = few_queries(1, 1, 8192, 32, 8);
    p.invariant = true;
    assert_int_equal(choose_on(A100, FORWARD, p).slots, 0);
    Choice choice = choose(FORWARD, p);
    assert_true(has_fixed_splits(&choice.kernel->variant) && choice.needs_queue);
    assert_int_equal(choice.schedule.column_splits, 8);

    for (int trial = 0; trial < 20000; trial++) {
        int32_t end = (int32_t)(random_between(0, INT32_MAX) >> random_between(0, 24));
        Range keys = {(int32_t)random_between(0, end) * (trial % 2), end};
        int32_t count = (int32_t)random_between(2, 60), covered = keys.begin;
        for (int32_t index = 0; index < count; index++) {
            Range piece = piece_of_fixed_splits(keys, index, count);
            assert_int_equal(piece.begin, covered);
            covered = piece.end;
            if (index == 0 || piece.begin == piece.end)
                continue;
            assert_int_equal(piece.begin, first_key_of_fixed_split(fixed_split_of(piece.end - 1)));
            assert_true(piece.end - piece.begin <= LONGEST_SUM(2));
        }
        assert_int_equal(covered, keys.end);
    }
}

TEST(a_ragged_batch_gets_room_for_partials_only_if_its_keys_may_be_long) {
    Problem chat = few_queries(64, 40, 60000, 32, 8), prompts = few_queries(8, 4096, 4096, 32, 8);
    chat.keys.lengths = prompts.keys.lengths = INTEGERS(5);
    assert_true(choose(FORWARD, chat).slots > 0);
    assert_int_equal(choose(FORWARD, prompts).slots, 0);
}

TEST(the_backward_splits_its_long_side) {
    Problem many_keys = few_queries(2, 64, 50000, 8, 8),
            many_queries = few_queries(2, 50000, 64, 8, 8);
    many_queries.rules.right = UNBOUNDED;
    assert_int_equal(choose(BACKWARD_DQ, many_keys).schedule.column_splits, 8);
    assert_int_equal(choose(BACKWARD_DKV, many_keys).schedule.column_splits, 1);
    assert_int_equal(choose(BACKWARD_DKV, many_queries).schedule.column_splits, 8);
}

TEST(light_tiles_are_shared_among_all_blocks) {
    /* Six tiles a head, the first with one group: 132 blocks would leave those to every sixth. */
    assert_int_equal(choose(FORWARD, dense(8, 1024, 16, 16, 64)).blocks, 131);
    assert_int_equal(choose(FORWARD, dense(8, 1152, 16, 16, 64)).blocks, 132);
}

TEST(five_products_split_a_group_finely_and_in_place) {
    Problem p = dense(0, 0, 32, 1, 128);
    p.rules.right = 0;
    p.dq.dtype = CATTN_BF16;
    size_t bound;
    Job job = arrange(H100, p, 1, 6144, 6144, &bound);
    assert_int_equal(part_of(job.launches), BACKWARD_DQKV);
    assert_true(job.launches[0].choice.schedule.group_splits >= 16);
    assert_int_equal(job.launches[0].outputs[0].shape[HEAD], 1);

    /* Over many keys the sums would cost more than the splits gain. */
    p.heads = 8;
    p.rules.right = UNBOUNDED;
    job = arrange(H100, p, 1, 16, 65536, &bound);
    assert_int_equal(job.launches[0].choice.schedule.group_splits, 1);
}

TEST(heads_that_share_sectors_go_together_over_few_keys) {
    assert_true(choose(FORWARD, dense(64, 256, 16, 16, 72)).schedule.section_columns > 0);
    assert_int_equal(choose(FORWARD, dense(64, 256, 16, 16, 128)).schedule.section_columns, 0);
    assert_int_equal(choose(FORWARD, dense(64, 4096, 16, 16, 72)).schedule.section_columns, 0);
}

#endif

TEST(head_groups_are_split_only_if_tiles_are_few) {
    assert_int_equal(choose(BACKWARD_DKV, dense(16, 4096, 32, 8, 128)).schedule.group_splits, 1);
    for (int32_t group = 8; group <= 40; group++) {
        Schedule schedule = choose(BACKWARD_DKV, dense(1, 1024, group, 1, 128)).schedule;
        assert_true(schedule.group_splits >= 8);
        assert_int_equal(schedule.heads, schedule.group_splits);
        assert_int_equal(schedule.group_splits * schedule.repeats, group);
    }
}

TEST(the_bound_serves_every_smaller_problem) {
    int larger = 0;
    for (int trial = 0; trial < 3000; trial++) {
        int32_t kv_heads = any_size(16), batch = any_size(16);
        int32_t queries = any_size(1 << trial % 17), keys = any_size(1 << trial / 17 % 17);
        Problem p = dense(0, 0, kv_heads * any_size(32), kv_heads, any_size(512));
        int gpu = (int)random_between(H100, SMALL);
        p.q.dtype = random_between(0, 3) ? CATTN_BF16 : CATTN_F32;
        p.rules.right = trial % 2 ? 0 : UNBOUNDED;
        p.dq.dtype = trial % 3 ? CATTN_BF16 : CATTN_ABSENT;
        p.deterministic = trial % 3 == 1;
        p.invariant = trial % 15 == 0;
        size_t bound, unused, own = arrange(gpu, p, batch, queries, keys, &bound).workspace.used;
        for (int i = 0; i < 20; i++) {
            size_t bytes =
                arrange(gpu, p, any_size(batch), any_size(queries), any_size(keys), &unused)
                    .workspace.used;
            assert_true(bytes <= bound);
            larger += bytes > own;
        }
    }
    assert_true(larger > 0); /* or there would be no need of a bound */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_problem_has_kernels_that_its_gpu_can_run),
        cmocka_unit_test(too_many_tiles_are_refused),
        cmocka_unit_test(tiles_follow_the_shared_memory),
#if WITH_HOPPER
        cmocka_unit_test(tiles_follow_the_shape),
        cmocka_unit_test(fp8_is_dequantized_where_that_is_faster),
        cmocka_unit_test(a_problem_gets_the_fewest_features_that_serve),
        cmocka_unit_test(every_head_dimension_takes_every_modifier),
        cmocka_unit_test(only_uneven_or_long_work_needs_a_tile_queue),
        cmocka_unit_test(few_queries_are_packed_and_their_keys_split),
        cmocka_unit_test(the_invariant_mode_splits_only_at_fixed_keys),
        cmocka_unit_test(a_ragged_batch_gets_room_for_partials_only_if_its_keys_may_be_long),
        cmocka_unit_test(the_backward_splits_its_long_side),
        cmocka_unit_test(light_tiles_are_shared_among_all_blocks),
        cmocka_unit_test(five_products_split_a_group_finely_and_in_place),
        cmocka_unit_test(heads_that_share_sectors_go_together_over_few_keys),
#endif
        cmocka_unit_test(head_groups_are_split_only_if_tiles_are_few),
        cmocka_unit_test(the_bound_serves_every_smaller_problem),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
