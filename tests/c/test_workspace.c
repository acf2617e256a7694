/* The caller's workspace, on both back ends of the host. */
#include "small_problem.h"

static const int32_t backends[] = {CATTN_CPU, CATTN_REFERENCE};

/* A `where` with the size that the small problem needs, but no workspace yet. */
static cattn_where planned(int32_t backend) {
    cattn_attention problem = small_problem();
    cattn_where where = {.size = sizeof where, .backend = backend};
    cattn_plan plan = {.size = sizeof plan};
    problem.q.data = problem.k.data = problem.v.data = problem.out.data = problem.lse.data = NULL;
    assert_int_equal(cattn_plan_forward(&problem, &where, &plan), CATTN_OK);
    assert_true(plan.workspace_bytes > 0);
    where.workspace_bytes = plan.workspace_bytes;
    return where;
}

TEST(any_alignment_and_contents_will_do_and_nothing_beside_is_written) {
    enum { SHIFTS = 257 };
    for (size_t b = 0; b < COUNT(backends); b++) {
        cattn_where where = planned(backends[b]);
        Snapshot expected = result_of(small_problem(), &where);
        size_t room = where.workspace_bytes + 2 * SHIFTS;
        unsigned char *block = test_malloc(room);
        for (size_t shift = 1; shift <= SHIFTS; shift++) {
            memset(block, 0xff, room);
            where.workspace = block + shift;
            result_of(small_problem(), &where);
            assert_memory_is(expected);
            for (size_t at = 0; at < shift; at++)
                assert_int_equal(block[at], 0xff);
            for (size_t at = shift + where.workspace_bytes; at < room; at++)
                assert_int_equal(block[at], 0xff);
        }
        test_free(block);
    }
}

TEST(one_byte_too_few_is_refused) {
    for (size_t b = 0; b < COUNT(backends); b++) {
        cattn_where where = planned(backends[b]);
        where.workspace = test_malloc(--where.workspace_bytes);
        cattn_attention problem = small_problem();
        Snapshot before = snapshot();
        assert_refused(cattn_forward(&problem, &where), CATTN_WORKSPACE_TOO_SMALL,
                       "where->workspace");
        assert_memory_is(before);
        test_free(where.workspace);
    }
}

TEST(it_may_not_overlap_a_tensor) {
    cattn_where where = planned(CATTN_REFERENCE);
    cattn_attention problem = small_problem();
    where.workspace = memory.k;
    assert_refused(cattn_forward(&problem, &where), CATTN_INVALID, "workspace overlaps k");
    where.workspace = memory.out;
    assert_refused(cattn_forward(&problem, &where), CATTN_INVALID, "out overlaps workspace");
}

static size_t bytes_at_length(int32_t backend, int64_t length) {
    cattn_tensor tensor = cattn_dense(NULL, CATTN_BF16, 1, length, 8, 64);
    cattn_attention problem = {sizeof problem, .q = tensor, .k = tensor, .v = tensor,
                               .out = tensor};
    cattn_where where = {.size = sizeof where, .backend = backend};
    cattn_plan plan = {.size = sizeof plan};
    assert_int_equal(cattn_plan_forward(&problem, &where, &plan), CATTN_OK);
    return plan.workspace_bytes;
}

TEST(it_grows_at_most_linearly) {
    for (size_t b = 0; b < COUNT(backends); b++) {
        assert_int_equal(bytes_at_length(backends[b], 0), 0);
        assert_true(bytes_at_length(backends[b], 1 << 24) <=
                    256 * bytes_at_length(backends[b], 1 << 16));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_alignment_and_contents_will_do_and_nothing_beside_is_written),
        cmocka_unit_test(one_byte_too_few_is_refused),
        cmocka_unit_test(it_may_not_overlap_a_tensor),
        cmocka_unit_test(it_grows_at_most_linearly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
