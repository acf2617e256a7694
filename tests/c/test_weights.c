/* cattn_weigh and row_max: their values beside the forward's results, and what is refused. */
#include "small_problem.h"

#include <math.h>

static const cattn_where on_cpu = {.size = sizeof on_cpu};

static float totals[SEQUENCES][KV_HEADS][KEYS], rows[SEQUENCES][HEADS][QUERIES][KEYS];

static cattn_weights all_weights(void) {
    memset(totals, 0xff, sizeof totals);
    memset(rows, 0xff, sizeof rows);
    return (cattn_weights){.size = sizeof(cattn_weights),
                           .key_totals =
                               cattn_dense(totals, CATTN_F32, SEQUENCES, KV_HEADS, KEYS, 1),
                           .rows = cattn_dense(rows, CATTN_F32, SEQUENCES, HEADS, QUERIES, KEYS)};
}

static void assert_row(int s, int head, int i) {
    float first_column = 0, largest = 0;
    for (int j = 0; j < KEYS; j++) {
        int kv_head = head / (HEADS / KV_HEADS), at = ((s * KEYS + j) * KV_HEADS + kv_head) * WIDTH;
        first_column += rows[s][head][i][j] * memory.v[at];
        largest = fmaxf(largest, rows[s][head][i][j]);
        totals[s][kv_head][j] -= rows[s][head][i][j];
    }
    int of_out = ((s * QUERIES + i) * HEADS + head) * WIDTH,
        of_lse = (s * HEADS + head) * QUERIES + i;
    assert_true(fabsf(first_column - memory.out[of_out]) < 1e-5F);
    assert_true(fabsf(logf(largest) + memory.lse[of_lse] - memory.dlse[of_lse]) < 1e-5F);
}

static void assert_consistent(const cattn_where *where) {
    cattn_attention p = small_problem();
    cattn_weights w = all_weights();
    p.causal = true;
    p.k_lengths = INTEGERS(KEYS, KEYS - 1);
    p.row_max = p.lse;
    p.row_max.data = memory.dlse;
    Snapshot after_forward = result_of(p, where);
    p.v.data = p.out.data = NULL;
    assert_int_equal(cattn_weigh(&p, &w, where), CATTN_OK);
    assert_memory_is(after_forward);
    for (int s = 0; s < SEQUENCES; s++) {
        for (int head = 0; head < HEADS; head++)
            for (int i = 0; i < QUERIES; i++)
                assert_row(s, head, i);
        for (int j = 0; j < KV_HEADS * KEYS; j++)
            assert_true(fabsf(totals[s][j / KEYS][j % KEYS]) < 1e-6F);
    }
}

TEST(the_weights_give_the_output_the_totals_and_the_row_maximum) {
    assert_consistent(&on_reference);
    assert_consistent(&on_cpu);
}

TEST(without_queries_every_total_is_zero) {
    cattn_attention p = small_problem();
    cattn_weights w = all_weights();
    p.q.shape[1] = p.out.shape[1] = p.lse.shape[2] = w.rows.shape[2] = 0;
    assert_int_equal(cattn_weigh(&p, &w, NULL), CATTN_OK);
    static const float zeros[sizeof totals / sizeof(float)];
    assert_memory_equal(totals, zeros, sizeof totals);
}

#define assert_spoilt(change, text)                                                                \
    do {                                                                                           \
        cattn_attention p = small_problem();                                                       \
        cattn_weights w = all_weights();                                                           \
        change;                                                                                    \
        assert_refused(cattn_weigh(&p, &w, NULL), CATTN_INVALID, text);                            \
        assert_true(isnan(totals[0][0][0]) && isnan(rows[0][0][0][0]));                            \
    } while (0)

TEST(wrong_requests_are_named_and_nothing_is_written) {
    assert_spoilt(p.lse = (cattn_tensor){0}, "lse is absent");
    assert_spoilt(w.key_totals.shape[1] = HEADS, "key_totals has shape");
    assert_spoilt(w.rows.shape[3]--, "rows has shape");
    assert_spoilt(w.rows.dtype = CATTN_BF16, "rows is bf16");
    assert_spoilt(w.first_query = 1, "first_query is 1");
    assert_spoilt(w.first_query = -1, "first_query is -1");
    assert_spoilt(w.key_totals.data = rows, "key_totals overlaps rows");
    assert_spoilt(w.key_totals.data = memory.lse, "key_totals overlaps lse");
    assert_spoilt(p.k_lengths = INTEGERS(KEYS + 1, 0), "k_lengths[0]");
}

TEST(a_wrong_row_max_is_named) {
    cattn_attention p = small_problem();
    p.row_max = p.lse;
    assert_refused(cattn_forward(&p, NULL), CATTN_INVALID, "lse overlaps row_max");
    p.row_max = p.out;
    assert_refused(cattn_forward(&p, NULL), CATTN_INVALID, "row_max has shape");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_weights_give_the_output_the_totals_and_the_row_maximum),
        cmocka_unit_test(without_queries_every_total_is_zero),
        cmocka_unit_test(wrong_requests_are_named_and_nothing_is_written),
        cmocka_unit_test(a_wrong_row_max_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
