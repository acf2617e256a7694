/* Attention over a KV cache: each level that this processor runs, against the reference. */
#include "paged_batch.h"

#include "api/check.h"
#include "cpu/forward.h"

enum { DRAFTS = 12 };

/* In new outputs, which the caller frees. */
static cattn_attention attend(cattn_attention given, const Kernels *kernels, int64_t threads) {
    given = with_new_outputs(given);
    Problem problem;
    assert_int_equal(cattn_check_problem(&given, &problem), CATTN_OK);
    cattn_where where = {.size = sizeof where, .threads = threads};
    give_workspace(&where, cattn_cpu_forward_bytes(&problem, kernels, &where));
    cattn_cpu_forward(&problem, kernels, &where);
    free(where.workspace);
    return given;
}

static void check_every_level(cattn_attention expected) {
    assert_int_equal(cattn_forward(&expected, &on_reference), CATTN_OK);
    bool has_blocks = has_quant_blocks(expected.k.dtype) || has_quant_blocks(expected.v.dtype);
    int32_t dtype = has_blocks ? CATTN_F32 : expected.q.dtype;
    const Kernels *kernels;
    for (int32_t index = 0; (kernels = level_kernels(index, dtype)); index++) {
        cattn_attention alone = attend(expected, kernels, 1), shared = attend(expected, kernels, 3);
        assert_close(alone.out, expected.out, kernels->word_elements == 1 ? 2e-6 : 0x1p-8,
                     kernels->forward_name);
        assert_close(alone.lse, expected.lse, 2e-6, kernels->forward_name);
        assert_same_bits(alone.out, shared.out);
        assert_same_bits(alone.lse, shared.lse);
        free_outputs(alone);
        free_outputs(shared);
    }
}

/* ---- Paged batches --------------------------------------------------------------------------- */

static void fill_slot(const cattn_tensor *cache, Slot slot) {
    for (int64_t head = 0; head < cache->shape[HEAD]; head++) {
        float row[CATTN_MAX_CACHE_DIM];
        for (int64_t column = 0; column < cache->shape[DIM]; column++)
            row[column] = (float)random_between(-2000, 2000) / 1000;
        assert_int_equal(cattn_convert(row_at(cache, slot.page, slot.row, head), cache->dtype, row,
                                       CATTN_F32, cache->shape[DIM]),
                         CATTN_OK);
    }
}

/* All other rows stay NaN, and the pages of all that the rules hide stay out of range. */
static void fill_seen_rows(Batch *batch) {
    Problem p;
    assert_int_equal(cattn_check_problem(&batch->problem, &p), CATTN_OK);
    const uint8_t *tree = p.tree_mask.data;
    for (int32_t s = 0; s < p.sequences; s++) {
        int32_t queries = sequence_span(&p.queries, s).length;
        int32_t keys = sequence_span(&p.keys, s).length, origin = keys - queries;
        for (int32_t key = 0; key < keys; key++) {
            Range seeing = seeing_queries(&p.rules, origin, key, queries);
            for (int32_t query = seeing.begin; query < seeing.end; query++) {
                Slot slot = place_key(batch, s, key);
                if (tree && queries <= DRAFTS && key >= origin &&
                    !tree[(s * DRAFTS + query) * DRAFTS + key - origin])
                    continue;
                fill_slot(&p.k, slot);
                fill_slot(&p.v, slot);
                break;
            }
        }
    }
}

static void add_random_options(cattn_attention *p) {
    int64_t heads = p->q.shape[HEAD];
    p->causal = !one_in(4);
    p->window_left = one_in(3) ? random_between(1, 150) : 0;
    p->chunk = one_in(6) ? random_between(1, 150) : 0;
    p->softcap = one_in(4) ? 2 : 0;
    if (one_in(4))
        p->alibi = random_factors(1, heads);
    if (one_in(4))
        p->sinks = random_factors(1, heads);
}

