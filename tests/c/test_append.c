/* Appends, against a cache that the test fills itself. Every number is a small multiple of a power
 * of two, so a rotation is exact, and the results must be equal. */
#include "random_cache.h"

enum { POSITIONS = 200 };

typedef struct Step {
    Batch batch;
    cattn_new_tokens tokens;
    int32_t *slots, *positions;
    cattn_tensor k_cache, v_cache, rotated_q; /* as they should be afterwards */
} Step;

static void choose_rotation(Step *step) {
    cattn_new_tokens *t = &step->tokens;
    const cattn_tensor *q = &step->batch.problem.q;
    int64_t pairs = SOMETIMES ? q->shape[DIM] / 2 : random_between(1, q->shape[DIM] / 2);
    t->cos = randomized(new_tensor(SOMETIMES ? CATTN_F32 : q->dtype, 1, POSITIONS, 1, pairs));
    t->sin = randomized(new_like(&t->cos, t->cos.dtype));
    t->rotary_column = random_between(0, q->shape[DIM] - 2 * pairs);
    t->interleaved = SOMETIMES;
    if (SOMETIMES)
        t->positions = step->positions = new_integers(q->shape[BATCH] * q->shape[TOKEN]);
    if (!SOMETIMES)
        t->rotated_q = SOMETIMES ? *q : in_any_order(new_like(q, q->dtype));
}

static Step random_step(void) {
    Step step = {.batch = random_batch(true), .tokens.size = sizeof step.tokens};
    const cattn_attention *p = &step.batch.problem;
    const int64_t *q = p->q.shape;
    step.tokens.k = randomized(
        in_any_order(new_tensor(p->q.dtype, q[BATCH], q[TOKEN], p->k.shape[HEAD], q[DIM])));
    if (!SOMETIMES)
        step.tokens.v = randomized(
            new_tensor(p->q.dtype, q[BATCH], q[TOKEN], p->k.shape[HEAD], p->v.shape[DIM]));
    if (SOMETIMES)
        step.tokens.slots = step.slots = new_integers(q[BATCH] * q[TOKEN]);
    if (!SOMETIMES)
        choose_rotation(&step);
    if (!p->k_lengths && (!step.slots || (is_given(&step.tokens.cos) && !step.positions))) {
        int32_t *full = new_integers(p->sequences);
        for (int32_t s = 0; s < p->sequences; s++)
            full[s] = step.batch.capacity;
        step.batch.problem.k_lengths = full;
    }
    step.k_cache = new_like(&p->k, p->k.dtype);
    step.v_cache = new_like(&p->v, p->v.dtype);
    step.rotated_q = converted(&p->q, p->q.dtype);
    return step;
}

static float rotated(const cattn_new_tokens *t, const cattn_tensor *tensor, const int64_t at[AXES],
                     int32_t position) {
    int64_t pairs = t->cos.shape[DIM], c = at[DIM] - t->rotary_column;
    if (c < 0 || c >= 2 * pairs)
        return get(tensor, at);
    int64_t pair = t->interleaved ? c / 2 : c % pairs, apart = t->interleaved ? 1 : pairs;
    int64_t side = (t->interleaved ? c % 2 : c / pairs) ? -1 : 1;
    float other = get(tensor, AT(at[BATCH], at[TOKEN], at[HEAD], at[DIM] + side * apart));
    return get(tensor, at) * get(&t->cos, AT(0, position, 0, pair)) -
           (float)side * other * get(&t->sin, AT(0, position, 0, pair));
}

