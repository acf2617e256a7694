/* What score and mask functions mean, by values that are known apart from the library. */
#include "host_tensors.h"
#include "random_function.h"

#include "ref/functions.h"

static Draft draft;

static void *allocate_bytes(size_t bytes) {
    return allocate((int64_t)bytes);
}

static Draft *new_draft(void) {
    draft = (Draft){.between = random_between, .allocate = allocate_bytes};
    return &draft;
}

static cattn_attention random_problem(int64_t batch, int64_t queries, int64_t keys, int64_t heads) {
    cattn_attention p = {.size = sizeof p,
                         .q = randomized(new_tensor(CATTN_F32, batch, queries, heads, 4))};
    p.k = randomized(new_tensor(CATTN_F32, batch, keys, heads, 4));
    p.v = randomized(new_like(&p.k, CATTN_F32));
    p.out = new_like(&p.q, CATTN_F32);
    p.lse = new_tensor(CATTN_F32, batch, heads, queries, 1);
    return p;
}

static cattn_attention attended(cattn_attention p, const cattn_where *where) {
    p.out = new_like(&p.out, CATTN_F32);
    p.lse = new_like(&p.lse, CATTN_F32);
    assert_succeeds(cattn_forward(&p, where));
    return p;
}

/* Over one key a query's LSE is its score, so this gives the draft's result for each of `scores`.
 */
static const float *results_for(const float *scores, int64_t count, const cattn_where *where) {
    cattn_tensor one = cattn_dense(&(float){1}, CATTN_F32, 1, 1, 1, 1);
    cattn_attention p = {.size = sizeof p, .k = one, .v = one, .score_mod = &draft.function};
    p.q = p.out = cattn_dense(scores, CATTN_F32, 1, count, 1, 1);
    p.lse = cattn_dense(NULL, CATTN_F32, 1, 1, count, 1);
    return attended(p, where).lse.data;
}

static void assert_gives(float expected) {
    for (int host = 0; host < HOSTS; host++) {
        float got = *results_for(&(float){0}, 1, hosts[host]);
        if (got != expected && !(isnan(got) && isnan(expected)))
            fail_msg("back end %d gives %g, not %g", hosts[host]->backend, got, expected);
    }
    free_all();
}

TEST(ints_wrap_and_divide_as_in_python) {
    static const int32_t rows[][4] = {{CATTN_OP_ADD, INT32_MAX, 1, INT32_MIN},
                                      {CATTN_OP_SUB, 3, 5, -2},
                                      {CATTN_OP_MUL, 65536, 65537, 65536},
                                      {CATTN_OP_MIN, -3, 2, -3},
                                      {CATTN_OP_MAX, -3, 2, 2},
                                      {CATTN_OP_NEG, INT32_MIN, 0, INT32_MIN},
                                      {CATTN_OP_ABS, -7, 0, 7},
                                      {CATTN_OP_AND, 12, 10, 8},
                                      {CATTN_OP_OR, 12, 10, 14},
                                      {CATTN_OP_XOR, 12, 10, 6},
                                      {CATTN_OP_NOT, 5, 0, -6},
                                      {CATTN_OP_FLOOR_DIV, -7, 2, -4},
                                      {CATTN_OP_FLOOR_DIV, 7, -2, -4},
                                      {CATTN_OP_FLOOR_DIV, -8, -2, 4},
                                      {CATTN_OP_FLOOR_DIV, 7, 0, 0},
                                      {CATTN_OP_FLOOR_DIV, INT32_MIN, -1, INT32_MIN},
                                      {CATTN_OP_FLOOR_DIV, INT32_MAX - 1, INT32_MAX, 0},
                                      {CATTN_OP_MOD, -7, 3, 2},
                                      {CATTN_OP_MOD, 7, -3, -2},
                                      {CATTN_OP_MOD, 7, 0, 0},
                                      {CATTN_OP_MOD, INT32_MIN, -1, 0},
                                      {CATTN_OP_SHIFT_LEFT, 3, 31, INT32_MIN},
                                      {CATTN_OP_SHIFT_LEFT, 3, 32, 0},
                                      {CATTN_OP_SHIFT_LEFT, 3, -1, 0},
                                      {CATTN_OP_SHIFT_RIGHT, -9, 1, -5},
                                      {CATTN_OP_SHIFT_RIGHT, -9, 64, -1},
                                      {CATTN_OP_SHIFT_RIGHT, 9, -32, 0}};
    for (size_t i = 0; i < COUNT(rows); i++) {
        Draft *d = new_draft();
        int32_t result = apply(d, rows[i][0], an_int(d, rows[i][1]), an_int(d, rows[i][2]));
        OP(d, TO_FLOAT, OP(d, SUB, result, an_int(d, rows[i][3])));
        assert_gives(0);
    }
}