static void add_random_tree(cattn_attention *p) {
    p->tree_mask = kept(new_like(cattn_dense(NULL, CATTN_BOOL, p->sequences, 1, DRAFTS, DRAFTS)));
    for (int64_t i = 0; i < elements_of(p->tree_mask); i++)
        ((uint8_t *)p->tree_mask.data)[i] = one_in(2);
}

static void check_random_batch(int round, int64_t keys) {
    int32_t dtype = CATTN_F32 + round % 3;
    int64_t kv_heads = random_between(1, 3);
    Sizes sizes = {40, keys, kv_heads * random_between(1, 7), kv_heads, random_dim(), random_dim()};
    Batch batch;
    start_batch(&batch, dtype, random_cache_dtype(dtype), sizes);
    add_random_options(&batch.problem);
    if (one_in(3))
        add_random_tree(&batch.problem);
    fill_seen_rows(&batch);
    check_every_level(batch.problem);
    free_all();
}

TEST(mixed_batches_read_only_the_rows_that_they_see) {
    for (int round = 0; round < 200; round++)
        check_random_batch(round, 250);
}

TEST(long_rows_are_cut_into_splits) {
    for (int round = 0; round < 15; round++)
        check_random_batch(round, 2000);
}

TEST(keys_and_values_may_each_be_in_quantised_blocks) {
    for (int round = 0; round < 100; round++) {
        int64_t kv_heads = random_between(1, 3);
        Sizes sizes = {40, round < 6 ? 1500 : 250, kv_heads * random_between(1, 7), kv_heads, 0, 0};
        Batch batch;
        start_mixed_batch(&batch, CATTN_F32 + round % 3, &sizes);
        add_random_options(&batch.problem);
        if (one_in(3))
            add_random_tree(&batch.problem);
        fill_seen_rows(&batch);
        check_every_level(batch.problem);
        free_all();
    }
}

TEST(values_may_be_the_first_columns_of_wide_keys) {
    for (int round = 0; round < 8; round++) {
        Batch batch;
        start_batch(&batch, CATTN_BF16,
                    INTEGERS(CATTN_BF16, CATTN_F8_E4M3, CATTN_Q8_0, CATTN_Q4_0)[round % 4],
                    (Sizes){2, 240, round < 4 ? 8 : 20, 1, CATTN_MAX_CACHE_DIM, CATTN_MAX_DIM});
        batch.problem.v = batch.problem.k;
        batch.problem.v.shape[DIM] = CATTN_MAX_DIM;
        fill_seen_rows(&batch);
        check_every_level(batch.problem);
        free_all();
    }
}

/* More heads than one bundle takes, and the widest bundles. Their rows of zeros must reach as far.
 */
TEST(keys_and_values_may_alternate_head_by_head) {
    for (int64_t dim = 16; dim <= 256; dim *= 4) {
        cattn_attention problem = random_problem(CATTN_F32, (Sizes){1, 150, 19, 19, dim, dim});
        cattn_attention cached = problem;
        cached.has_cache = true;
        cached.k = kept(random_tensor(CATTN_F32, 150, 19, 2 * dim));
        cached.k.shape[DIM] = dim;
        cached.v = cached.k;
        cached.v.data = (float *)cached.k.data + dim;
        check_every_level(cached);
        free_problem(problem);
        free_all();
    }
}

/* With one key, the output is its value. */
TEST(every_fp8_number_is_read_exactly) {
    uint8_t bytes[256];
    for (size_t i = 0; i < COUNT(bytes); i++)
        bytes[i] = (uint8_t)i;
    for (int64_t queries = 1; queries <= 20; queries += 19) {
        cattn_attention problem = random_problem(CATTN_BF16, (Sizes){queries, 1, 1, 1, 16, 256});
        cattn_attention cached = problem;
        cached.has_cache = true;
        cached.k = cattn_dense(bytes, CATTN_F8_E4M3, 1, 1, 1, 16);
        cached.v = cattn_dense(bytes, CATTN_F8_E4M3, 1, 1, 1, 256);
        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, CATTN_BF16)); index++) {
            cattn_attention result = attend(cached, kernels, 1);
            for (size_t i = 0; i < COUNT(bytes); i++) {
                float got = ((float *)result.out.data)[i], wanted = f8_to_float(bytes[i]);
                assert_true(isnan(wanted) ? isnan(got) : got == wanted);
            }
            free_outputs(result);
        }
        free_problem(problem);
    }
}