static void expect_token(const Step *step, int32_t s, int32_t i, int32_t slot, int32_t position) {
    const cattn_attention *p = &step->batch.problem;
    const cattn_new_tokens *t = &step->tokens;
    Sequence own = step->batch.sequences[s];
    int64_t page = slot / p->k.shape[TOKEN], row = slot % p->k.shape[TOKEN];
    for (int64_t head = 0; head < p->q.shape[HEAD]; head++) {
        for (int64_t c = 0; c < p->q.shape[DIM]; c++) {
            const int64_t *at = AT(own.batch, own.first + i, head, c);
            set(&step->rotated_q, at, rotated(t, &p->q, at, position));
            if (slot >= 0 && head < p->k.shape[HEAD])
                set(&step->k_cache, AT(page, row, head, c),
                    rotated(t, &t->k, at, position) / scale_at(&p->k_scale, s, head));
        }
    }
    for (int64_t head = 0; slot >= 0 && head < t->v.shape[HEAD]; head++)
        for (int64_t c = 0; c < t->v.shape[DIM]; c++)
            set(&step->v_cache, AT(page, row, head, c),
                get(&t->v, AT(own.batch, own.first + i, head, c)) / scale_at(&p->v_scale, s, head));
}

/* Chooses the slots and positions, works out the results, and spoils the rest of the table. */
static void expect(Step *step) {
    Batch *b = &step->batch;
    const int64_t *cache = b->problem.k.shape;
    const int32_t *free_slots = shuffled((int32_t)(cache[BATCH] * cache[TOKEN]));
    bool *needed = none_needed(b);
    for (int32_t s = 0; s < b->problem.sequences; s++) {
        Sequence own = b->sequences[s];
        for (int32_t i = 0; i < own.queries; i++) {
            int64_t token = own.batch * b->problem.q.shape[TOKEN] + own.first + i;
            int32_t position = own.keys - own.queries + i, slot = slot_of(b, s, position);
            if (step->slots)
                slot = step->slots[token] = SOMETIMES ? -1 : *free_slots++;
            else
                needed[slot / cache[TOKEN]] = true;
            if (step->positions)
                position = step->positions[token] = (int32_t)random_between(0, POSITIONS - 1);
            expect_token(step, s, i, slot, position);
        }
    }
    spoil_table(b, needed);
}

static void compare_appends(const cattn_where *where) {
    for (int trial = 0; trial < 200; trial++) {
        Step step = random_step();
        const cattn_attention *p = &step.batch.problem;
        expect(&step);
        cattn_attention given = *p;
        if (!is_given(&step.tokens.v))
            given.v = (cattn_tensor){0};
        assert_succeeds(cattn_append(&given, &step.tokens, where));
        assert_close("k", &p->k, &step.k_cache, 0);
        assert_close("v", &p->v, &step.v_cache, 0);
        if (is_given(&step.tokens.rotated_q))
            assert_close("rotated_q", &step.tokens.rotated_q, &step.rotated_q, 0);
        free_all();
    }
}

TEST(the_reference_writes_the_new_rows_and_no_others) {
    compare_appends(&on_reference);
}

TEST(the_cpu_writes_the_new_rows_and_no_others) {
    compare_appends(&on_cpu);
}

TEST(slots_need_no_table_and_fp8_saturates) {
    const float k[] = {1, -3, 1e6F, -3e38F}, scale = 2;
    const uint8_t expected[] = {0x7e, 0xfe, 0, 0, 0, 0, 0, 0, 0, 0, 0x30, 0xbc};
    for (size_t host = 0; host < HOSTS; host++) {
        uint8_t cache[COUNT(expected)] = {0};
        cattn_attention p = {.size = sizeof p,
                             .k = cattn_dense(cache, CATTN_F8_E4M3, 3, 2, 1, 2),
                             .has_cache = true,
                             .k_scale = cattn_dense(&scale, CATTN_F32, 1, 1, 1, 1)};
        cattn_new_tokens tokens = {.size = sizeof tokens,
                                   .k = cattn_dense(k, CATTN_F32, 1, 2, 1, 2),
                                   .slots = INTEGERS(5, 0)};
        assert_succeeds(cattn_append(&p, &tokens, hosts[host]));
        assert_memory_equal(cache, expected, sizeof cache);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_writes_the_new_rows_and_no_others),
        cmocka_unit_test(the_cpu_writes_the_new_rows_and_no_others),
        cmocka_unit_test(slots_need_no_table_and_fp8_saturates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