TEST(floats_keep_to_the_rules_at_their_edges) {
    static const struct {
        int32_t opcode;
        float a, b, result;
    } rows[] = {{CATTN_OP_MIN, NAN, 1, NAN},
                {CATTN_OP_MIN, 1, NAN, NAN},
                {CATTN_OP_MAX, NAN, 1, NAN},
                {CATTN_OP_MAX, 1, NAN, NAN},
                {CATTN_OP_DIV, -1, 0, -INFINITY},
                {CATTN_OP_FLOOR, -2.5F, 0, -3},
                {CATTN_OP_FLOOR, -3e10F, 0, -3e10F},
                {CATTN_OP_POW, -2, 3, -8},
                {CATTN_OP_POW, -2, 2, 4},
                {CATTN_OP_POW, -2, 0.5F, NAN},
                {CATTN_OP_POW, 0, 0, 1},
                {CATTN_OP_POW, 0, 2, 0},
                {CATTN_OP_SQRT, -1, 0, NAN},
                {CATTN_OP_EXP, -INFINITY, 0, 0},
                {CATTN_OP_EXP2, 10, 0, 1024},
                {CATTN_OP_LOG, 0, 0, -INFINITY},
                {CATTN_OP_LOG, -1, 0, NAN},
                {CATTN_OP_LOG2, 0x1p-140F, 0, -140},
                {CATTN_OP_TANH, -INFINITY, 0, -1},
                {CATTN_OP_SIN, INFINITY, 0, NAN},
                {CATTN_OP_TO_INT, -2.9F, 0, -2},
                {CATTN_OP_TO_INT, NAN, 0, 0},
                {CATTN_OP_TO_INT, 1e20F, 0, 0x1p31F},
                {CATTN_OP_TO_INT, -INFINITY, 0, -0x1p31F},
                {CATTN_OP_LESS, 1, 1, 0},
                {CATTN_OP_LESS_EQUAL, 1, 1, 1},
                {CATTN_OP_EQUAL, NAN, NAN, 0},
                {CATTN_OP_NOT_EQUAL, NAN, NAN, 1}};
    for (size_t i = 0; i < COUNT(rows); i++) {
        Draft *d = new_draft();
        int32_t result = apply(d, rows[i].opcode, a_float(d, rows[i].a), a_float(d, rows[i].b));
        if (rows[i].opcode == CATTN_OP_TO_INT || is_comparison(rows[i].opcode))
            OP(d, TO_FLOAT, result);
        assert_gives(rows[i].result);
    }
}

static double cube(double x) {
    return x * x * x;
}

/* The error is relative, but for a result below `least_size`. */
TEST(the_transcendental_functions_are_accurate) {
    static const struct {
        int32_t opcode;
        double (*exact)(double);
        float least, most, least_size, tolerance;
    } rows[] = {
        {CATTN_OP_EXP, exp, -20, 20, 0, 2e-6F},   {CATTN_OP_EXP2, exp2, -120, 120, 0, 3e-7F},
        {CATTN_OP_LOG, log, 1e-3F, 3, 0, 4e-7F},  {CATTN_OP_LOG2, log2, 1, 1e30F, 0, 4e-7F},
        {CATTN_OP_TANH, tanh, -10, 10, 0, 4e-7F}, {CATTN_OP_SQRT, sqrt, 0, 100, 0, 1e-7F},
        {CATTN_OP_SIN, sin, -1, 1, 0, 3e-7F},     {CATTN_OP_SIN, sin, -3e6F, 3e6F, 1, 3e-7F},
        {CATTN_OP_COS, cos, -100, 100, 1, 3e-7F}, {CATTN_OP_POW, cube, -30, 30, 0, 2e-6F}};
    enum { POINTS = 4001 };
    for (size_t r = 0; r < COUNT(rows); r++) {
        Draft *d = new_draft();
        apply(d, rows[r].opcode, ARGUMENT(d, SCORE), a_float(d, 3));
        float x[POINTS];
        for (int i = 0; i < POINTS; i++)
            x[i] = rows[r].least + (rows[r].most - rows[r].least) * (float)i / (POINTS - 1);
        for (int host = 0; host < HOSTS; host++) {
            const float *y = results_for(x, POINTS, hosts[host]);
            for (int i = 0; i < POINTS; i++) {
                double exact = rows[r].exact(x[i]);
                if (!(fabs(y[i] - exact) <=
                      rows[r].tolerance * fmax(fabs(exact), rows[r].least_size)))
                    fail_msg("opcode %d gives %.9g at %.9g, not %.9g", rows[r].opcode, y[i], x[i],
                             exact);
            }
        }
        free_all();
    }
}