/* So many heads leave the row in one split. They share their keys, and all are as accurate. */
TEST(a_long_row_keeps_fp32_accuracy_in_one_split_or_many) {
    cattn_attention problem = random_problem(CATTN_F32, (Sizes){1, 131072, 1, 1, 16, 16});
    for (int64_t i = 0; i < elements_of(problem.v); i++)
        ((float *)problem.v.data)[i] += 10;
    check_every_level(problem);

    cattn_attention wide = problem;
    wide.q.shape[HEAD] = wide.k.shape[HEAD] = wide.v.shape[HEAD] = 129;
    wide.q.stride[HEAD] = wide.k.stride[HEAD] = wide.v.stride[HEAD] = 0;
    wide.out = kept(new_like(cattn_dense(NULL, CATTN_F32, 1, 1, 129, 16)));
    wide.lse = (cattn_tensor){0};
    assert_int_equal(cattn_forward(&wide, NULL), CATTN_OK);
    wide.out.shape[HEAD] = 1;
    assert_close(wide.out, problem.out, 2e-6, "one split");
    free_problem(problem);
    free_all();
}

/* The last of three queries sees the only key, and the other two stand before it. */
TEST(a_row_that_sees_nothing_is_zero_beside_one_that_sees_nan) {
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++) {
        cattn_attention problem = random_problem(dtype, (Sizes){3, 1, 1, 1, 8, 8});
        problem.causal = problem.has_cache = true;
        memset(problem.v.data, 0xff, bytes_of(problem.v));
        check_every_level(problem);
        for (int i = 0; i < 3 * 8; i++) {
            float element = ((float *)problem.out.data)[i];
            assert_true(i < 2 * 8 ? element == 0 : isnan(element));
        }
        free_problem(problem);
    }
}

TEST(any_size_may_be_zero) {
    for (int zeros = 0; zeros < 16; zeros++) {
        int64_t batch = zeros & 1, queries = zeros >> 1 & 1, keys = zeros >> 2 & 1;
        int64_t heads = zeros >> 3;
        float input = 1, out = NAN;
        cattn_attention problem = {
            .size = sizeof problem,
            .q = cattn_dense(&input, CATTN_F32, batch, queries, heads, 1),
            .k = cattn_dense(&input, CATTN_F32, batch, keys, heads, 1),
            .v = cattn_dense(&input, CATTN_F32, batch, keys, heads, 1),
            .out = cattn_dense(&out, CATTN_F32, batch, queries, heads, 1),
        };
        for (int cached = 0; cached < 2; cached++) {
            problem.has_cache = cached;
            cattn_plan plan = {.size = sizeof plan};
            assert_int_equal(cattn_plan_forward(&problem, NULL, &plan), CATTN_OK);
            assert_int_equal(cattn_forward(&problem, NULL), CATTN_OK);
            assert_true(batch && queries && heads ? out == (float)keys : isnan(out));
        }
    }
}

/* ---- The invariant mode ---------------------------------------------------------------------- */

static void copy_token(const cattn_tensor *cache, Slot slot, const cattn_tensor *from,
                       int64_t token) {
    for (int64_t head = 0; head < from->shape[HEAD]; head++)
        memcpy(row_at(cache, slot.page, slot.row, head), row_at(from, 0, token, head),
               from->shape[DIM] * element_bytes(from->dtype));
}

