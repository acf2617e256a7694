/* Index arrays in int64, their check ahead of a GPU's call, and a step in one call. */
#include "harness.h"

#include <math.h>

enum { PAGES = 6, PAGE = 4, DIM = 8, SEQUENCES = 2, TOKENS = 3, POSITIONS = 9 };
#define WIDE(...) ((const int32_t *)(const int64_t[]){__VA_ARGS__})
#define EVERY_ARRAY (2 * CATTN_POSITIONS - 1)
#define ON_A_GPU ((const int32_t *)64) /* reading it would crash */

typedef struct Step {
    float k_cache[PAGES * PAGE * DIM], v_cache[PAGES * PAGE * DIM];
    float q[TOKENS * DIM], k[TOKENS * DIM], v[TOKENS * DIM], rotated[TOKENS * DIM];
    float out[TOKENS * DIM], cos[POSITIONS], sin[POSITIONS];
} Step;

static Step new_step(void) {
    Step step;
    for (size_t i = 0; i < sizeof step / sizeof(float); i++)
        ((float *)&step)[i] = sinf((float)(i * i));
    return step;
}

static cattn_tensor tokens_at(float *data) {
    return cattn_dense(data, CATTN_F32, 1, TOKENS, 1, DIM);
}

static void describe(Step *step, cattn_attention *problem, cattn_new_tokens *tokens) {
    static const int32_t offsets[] = {0, 1, 3}, lengths[] = {6, 3}, starts[] = {1, 0};
    static const int32_t table[] = {4, 1, 2, -1};
    *problem = (cattn_attention){.size = sizeof *problem,
                                 .q = tokens_at(step->q),
                                 .k = cattn_dense(step->k_cache, CATTN_F32, PAGES, PAGE, 1, DIM),
                                 .v = cattn_dense(step->v_cache, CATTN_F32, PAGES, PAGE, 1, DIM),
                                 .out = tokens_at(step->out),
                                 .sequences = SEQUENCES,
                                 .q_offsets = offsets,
                                 .k_lengths = lengths,
                                 .k_starts = starts,
                                 .causal = true,
                                 .has_cache = true,
                                 .page_table = table,
                                 .pages_per_sequence = 2,
                                 .new_tokens = tokens};
    *tokens = (cattn_new_tokens){.size = sizeof *tokens,
                                 .k = tokens_at(step->k),
                                 .v = tokens_at(step->v),
                                 .cos = cattn_dense(step->cos, CATTN_F32, 1, POSITIONS, 1, 1),
                                 .sin = cattn_dense(step->sin, CATTN_F32, 1, POSITIONS, 1, 1),
                                 .rotated_q = tokens_at(step->rotated)};
}

#define expect_error(call, words) assert_refused(call, CATTN_INVALID, words)

TEST(one_call_with_int64_gives_what_two_give_with_int32) {
    const cattn_backend backends[] = {CATTN_CPU, CATTN_REFERENCE};
    for (int trial = 0; trial < 4; trial++) {
        cattn_where where = {.size = sizeof where, .backend = backends[trial % 2]};
        cattn_attention problem;
        cattn_new_tokens tokens;
        Step apart = new_step(), together = apart;
        describe(&apart, &problem, &tokens);
        assert_int_equal(cattn_append(&problem, &tokens, &where), CATTN_OK);
        problem.q = tokens.rotated_q;
        problem.new_tokens = NULL;
        assert_int_equal(cattn_forward(&problem, &where), CATTN_OK);

        describe(&together, &problem, &tokens);
        const int32_t *slots = WIDE(5, 9, 10), *positions = WIDE(4, 1, 2);
        problem.q_offsets = WIDE(0, 1, 3);
        problem.q_lengths = WIDE(1, 2);
        problem.q_starts = WIDE(0, 0);
        problem.k_lengths = WIDE(6, 3);
        problem.k_starts = WIDE(1, 0);
        problem.page_table = WIDE(4, 1, 2, INT64_MAX);
        tokens.slots = trial / 2 ? slots : NULL;
        tokens.positions = trial / 2 ? positions : NULL;
        problem.int64_arrays = EVERY_ARRAY;
        assert_int_equal(cattn_forward(&problem, &where), CATTN_OK);
        assert_memory_equal(&together, &apart, sizeof apart);
    }
}

/* The call and the check both refuse it, and nothing is written. */
#define REFUSED(array, change, words)                                                              \
    do {                                                                                           \
        describe(&step, &problem, &tokens);                                                        \
        problem.int64_arrays = (array);                                                            \
        change;                                                                                    \
        expect_error(cattn_forward(&problem, NULL), words);                                        \
        expect_error(cattn_check_indices(&problem, NULL, EVERY_ARRAY), words);                     \
        assert_memory_equal(&step, &before, sizeof step);                                          \
    } while (0)

