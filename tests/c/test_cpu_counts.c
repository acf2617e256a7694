/* More than 65,535 sequences, heads or heads in a group, in both passes and at every level. */
#include "modified_problem.h"

enum { MANY = 66000 };

/* In bf16, where every level has kernels of its own. */
static void check_every_level(int64_t batch, int64_t heads, int64_t kv_heads) {
    Case c = plain_case(CATTN_BF16, batch, (Sizes){1, 2, heads, kv_heads, 1, 1});
    Case expected = run_backward(run_forward(c, NULL, 0), NULL, 0);
    const Kernels *kernels;
    for (int32_t level = 0; (kernels = level_kernels(level, CATTN_BF16)); level++) {
        Case got = run_backward(expected, kernels, 2);
        assert_close(got.g.dq, expected.g.dq, 0x1p-6, kernels->backward_name);
        assert_close(got.g.dk, expected.g.dk, 0x1p-6, kernels->backward_name);
        assert_close(got.g.dv, expected.g.dv, 0x1p-6, kernels->backward_name);
        got = run_forward(c, kernels, 2);
        assert_close(got.p.out, expected.p.out, 0x1p-8, kernels->forward_name);
        assert_close(got.p.lse, expected.p.lse, 2e-6, kernels->forward_name);
    }
    release_all();
}

TEST(counts_above_65535) {
    check_every_level(MANY, 1, 1);
    check_every_level(1, MANY, MANY);
    check_every_level(1, MANY, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(counts_above_65535)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
