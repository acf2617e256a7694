/* Left padding in both passes, against each sequence on its own. The padding holds NaN. */
#include "host_tensors.h"

enum { SEQUENCES = 3, TOKENS = 70, HEADS = 2, WIDTH = 8 };

typedef struct Side {
    int32_t offsets[SEQUENCES + 1], lengths[SEQUENCES], starts[SEQUENCES];
    bool is_packed;
} Side;

static Side random_side(void) {
    Side side = {.is_packed = SOMETIMES};
    for (int32_t s = 0; s < SEQUENCES; s++) {
        side.offsets[s + 1] = (s + 1) * TOKENS;
        side.lengths[s] = SOMETIMES ? TOKENS : (int32_t)random_between(0, TOKENS);
        side.starts[s] = (int32_t)random_between(0, side.lengths[s]);
    }
    return side;
}

/* The tokens that sequence s uses, which lie along this axis. */
static cattn_tensor own_part(cattn_tensor tensor, int axis, const Side *side, int32_t s) {
    int64_t first = side->starts[s] + (side->is_packed ? side->offsets[s] : 0);
    int64_t index = first * tensor.stride[axis] + (side->is_packed ? 0 : s * tensor.stride[BATCH]);
    tensor.data = (float *)tensor.data + index;
    tensor.shape[BATCH] = 1;
    tensor.shape[axis] = side->lengths[s] - side->starts[s];
    return tensor;
}

static cattn_tensor new_rows(const Side *side, int64_t heads) {
    return side->is_packed ? new_tensor(CATTN_F32, 1, SEQUENCES * TOKENS, heads, WIDTH)
                           : new_tensor(CATTN_F32, SEQUENCES, TOKENS, heads, WIDTH);
}

static cattn_tensor random_rows(const Side *side, int64_t heads) {
    cattn_tensor rows = new_rows(side, heads);
    for (int32_t s = 0; s < SEQUENCES; s++)
        randomized(own_part(rows, TOKEN, side, s));
    return rows;
}

static cattn_tensor filled(cattn_tensor tensor, float value) {
    FOR_EACH (at, &tensor)
        set(&tensor, at, value);
    return tensor;
}

typedef struct Passes {
    cattn_attention problem;
    cattn_gradients gradients;
} Passes;

static void run(const Passes *passes, const cattn_where *where) {
    assert_succeeds(cattn_forward(&passes->problem, where));
    assert_succeeds(cattn_backward(&passes->problem, &passes->gradients, where));
}

static void new_results(Passes *passes) {
    cattn_attention *p = &passes->problem;
    p->out = new_like(&p->q, CATTN_F32);
    p->lse = new_tensor(CATTN_F32, p->q.shape[BATCH], HEADS, p->q.shape[TOKEN], 1);
    passes->gradients.dq = new_like(&p->q, CATTN_F32);
    passes->gradients.dk = new_like(&p->k, CATTN_F32);
    passes->gradients.dv = new_like(&p->v, CATTN_F32);
}

static void run_one_by_one(Passes *all, const Side *queries, const Side *keys) {
    new_results(all);
    const cattn_attention *p = &all->problem;
    const cattn_gradients *g = &all->gradients;
    filled(p->out, 0), filled(p->lse, -INFINITY), filled(g->dq, 0), filled(g->dk, 0),
        filled(g->dv, 0);
    for (int32_t s = 0; s < SEQUENCES; s++) {
        Passes one = {{.size = sizeof *p,
                       .q = own_part(p->q, TOKEN, queries, s),
                       .k = own_part(p->k, TOKEN, keys, s),
                       .v = own_part(p->v, TOKEN, keys, s),
                       .out = own_part(p->out, TOKEN, queries, s),
                       .lse = own_part(p->lse, 2, queries, s),
                       .causal = p->causal,
                       .has_query_position = p->has_query_position,
                       .window_left = p->window_left},
                      {.size = sizeof *g,
                       .dout = own_part(g->dout, TOKEN, queries, s),
                       .dq = own_part(g->dq, TOKEN, queries, s),
                       .dk = own_part(g->dk, TOKEN, keys, s),
                       .dv = own_part(g->dv, TOKEN, keys, s)}};
        run(&one, &on_reference);
    }
}

TEST(padding_has_no_effect_and_gets_zeros) {
    for (int trial = 0; trial < 40; trial++) {
        Side queries = random_side(), keys = random_side();
        Passes got = {{.size = sizeof got.problem,
                       .sequences = SEQUENCES,
                       .q_offsets = queries.is_packed ? queries.offsets : NULL,
                       .k_offsets = keys.is_packed ? keys.offsets : NULL,
                       .q_lengths = queries.lengths,
                       .k_lengths = keys.lengths,
                       .q_starts = queries.starts,
                       .k_starts = keys.starts},
                      {.size = sizeof got.gradients}};
        got.problem.q = random_rows(&queries, HEADS);
        got.problem.k = random_rows(&keys, 1);
        got.problem.v = random_rows(&keys, 1);
        got.problem.causal = !SOMETIMES;
        got.problem.has_query_position = SOMETIMES;
        got.problem.window_left = ONE_OF(0, 0, 9);
        got.gradients.dout = random_rows(&queries, HEADS);
        Passes expected = got;
        run_one_by_one(&expected, &queries, &keys);
        for (size_t host = 0; host < HOSTS; host++) {
            new_results(&got);
            run(&got, hosts[host]);
            assert_close("out", &got.problem.out, &expected.problem.out, 2e-6F);
            assert_close("lse", &got.problem.lse, &expected.problem.lse, 2e-6F);
            assert_close("dq", &got.gradients.dq, &expected.gradients.dq, 1e-5F);
            assert_close("dk", &got.gradients.dk, &expected.gradients.dk, 1e-5F);
            assert_close("dv", &got.gradients.dv, &expected.gradients.dv, 1e-5F);
        }
        free_all();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(padding_has_no_effect_and_gets_zeros)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