TEST(an_index_counts_from_the_end_and_is_then_clamped) {
    static int64_t table[2][3] = {{10, 11, 12}, {20, 21, (1LL << 32) + 22}};
    static const int32_t rows[][3] = {{0, 1, 21}, {1, 0, 10},  {-1, -1, 12},
                                      {0, 2, 22}, {5, -4, 10}, {INT32_MIN, INT32_MAX, 22}};
    cattn_captured upside_down = {table[1], CATTN_I64, 2, {2, 3}, {-3, 1}};
    for (size_t i = 0; i < COUNT(rows); i++) {
        Draft *d = new_draft();
        OP(d, TO_FLOAT,
           READ(d, capture(d, upside_down), an_int(d, rows[i][0]), an_int(d, rows[i][1])));
        assert_gives((float)rows[i][2]);
    }
}

/* A mask leaves key 2 alone, so the LSE spells out the other three arguments. */
static void assert_arguments(cattn_attention p, int32_t first_query) {
    Draft mask = {0}, *d = new_draft();
    OP(&mask, EQUAL, ARGUMENT(&mask, KEY), an_int(&mask, 2));
    int32_t digits = OP(d, ADD, OP(d, MUL, ARGUMENT(d, BATCH), an_int(d, 10)), ARGUMENT(d, HEAD));
    OP(d, TO_FLOAT, OP(d, ADD, OP(d, MUL, digits, an_int(d, 100)), ARGUMENT(d, QUERY)));
    p.score_mod = &d->function;
    p.mask_mod = &mask.function;
    for (int host = 0; host < HOSTS; host++) {
        cattn_tensor lse = attended(p, hosts[host]).lse;
        FOR_EACH (at, &lse) {
            int64_t i = at[2] - (p.q_starts ? p.q_starts[at[0]] : 0);
            float expected = (float)(1000 * at[0] + 100 * at[1] + first_query + i);
            assert_true(get(&lse, at) == (i < 0 ? -INFINITY : expected));
        }
    }
}

TEST(the_query_counts_from_its_position_if_that_is_given_or_there_is_a_cache) {
    cattn_attention p = random_problem(2, 5, 12, 4);
    p.k.shape[HEAD] = p.v.shape[HEAD] = 2;
    assert_arguments(p, 0);
    p.has_cache = true;
    assert_arguments(p, 7);
    p.query_position = 40;
    assert_arguments(p, 40);
    p.q_starts = INTEGERS(0, 3);
    assert_arguments(p, 40);
    free_all();
}

/* ---- Derivatives ----------------------------------------------------------------------------- */

static float direction_of(int64_t element) {
    return (float)(element % 3 - 1);
}

/* Moves the score by `step`, and each wanted element by that times its direction. */
static double moved_result(Program *program, double arguments[5], double step) {
    static Evaluation values;
    for (int32_t t = 0; t < program->captured_count; t++)
        for (int64_t e = 0; program->wanted >> t & 1 && e < count_elements(&program->captured[t]);
             e++)
            ((float *)program->captured[t].data)[e] += (float)step * direction_of(e);
    arguments[0] += step;
    return cattn_reference_evaluate(program, arguments, &values);
}

