/* Merging partial results on the CPU, against the reference. */
#include "kept_tensors.h"

TEST(merges_match_the_reference) {
    for (int round = 0; round < 60; round++) {
        int64_t count = random_between(1, 5), queries = round < 3 ? 900 : 9, dim = random_dim();
        cattn_tensor outs[5], lses[5];
        for (int64_t part = 0; part < count; part++) {
            outs[part] = kept(random_tensor(CATTN_F32 + (int32_t)part % 3, queries, 2, dim));
            lses[part] = kept(random_tensor(CATTN_F32, 2, queries, 1));
            for (int64_t i = 0; i < 2 * queries; i++) {
                float *lse = (float *)lses[part].data + i;
                *lse = one_in(3) ? -INFINITY : one_in(50) ? NAN : *lse * 3 + 1000;
                if (*lse == -INFINITY)
                    store_element(row_at(&outs[part], 0, i % queries, i / queries),
                                  outs[part].dtype, 0, NAN);
            }
        }
        cattn_parts expected = {.size = sizeof expected,
                                .count = count,
                                .outs = outs,
                                .lses = lses,
                                .out = kept(new_like(outs[0])),
                                .lse = kept(new_like(lses[0]))};
        cattn_parts actual = expected;
        actual.out = round % 2 ? outs[0] : copy_of(expected.out);
        actual.lse = round % 2 ? lses[0] : copy_of(expected.lse);
        assert_int_equal(cattn_merge(&expected, &on_reference), CATTN_OK);
        assert_int_equal(cattn_merge(&actual, NULL), CATTN_OK);
        assert_close(actual.out, expected.out, 3e-7, "merging");
        assert_close(actual.lse, expected.lse, 1e-7, "merging");
        free_all();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(merges_match_the_reference)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
