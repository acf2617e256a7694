/* Appending to a KV cache on the CPU, against the reference. */
#include "paged_batch.h"

/* Few bits, so that turning them is exact in fp32, and the two back ends must agree to the bit. */
static cattn_tensor coarse_tensor(int32_t dtype, int64_t tokens, int64_t heads, int64_t dim) {
    cattn_tensor tensor = kept(new_like(cattn_dense(NULL, dtype, 1, tokens, heads, dim)));
    for (int64_t i = 0; i < elements_of(tensor); i++)
        store_element(tensor.data, dtype, i, (float)random_between(-127, 127) / 64);
    return tensor;
}

/* Powers of two, some so small that the largest numbers saturate. */
static void round_scales(const cattn_tensor *scales) {
    for (int64_t i = 0; i < elements_of(*scales); i++)
        ((float *)scales->data)[i] = ldexpf(1, (int)random_between(-9, 6));
}

static void add_random_rotation(cattn_new_tokens *tokens, int64_t positions) {
    int64_t dim = tokens->k.shape[DIM], pairs = random_between(1, dim / 2);
    int32_t dtype = one_in(2) ? CATTN_F32 : tokens->k.dtype;
    tokens->cos = coarse_tensor(dtype, positions, 1, pairs);
    tokens->sin = coarse_tensor(dtype, positions, 1, pairs);
    tokens->rotary_column = random_between(0, dim - 2 * pairs);
    tokens->interleaved = one_in(2);
}

TEST(appends_write_what_the_reference_does) {
    for (int round = 0; round < 200; round++) {
        int32_t dtype = CATTN_F32 + round % 3, counts[MOST_SEQUENCES];
        int64_t most = round < 6 ? 600 : 30; /* enough for threads */
        Sizes sizes = {most, most, 6, 3, 2 * random_dim(), random_dim()};
        Batch batch;
        if (round % 2)
            start_mixed_batch(&batch, dtype, &sizes);
        else
            start_batch(&batch, dtype, random_cache_dtype(dtype), sizes);
        cattn_attention *expected = &batch.problem;
        int64_t count = expected->q.shape[TOKEN];
        expected->q = coarse_tensor(dtype, count, sizes.heads, sizes.dim);
        expected->q_lengths = counts;
        round_scales(&expected->k_scale);
        round_scales(&expected->v_scale);
        for (int32_t s = 0; s < expected->sequences; s++) {
            counts[s] = max32(batch.offsets[s + 1] - batch.offsets[s] - one_in(3), 0);
            batch.lengths[s] = max32(batch.lengths[s], batch.starts[s] + counts[s]);
            for (int32_t i = 1; i <= counts[s]; i++)
                place_key(&batch, s, batch.lengths[s] - batch.starts[s] - i);
        }

        cattn_new_tokens tokens = {.size = sizeof tokens,
                                   .k = coarse_tensor(dtype, count, sizes.kv_heads, sizes.dim)};
        if (!one_in(4))
            tokens.v = coarse_tensor(dtype, count, sizes.kv_heads, sizes.value_dim);
        if (one_in(3)) {
            int32_t *slots = keep(malloc(count * sizeof *slots));
            for (int32_t i = 0; i < count; i++)
                slots[i] = one_in(3) ? -1 : (int32_t)count - 1 - i;
            tokens.slots = slots;
        }
        if (!one_in(3)) {
            add_random_rotation(&tokens, most);
            tokens.rotated_q = kept(new_like(expected->q));
        }

        cattn_attention actual = *expected;
        cattn_new_tokens same = tokens;
        actual.k = copy_of(actual.k), actual.v = copy_of(actual.v), actual.q = copy_of(actual.q);
        if (is_given(&tokens.rotated_q))
            same.rotated_q = one_in(2) ? actual.q : copy_of(tokens.rotated_q);
        if (!is_given(&tokens.v))
            actual.v = expected->v = (cattn_tensor){0};
        assert_int_equal(cattn_append(expected, &tokens, &on_reference), CATTN_OK);
        assert_int_equal(cattn_append(&actual, &same, NULL), CATTN_OK);
        assert_same_bits(actual.k, expected->k);
        if (is_given(&tokens.v))
            assert_same_bits(actual.v, expected->v);
        if (is_given(&tokens.rotated_q))
            assert_same_bits(same.rotated_q, tokens.rotated_q);
        free_all();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(appends_write_what_the_reference_does)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