TEST(high_bits_count_and_a_refused_step_appends_nothing) {
    const int64_t high = (int64_t)1 << 32;
    cattn_attention problem;
    cattn_new_tokens tokens;
    Step before = new_step(), step = before;
    REFUSED(CATTN_Q_OFFSETS, problem.q_offsets = WIDE(0, 1, high + 3), "[2] is 4294967299");
    REFUSED(CATTN_Q_LENGTHS, problem.q_lengths = WIDE(1, high + 2), "[1] is 4294967298");
    REFUSED(CATTN_K_LENGTHS, problem.k_lengths = WIDE(6, 3 - high), "[1] is -4294967293");
    REFUSED(CATTN_K_LENGTHS, problem.k_lengths = WIDE(INT64_MIN, 3), "k_lengths[0]");
    REFUSED(CATTN_K_STARTS, problem.k_starts = WIDE(INT64_MAX, 0), "k_starts[0]");
    REFUSED(CATTN_PAGE_TABLE, problem.page_table = WIDE(4, high + 1, 2, 0), "page_table[0, 1]");
    REFUSED(CATTN_SLOTS, tokens.slots = WIDE(5, 9, high), "slots[2]");
    REFUSED(CATTN_POSITIONS, tokens.positions = WIDE(4, high, 2), "position 4294967296");
    REFUSED(0, problem.page_table = INTEGERS(PAGES, 1, 2, 0), "page_table[0, 0]"); /* only read */
    REFUSED(CATTN_K_LENGTHS, problem.k_lengths = WIDE(0, 6, 3) + 1, "aligned to 8");
    REFUSED(EVERY_ARRAY + 1, (void)0, "int64_arrays");
    REFUSED(0, tokens.k.shape[1] = tokens.v.shape[1] = 2, "q has shape");
}

TEST(the_check_judges_what_the_host_can_know) {
    cattn_attention problem;
    cattn_new_tokens tokens;
    Step step = new_step();
    describe(&step, &problem, &tokens);
    problem.page_table = problem.k_starts = ON_A_GPU;
    const uint64_t lengths = CATTN_Q_OFFSETS | CATTN_K_LENGTHS;
    assert_int_equal(cattn_check_indices(&problem, NULL, lengths), CATTN_OK);
    problem.k_lengths = INTEGERS(6, 1);
    expect_error(cattn_check_indices(&problem, &tokens, lengths), "k_lengths[1] is 1");
    problem.q_offsets = ON_A_GPU; /* the second sequence may now have one new token */
    assert_int_equal(cattn_check_indices(&problem, NULL, CATTN_K_LENGTHS), CATTN_OK);
    problem.k_lengths = INTEGERS(9, 1);
    expect_error(cattn_check_indices(&problem, NULL, CATTN_K_LENGTHS), "k_lengths[0] is 9");

    describe(&step, &problem, &tokens);
    problem.k_lengths = ON_A_GPU; /* so the table's last entry may be unused */
    const uint64_t others = EVERY_ARRAY - CATTN_K_LENGTHS;
    assert_int_equal(cattn_check_indices(&problem, NULL, others), CATTN_OK);
    tokens.positions = INTEGERS(0, 1, POSITIONS);
    expect_error(cattn_check_indices(&problem, NULL, others), "position 9");
    tokens.slots = ON_A_GPU; /* so that token may be skipped */
    assert_int_equal(cattn_check_indices(&problem, NULL, others - CATTN_SLOTS), CATTN_OK);
    tokens.slots = INTEGERS(-2, 0, -1);
    expect_error(cattn_check_indices(&problem, NULL, others), "slots[0] is -2");
}

TEST(an_infinity_enters_an_fp8_cache_as_nan) {
    const cattn_backend backends[] = {CATTN_CPU, CATTN_REFERENCE};
    for (int trial = 0; trial < 4; trial++) {
        float k[] = {INFINITY, -INFINITY, 3e38F, -1e6F}, scale = 1e-3F;
        uint8_t cache[4];
        cattn_attention problem = {.size = sizeof problem,
                                   .k = cattn_dense(cache, CATTN_F8_E4M3, 1, 1, 1, 4),
                                   .k_lengths = INTEGERS(1),
                                   .has_cache = true};
        if (trial / 2)
            problem.k_scale = cattn_dense(&scale, CATTN_F32, 1, 1, 1, 1);
        cattn_new_tokens tokens = {.size = sizeof tokens,
                                   .k = cattn_dense(k, CATTN_F32, 1, 1, 1, 4)};
        cattn_where where = {.size = sizeof where, .backend = backends[trial % 2]};
        assert_int_equal(cattn_append(&problem, &tokens, &where), CATTN_OK);
        assert_int_equal(cattn_convert(k, CATTN_F32, cache, CATTN_F8_E4M3, 4), CATTN_OK);
        assert_true(isnan(k[0]) && isnan(k[1]) && k[2] == 448 && k[3] == -448);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_call_with_int64_gives_what_two_give_with_int32),
        cmocka_unit_test(high_bits_count_and_a_refused_step_appends_nothing),
        cmocka_unit_test(the_check_judges_what_the_host_can_know),
        cmocka_unit_test(an_infinity_enters_an_fp8_cache_as_nan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