TEST(the_derivative_is_the_slope_of_the_function) {
    static Program program;
    static Evaluation values;
    const double step = 0x1p-16;
    int terms = 0;
    for (int round = 0; round < 3000; round++) {
        Draft *d = new_draft();
        cattn_tensor table = randomized(new_tensor(CATTN_F32, 1, 3, 5, 7));
        for (int32_t t = 0; t < 4; t++)
            capture(d, contiguous(converted(&table, CATTN_F32).data, CATTN_F32, t,
                                  table.shape + 4 - t));
        random_score_mod(d);
        memcpy(program.captured, d->captured, sizeof program.captured);
        program.captured_count = (int32_t)d->function.captured_count;
        program.wanted = (uint32_t)random_between(0, 15);
        cattn_lower_function(&d->function, true, &program);

        double arguments[] = {(double)random_between(-99, 99) / 32 + 0.01, 1, 2, round % 7,
                              round % 5};
        if (cattn_reference_evaluate(&program, arguments, &values) != -INFINITY) {
            double slope = values.of[program.slope];
            for (int32_t t = 0; t < program.term_count; t++, terms++)
                slope += values.of[program.terms[t].factor] *
                         direction_of((int64_t)values.of[program.terms[t].element]);
            double before = moved_result(&program, arguments, -step);
            double difference = (moved_result(&program, arguments, 2 * step) - before) / (2 * step);
            if (!(fabs(slope - difference) <= 1e-5 * (1 + fabs(slope))))
                fail_msg("round %d has a slope of %.9g, not %.9g", round, slope, difference);
        }
        free_all();
    }
    assert_true(terms > 500);
}

typedef struct Both {
    cattn_attention p;
    cattn_gradients g;
    float dweight;
} Both;

static Both both_passes(cattn_attention p, const cattn_where *where) {
    Both both = {attended(p, where), {.size = sizeof both.g, .dout = p.q}, NAN};
    cattn_captured dweight = {.data = &both.dweight, .dtype = CATTN_F32};
    both.g.dq = new_like(&p.q, CATTN_F32);
    both.g.dk = new_like(&p.k, CATTN_F32);
    both.g.dv = new_like(&p.v, CATTN_F32);
    both.g.dcaptured = &dweight;
    assert_succeeds(cattn_backward(&both.p, &both.g, where));
    both.g.dcaptured = NULL;
    return both;
}

static void assert_same_results(const Both *got, const Both *expected) {
    assert_close("out", &got->p.out, &expected->p.out, 2e-5F);
    assert_close("dq", &got->g.dq, &expected->g.dq, 2e-5F);
    assert_close("dk", &got->g.dk, &expected->g.dk, 2e-5F);
    assert_close("dv", &got->g.dv, &expected->g.dv, 2e-5F);
    assert_true(fabsf(got->dweight - expected->dweight) <= 1e-4F * fabsf(expected->dweight));
}

/* score * weight * sqrt(query - key) is NaN above the diagonal, and so is its derivative. */
TEST(nothing_leaks_from_a_hidden_pair) {
    static float weight = 0.125F;
    Draft mask = {0}, *d = new_draft();
    int32_t distance = OP(d, TO_FLOAT, OP(d, SUB, ARGUMENT(d, QUERY), ARGUMENT(d, KEY)));
    int32_t read = READ(d, capture(d, (cattn_captured){.data = &weight, .dtype = CATTN_F32}), 0);
    int32_t result = OP(d, MUL, OP(d, MUL, ARGUMENT(d, SCORE), read), OP(d, SQRT, distance));
    cattn_function unguarded = d->function;
    OP(d, WHERE, OP(d, LESS, distance, a_float(d, 0)), a_float(d, -INFINITY), result);
    OP(&mask, LESS_EQUAL, ARGUMENT(&mask, KEY), ARGUMENT(&mask, QUERY));

    cattn_attention causal = random_problem(1, 70, 70, 2);
    causal.score_mod = &unguarded;
    cattn_attention masked = causal, guarded = causal;
    causal.causal = true;
    masked.mask_mod = &mask.function;
    guarded.score_mod = &d->function;
    masked.bias = guarded.bias = new_tensor(CATTN_F32, 1, 1, 70, 70);
    FOR_EACH (at, &masked.bias)
        set(&masked.bias, at, at[3] > at[2] ? NAN : 0);

    Both expected = both_passes(causal, &on_reference);
    assert_true(isfinite(expected.dweight) && expected.dweight != 0);
    const cattn_attention problems[] = {causal, masked, guarded};
    for (size_t i = 0; i < HOSTS * COUNT(problems); i++) {
        Both got = both_passes(problems[i / HOSTS], hosts[i % HOSTS]);
        assert_same_results(&got, &expected);
    }
    free_all();
}