/* Each sequence becomes some queries of `whole`, with the keys up to the last of them. */
static void take_chunks(Batch *batch, const cattn_attention *whole, int32_t first_queries[]) {
    const cattn_attention *p = &batch->problem;
    for (int32_t s = 0; s < p->sequences; s++) {
        int32_t queries = batch->offsets[s + 1] - batch->offsets[s];
        first_queries[s] = (int32_t)random_between(0, whole->q.shape[TOKEN] - queries);
        batch->lengths[s] = batch->starts[s] + first_queries[s] + queries;
        for (int32_t i = 0; i < queries; i++)
            copy_token(&p->q, (Slot){0, batch->offsets[s] + i}, &whole->q, first_queries[s] + i);
        for (int32_t key = 0; key < first_queries[s] + queries; key++) {
            copy_token(&p->k, place_key(batch, s, key), &whole->k, key);
            copy_token(&p->v, place_key(batch, s, key), &whole->v, key);
        }
    }
}

static void assert_same_token(const cattn_attention *a, int64_t i, const cattn_attention *b,
                              int64_t j) {
    for (int64_t head = 0; head < a->out.shape[HEAD]; head++) {
        assert_memory_equal(row_at(&a->out, 0, i, head), row_at(&b->out, 0, j, head),
                            a->out.shape[DIM] * sizeof(float));
        assert_memory_equal(row_at(&a->lse, 0, head, i), row_at(&b->lse, 0, head, j),
                            sizeof(float));
    }
}

TEST(decoding_and_chunks_give_the_bits_of_the_whole_forward) {
    for (int round = 0; round < 45; round++) {
        int32_t dtype = CATTN_F32 + round % 3, first_queries[MOST_SEQUENCES];
        Sizes sizes = {420, 420, random_between(1, 3), 1, random_dim(), random_dim()};
        cattn_attention whole = random_problem(dtype, sizes);
        for (int64_t key = 0; key < 400; key++) /* a zero's sign counts too */
            store_element(row_at(&whole.v, 0, key, 0), dtype, 0, -0.0F);
        add_random_options(&whole);
        whole.causal = whole.invariant = true;

        Batch batch;
        sizes.queries = 90;
        start_batch(&batch, dtype, dtype, sizes);
        take_chunks(&batch, &whole, first_queries);
        cattn_attention *p = &batch.problem;
        p->causal = p->invariant = true;
        p->window_left = whole.window_left, p->chunk = whole.chunk;
        p->softcap = whole.softcap, p->alibi = whole.alibi, p->sinks = whole.sinks;

        const Kernels *kernels;
        for (int32_t index = 0; (kernels = level_kernels(index, dtype)); index++) {
            cattn_attention trained = attend(whole, kernels, 1), served = attend(*p, kernels, 1);
            for (int32_t s = 0; s < p->sequences; s++)
                for (int32_t i = batch.offsets[s]; i < batch.offsets[s + 1]; i++)
                    assert_same_token(&served, i, &trained,
                                      first_queries[s] + i - batch.offsets[s]);
            free_outputs(trained);
            free_outputs(served);
        }
        free_problem(whole);
        free_all();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mixed_batches_read_only_the_rows_that_they_see),
        cmocka_unit_test(long_rows_are_cut_into_splits),
        cmocka_unit_test(keys_and_values_may_each_be_in_quantised_blocks),
        cmocka_unit_test(values_may_be_the_first_columns_of_wide_keys),
        cmocka_unit_test(keys_and_values_may_alternate_head_by_head),
        cmocka_unit_test(every_fp8_number_is_read_exactly),
        cmocka_unit_test(a_long_row_keeps_fp32_accuracy_in_one_split_or_many),
        cmocka_unit_test(a_row_that_sees_nothing_is_zero_beside_one_that_sees_nan),
        cmocka_unit_test(any_size_may_be_zero),
        cmocka_unit_test(decoding_and_chunks_give_the_bits_of_the_whole_forward),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
