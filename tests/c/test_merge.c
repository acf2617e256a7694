/* Merges of partial results, against attention over all the keys. */
#include "host_tensors.h"

static cattn_tensor outs[CATTN_MAX_PARTS], lses[CATTN_MAX_PARTS];

static cattn_attention random_problem(void) {
    int64_t batch = ONE_OF(1, 2), queries = ONE_OF(1, 3, 9), heads = ONE_OF(1, 3), keys = 40;
    int64_t value_dim = ONE_OF(1, 7, 16, 40, CATTN_MAX_DIM);
    cattn_attention p = {.size = sizeof p,
                         .q = randomized(new_tensor(CATTN_F32, batch, queries, heads, 4)),
                         .k = randomized(new_tensor(CATTN_F32, batch, keys, 1, 4)),
                         .v = randomized(new_tensor(CATTN_F32, batch, keys, 1, value_dim)),
                         .out = new_tensor(CATTN_F32, batch, queries, heads, value_dim),
                         .lse = new_tensor(CATTN_F32, batch, heads, queries, 1),
                         .causal = SOMETIMES,
                         .query_position = random_between(-2, keys),
                         .has_query_position = true};
    assert_succeeds(cattn_forward(&p, &on_reference));
    return p;
}

/* Of the keys from `begin` to `end`. A row that sees none of them is NaN. */
static void attend_part(cattn_attention p, int64_t begin, int64_t end, int32_t dtype, int part) {
    p.k.data = row_at(&p.k, 0, begin, 0);
    p.v.data = row_at(&p.v, 0, begin, 0);
    p.k.shape[TOKEN] = p.v.shape[TOKEN] = end - begin;
    p.query_position -= begin;
    p.out = new_like(&p.out, CATTN_F32);
    p.lse = lses[part] = in_any_order(new_like(&p.lse, CATTN_F32));
    assert_succeeds(cattn_forward(&p, &on_reference));
    outs[part] = in_any_order(new_like(&p.out, dtype));
    FOR_EACH (at, &p.out)
        if (get(&p.lse, AT(at[BATCH], at[HEAD], at[TOKEN])) != -INFINITY)
            set(&outs[part], at, get(&p.out, at));
}

static void compare_merges(const cattn_where *where) {
    for (int trial = 0; trial < 60; trial++) {
        cattn_attention whole = random_problem();
        bool is_rounded = SOMETIMES, in_place = SOMETIMES;
        cattn_parts parts = {.size = sizeof parts,
                             .count = ONE_OF(1, 2, 3, CATTN_MAX_PARTS),
                             .outs = outs,
                             .lses = lses};
        int64_t begin = 0, keys = whole.k.shape[TOKEN];
        for (int part = 0; part < parts.count; part++) {
            int64_t end =
                part + 1 == parts.count ? keys : random_between(begin, (begin + keys) / 2);
            attend_part(whole, begin, end,
                        is_rounded ? ONE_OF(CATTN_F32, CATTN_BF16, CATTN_F16) : CATTN_F32, part);
            begin = end;
        }
        parts.out = in_place ? outs[0] : new_like(&whole.out, outs[parts.count - 1].dtype);
        if (!SOMETIMES)
            parts.lse = in_place ? lses[0] : new_like(&whole.lse, CATTN_F32);
        assert_succeeds(cattn_merge(&parts, where));
        assert_close("out", &parts.out, &whole.out, is_rounded ? 0x1p-7F : 2e-6F);
        if (is_given(&parts.lse))
            assert_close("lse", &parts.lse, &whole.lse, 2e-6F);
        free_all();
    }
}

TEST(the_reference_merges_parts_into_the_whole) {
    compare_merges(&on_reference);
}

TEST(the_cpu_merges_parts_into_the_whole) {
    compare_merges(&on_cpu);
}

/* Two parts, each with four queries of one number. */
static cattn_parts two_parts(float out[3][4], float lse[3][4]) {
    for (int part = 0; part < 3; part++) {
        outs[part] = cattn_dense(out[part], CATTN_F32, 1, 4, 1, 1);
        lses[part] = cattn_dense(lse[part], CATTN_F32, 1, 1, 4, 1);
    }
    return (cattn_parts){.size = sizeof(cattn_parts),
                         .count = 2,
                         .outs = outs,
                         .lses = lses,
                         .out = outs[2],
                         .lse = lses[2]};
}

TEST(huge_lses_do_not_overflow_and_nan_is_not_hidden) {
    for (size_t host = 0; host < HOSTS; host++) {
        float out[3][4] = {{1, 1, 1, NAN}, {3, 3, 3, 3}};
        float lse[3][4] = {{1e30F, -3e38F, NAN, 0}, {1e30F, 3e38F, -INFINITY, 0}};
        cattn_parts parts = two_parts(out, lse);
        assert_succeeds(cattn_merge(&parts, hosts[host]));
        assert_true(out[2][0] == 2 && lse[2][0] == 1e30F);
        assert_true(out[2][1] == 3 && lse[2][1] == 3e38F);
        assert_true(isnan(out[2][2]) && isnan(lse[2][2]) && isnan(out[2][3]));
    }
}

#define assert_merge_refused(change, text)                                                         \
    do {                                                                                           \
        cattn_parts parts = two_parts(out, lse);                                                   \
        change;                                                                                    \
        assert_refused(cattn_merge(&parts, &on_reference), CATTN_INVALID, text);                   \
    } while (0)

TEST(bad_parts_are_named) {
    float out[3][4] = {{0}}, lse[3][4] = {{0}};
    assert_refused(cattn_merge(NULL, NULL), CATTN_INVALID, "parts is NULL");
    assert_merge_refused(parts.count = 0, "parts->count is 0");
    assert_merge_refused(parts.count = CATTN_MAX_PARTS + 1, "from 1 to 32");
    assert_merge_refused(parts.lses = NULL, "parts->lses is NULL");
    assert_merge_refused(parts.out.dtype = CATTN_F8_E4M3, "out is fp8_e4m3");
    assert_merge_refused(parts.out.shape[DIM] = CATTN_MAX_DIM + 1, "head dimension of 513");
    assert_merge_refused(outs[1].dtype = CATTN_BOOL, "outs[1] is bool");
    assert_merge_refused(outs[1].shape[TOKEN] = 3, "outs[1] has shape [1, 3, 1, 1]");
    assert_merge_refused(outs[1].data = NULL, "outs[1].data is NULL");
    assert_merge_refused(lses[1].dtype = CATTN_BF16, "lses[1] is bf16");
    assert_merge_refused(lses[0] = outs[0], "lses[0] has shape");
    assert_merge_refused(parts.lse = parts.out, "lse has shape");
    assert_merge_refused(parts.out = outs[1], "out overlaps outs[1]");
    assert_merge_refused(parts.lse = lses[1], "lse overlaps lses[1]");
    assert_merge_refused((parts.out = outs[0], parts.out.dtype = CATTN_F16),
                         "out overlaps outs[0]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_merges_parts_into_the_whole),
        cmocka_unit_test(the_cpu_merges_parts_into_the_whole),
        cmocka_unit_test(huge_lses_do_not_overflow_and_nan_is_not_hidden),
        cmocka_unit_test(bad_parts_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