static float half = 0.5F;

/* sqrt(half * score) */
static int32_t root_of_score(Draft *d) {
    int32_t read = READ(d, capture(d, (cattn_captured){.data = &half, .dtype = CATTN_F32}), 0);
    return OP(d, SQRT, OP(d, MUL, read, ARGUMENT(d, SCORE)));
}

static void assert_finite_and_alike(cattn_attention p) {
    p.score_mod = &draft.function;
    Both got = both_passes(p, &on_cpu), expected = both_passes(p, &on_reference);
    assert_true(isfinite(expected.dweight));
    FOR_EACH (at, &p.k)
        assert_true(isfinite(get(&expected.g.dk, at)));
    assert_same_results(&got, &expected);
    free_all();
}

TEST(the_side_not_chosen_may_be_nan) {
    Draft *d = new_draft();
    int32_t root = root_of_score(d), score = ARGUMENT(d, SCORE);
    OP(d, WHERE, OP(d, LESS, a_float(d, 0), score), root, score);
    assert_finite_and_alike(random_problem(1, 21, 30, 1));
}

/* The backward pass reads such a query as zeros, where this function has no slope. */
TEST(nothing_leaks_from_a_query_that_sees_no_key) {
    Draft *d = new_draft();
    int32_t root = root_of_score(d);
    OP(d, WHERE, OP(d, LESS, ARGUMENT(d, SCORE), a_float(d, 0)), a_float(d, -INFINITY), root);
    cattn_attention p = random_problem(1, 21, 30, 1);
    FOR_EACH (at, &p.k)
        set(&p.k, at, 2 + get(&p.k, at));
    FOR_EACH (at, &p.q)
        set(&p.q, at, (at[TOKEN] == 3 ? -2.0F : 2.0F) + get(&p.q, at));
    assert_finite_and_alike(p);
}

/* No operation has a longer derivative than a power whose adjoint may be 0. */
TEST(the_largest_function_has_room_for_its_derivative) {
    static float weight = 1.0625F;
    Draft *d = new_draft();
    int32_t read = READ(d, capture(d, (cattn_captured){.data = &weight, .dtype = CATTN_F32}), 0);
    int32_t x = OP(d, ADD, OP(d, COS, ARGUMENT(d, SCORE)), read), y = OP(d, TANH, x);
    while (d->size < CATTN_MAX_OPERATIONS - 1)
        x = OP(d, POW, y, x);
    OP(d, MAX, x, x);
    cattn_attention p = random_problem(1, 3, 20, 1);
    p.score_mod = &d->function;
    Both got = both_passes(p, &on_cpu), expected = both_passes(p, &on_reference);
    assert_same_results(&got, &expected);
    free_all();
}

/* ---- Summaries ------------------------------------------------------------------------------- */

static void summarize(cattn_attention *p) {
    assert_succeeds(cattn_plan_mask_mod_summary(p, NULL, &p->mask_mod_summary_bytes));
    void *summary = allocate((int64_t)p->mask_mod_summary_bytes);
    assert_succeeds(cattn_summarize_mask_mod(p, summary, p->mask_mod_summary_bytes, NULL));
    p->mask_mod_summary = summary;
}

static const cattn_function *same_document(int32_t *documents, int64_t tokens, int32_t length) {
    for (int32_t i = 0; i < tokens; i++)
        documents[i] = i / length;
    Draft *d = new_draft();
    capture(d, contiguous(documents, CATTN_I32, 1, &tokens));
    OP(d, EQUAL, READ(d, 0, ARGUMENT(d, QUERY)), READ(d, 0, ARGUMENT(d, KEY)));
    return &d->function;
}

/* The documents end where cells and tiles do at every level. So once there is a summary, nothing
 * reads their numbers, and no query touches another document's values. */
TEST(hidden_tiles_are_skipped_and_full_ones_are_not_evaluated) {
    enum { LENGTH = 192, TOKENS = 2 * LENGTH };
    int32_t documents[TOKENS];
    cattn_attention p = random_problem(2, TOKENS, TOKENS, 2),
                    one = random_problem(1, TOKENS, TOKENS, 1);
    p.mask_mod = one.mask_mod = same_document(documents, TOKENS, LENGTH);
    FOR_EACH (at, &p.v)
        if (at[TOKEN] >= LENGTH)
            set(&p.v, at, NAN);
    cattn_tensor expected = attended(p, &on_reference).out, got = attended(p, &on_cpu).out;
    assert_close("out", &got, &expected, 1e-5F);

    summarize(&one); /* it serves any batch and heads, since the function ignores those */
    p.mask_mod_summary = one.mask_mod_summary;
    p.mask_mod_summary_bytes = one.mask_mod_summary_bytes;
    same_document(documents, TOKENS, 1);
    got = attended(p, &on_cpu).out;
    assert_close("out", &got, &expected, 1e-5F);
    free_all();
}

TEST(a_long_summary_has_a_byte_for_each_cell_and_needs_no_tensors) {
    enum { TOKENS = 131072, CELLS = TOKENS / 64 };
    cattn_tensor none = cattn_dense(NULL, CATTN_BF16, 1, TOKENS, 16, 128);
    cattn_attention p = {.size = sizeof p, .q = none, .k = none, .v = none, .out = none};
    p.mask_mod = same_document(new_integers(TOKENS), TOKENS, 1024);
    summarize(&p);
    assert_int_equal(p.mask_mod_summary_bytes, CELLS * CELLS);
    int64_t wrong = 0;
    for (int32_t i = 0; i < CELLS * CELLS; i++)
        wrong += ((const uint8_t *)p.mask_mod_summary)[i] != (i / CELLS / 16 == i % CELLS / 16);
    assert_int_equal(wrong, 0);
    free_all();
}

TEST(invariant_decoding_has_the_bits_of_the_prefill) {
    enum { TOKENS = 230 };
    for (int round = 0; round < 20; round++) {
        Draft mask = *new_draft();
        cattn_attention p = random_problem(1, TOKENS, TOKENS, 2);
        p.k.shape[HEAD] = p.v.shape[HEAD] = 1 + round % 2;
        p.score_mod = random_score_mod(&draft);
        p.mask_mod = random_mask_mod(&mask);
        p.causal = p.invariant = true;
        cattn_tensor prefill = attended(p, &on_cpu).out;
        int32_t keys = (int32_t)random_between(1, TOKENS);
        p.q.data = row_at(&p.q, 0, keys - 1, 0);
        p.q.shape[TOKEN] = p.out.shape[TOKEN] = p.lse.shape[2] = 1;
        p.has_cache = true;
        p.k_lengths = &keys;
        assert_memory_equal(attended(p, &on_cpu).out.data, row_at(&prefill, 0, keys - 1, 0),
                            sizeof(float[2][4]));
        free_all();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ints_wrap_and_divide_as_in_python),
        cmocka_unit_test(floats_keep_to_the_rules_at_their_edges),
        cmocka_unit_test(the_transcendental_functions_are_accurate),
        cmocka_unit_test(an_index_counts_from_the_end_and_is_then_clamped),
        cmocka_unit_test(the_query_counts_from_its_position_if_that_is_given_or_there_is_a_cache),
        cmocka_unit_test(the_derivative_is_the_slope_of_the_function),
        cmocka_unit_test(nothing_leaks_from_a_hidden_pair),
        cmocka_unit_test(the_side_not_chosen_may_be_nan),
        cmocka_unit_test(nothing_leaks_from_a_query_that_sees_no_key),
        cmocka_unit_test(the_largest_function_has_room_for_its_derivative),
        cmocka_unit_test(hidden_tiles_are_skipped_and_full_ones_are_not_evaluated),
        cmocka_unit_test(a_long_summary_has_a_byte_for_each_cell_and_needs_no_tensors),
        cmocka_unit_test(invariant_decoding_has_the_bits_of_the_prefill),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
