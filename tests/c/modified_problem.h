/* Random problems with any mix of modifiers, and both passes over them at a chosen level. */
#ifndef CATTN_TESTS_MODIFIED_PROBLEM_H
#define CATTN_TESTS_MODIFIED_PROBLEM_H

#include "test_cpu.h"

#include "api/check.h"
#include "api/functions.h"
#include "cpu/backward.h"
#include "cpu/forward.h"

typedef struct Case {
    cattn_attention p;
    cattn_gradients g;
} Case;

/* What the functions below have allocated since the last release_all. */
static struct {
    void *blocks[256];
    size_t count;
} held;

static inline void *hold(size_t bytes) {
    void *block = malloc(bytes ? bytes : 1);
    if (!block || held.count == COUNT(held.blocks))
        abort();
    return held.blocks[held.count++] = memset(block, 0xff, bytes);
}

static inline void release_all(void) {
    while (held.count)
        free(held.blocks[--held.count]);
}

static inline bool one_in(int64_t n) {
    return random_between(1, n) == 1;
}

static inline cattn_dtype any_dtype(void) {
    return (cattn_dtype)random_between(CATTN_F32, CATTN_F16);
}

/* Full of NaN, or of true. The tensor must have no gaps. */
static inline cattn_tensor blank_like(cattn_tensor tensor) {
    if (is_given(&tensor))
        tensor.data = hold(bytes_of(tensor));
    return tensor;
}

static inline cattn_tensor random_like(cattn_tensor tensor, float least, float most) {
    tensor = blank_like(tensor);
    for (int64_t i = 0; i < elements_of(tensor); i++)
        store_element(tensor.data, tensor.dtype, i,
                      least + (most - least) * (float)random_between(0, 4000) / 4000);
    return tensor;
}

static inline Case plain_case(cattn_dtype dtype, int64_t batch, Sizes s) {
    cattn_tensor q = cattn_dense(NULL, dtype, batch, s.queries, s.heads, s.dim);
    cattn_tensor k = cattn_dense(NULL, dtype, batch, s.keys, s.kv_heads, s.dim);
    cattn_tensor v = cattn_dense(NULL, dtype, batch, s.keys, s.kv_heads, s.value_dim);
    cattn_tensor out = cattn_dense(NULL, CATTN_F32, batch, s.queries, s.heads, s.value_dim);
    cattn_tensor lse = cattn_dense(NULL, CATTN_F32, batch, s.heads, s.queries, 1), dout = out;
    dout.dtype = dtype;
    return (Case){{.size = sizeof(cattn_attention),
                   .q = random_like(q, -2, 2),
                   .k = random_like(k, -2, 2),
                   .v = random_like(v, -2, 2),
                   .out = out,
                   .lse = lse},
                  {.size = sizeof(cattn_gradients),
                   .dout = random_like(dout, -2, 2),
                   .dlse = random_like(lse, -2, 2),
                   .dq = q,
                   .dk = k,
                   .dv = v}};
}

static inline void *pair_at(const cattn_tensor *t, int64_t head, int64_t query, int64_t key) {
    int64_t index = head * t->shape[2] * t->shape[3] + query * t->stride[2] + key * t->stride[3];
    return (char *)t->data + index * element_bytes(t->dtype);
}

static inline void set_visible(const cattn_tensor *t, void *element, bool visible) {
    if (t->dtype == CATTN_BOOL)
        *(uint8_t *)element = visible ? (uint8_t[]){1, 1, 0x80, 0xff}[random_between(0, 3)] : 0;
    else
        store_element(element, t->dtype, 0, visible ? 0 : -INFINITY);
}

/* Patches of 64 by 64 that are hidden, full or mixed, or else a band that ignores those edges. The
 * mixed ones of a bias also hold ordinary numbers. `head` counts through the sequences too. */
static inline void draw_pattern(const cattn_tensor *t, int64_t head) {
    int64_t width = one_in(3) ? random_between(1, 150) : 0, kinds[8][8];
    for (int i = 0; i < 64; i++)
        kinds[i / 8][i % 8] = random_between(0, 3);
    for (int64_t i = 0; i < t->shape[2]; i++) {
        for (int64_t j = 0; j < t->shape[3]; j++) {
            int64_t kind = width ? llabs(i - j) < width : kinds[i / 64 % 8][j / 64 % 8];
            void *element = pair_at(t, head, i, j);
            set_visible(t, element, kind == 1 || (kind > 1 && !one_in(3)));
            if (kind == 3 && t->dtype != CATTN_BOOL)
                store_element(element, t->dtype, 0, (float)random_between(-2000, 2000) / 1000);
        }
    }
}

/* Any axis may be broadcast, and the last two may be transposed in memory. */
static inline cattn_tensor random_over_scores(cattn_dtype dtype, const int64_t whole[4]) {
    cattn_tensor t = cattn_dense(NULL, dtype, one_in(2) ? 1 : whole[0], one_in(2) ? 1 : whole[1],
                                 one_in(6) ? 1 : whole[2], one_in(10) ? 1 : whole[3]);
    if (one_in(5)) {
        t.stride[2] = 1;
        t.stride[3] = t.shape[2];
    }
    t = blank_like(t);
    for (int64_t head = 0; head < t.shape[0] * t.shape[1]; head++)
        draw_pattern(&t, head);
    return t;
}

static inline const int32_t *random_lengths(int64_t sequences, int64_t most) {
    int32_t *lengths = hold(sequences * sizeof *lengths);
    for (int64_t i = 0; i < sequences; i++)
        lengths[i] = (int32_t)(one_in(8) ? 0 : random_between(most / 4, most));
    return lengths;
}

/* Reads the same memory as one packed batch, whose sequences start where the dense ones did. */
static inline void pack_case(Case *c) {
    int64_t batch = c->p.q.shape[0], queries = c->p.q.shape[1], keys = c->p.k.shape[1];
    int32_t *offsets = hold(2 * (batch + 1) * sizeof *offsets);
    for (int64_t i = 0; i <= batch; i++) {
        offsets[i] = (int32_t)(i * queries);
        offsets[batch + 1 + i] = (int32_t)(i * keys);
    }
    c->p.sequences = batch;
    c->p.q_offsets = offsets;
    c->p.k_offsets = offsets + batch + 1;
    cattn_tensor *by_token[] = {&c->p.q,  &c->p.k,  &c->p.v,  &c->p.out, &c->g.dout,
                                &c->g.dq, &c->g.dk, &c->g.dv, NULL};
    for (size_t i = 0; by_token[i]; i++) {
        by_token[i]->shape[0] = 1;
        by_token[i]->shape[1] *= batch;
    }
    c->p.lse = cattn_dense(NULL, CATTN_F32, 1, c->p.q.shape[2], batch * queries, 1);
    c->g.dlse = random_like(c->p.lse, -2, 2);
}

static inline Case random_case(cattn_dtype dtype, int64_t batch, Sizes s) {
    Case c = plain_case(dtype, batch, s);
    cattn_attention *p = &c.p;
    int64_t whole[] = {batch, s.heads, s.queries, s.keys};
    p->causal = one_in(3);
    p->window_left = one_in(4) ? random_between(1, 200) : 0;
    p->scale = one_in(4) ? -0.3 : 0;
    if (one_in(3)) {
        p->q_lengths = random_lengths(batch, s.queries);
        p->k_lengths = random_lengths(batch, s.keys);
    }
    if (one_in(4))
        pack_case(&c);
    if (one_in(2))
        p->mask = random_over_scores(CATTN_BOOL, whole);
    if (!one_in(3)) {
        p->bias = random_over_scores(any_dtype(), whole);
        c.g.dbias = one_in(5) ? c.g.dbias : p->bias;
    }
    if (one_in(3)) {
        p->block_queries = one_in(2) ? 32 << random_between(0, 2) : random_between(1, 40);
        p->block_keys = one_in(2) ? 32 << random_between(0, 2) : random_between(1, 40);
        whole[2] = CEIL_DIV(s.queries, p->block_queries);
        whole[3] = CEIL_DIV(s.keys, p->block_keys);
        p->block_mask = random_over_scores(CATTN_BOOL, whole);
    }
    p->softcap = one_in(3) ? (one_in(2) ? 1.5 : 30) : 0;
    if (one_in(3))
        p->alibi = random_like(cattn_dense(NULL, any_dtype(), one_in(2) ? 1 : batch, s.heads, 1, 1),
                               0, 0.03F);
    if (one_in(3))
        c.g.dsinks = p->sinks =
            random_like(cattn_dense(NULL, any_dtype(), 1, s.heads, 1, 1), -2, 6);
    p->dropout = one_in(3) ? 0.3 : 0;
    p->dropout_seed = (uint64_t)random_between(0, 1000);
    return c;
}

/* Into new outputs. NULL kernels mean the reference. A workspace has no byte to spare. */
static inline Case run_forward(Case c, const Kernels *kernels, int64_t threads) {
    c.p.out = blank_like(c.p.out);
    c.p.lse = blank_like(c.p.lse);
    if (!kernels) {
        assert_int_equal(cattn_forward(&c.p, &on_reference), CATTN_OK);
        return c;
    }
    Problem p;
    assert_int_equal(cattn_check_problem(&c.p, &p), CATTN_OK);
    assert_int_equal(cattn_make_programs(&p), CATTN_OK);
    cattn_where where = {.size = sizeof where, .threads = threads};
    give_workspace(&where, cattn_cpu_forward_bytes(&p, kernels, &where));
    cattn_cpu_forward(&p, kernels, &where);
    free(where.workspace);
    cattn_free_programs(&p);
    cattn_fill_unused(&p.out, &p.queries, p.sequences, 0);
    cattn_fill_unused(&p.lse, &p.queries, p.sequences, -INFINITY);
    return c;
}

static inline void blank_gradients(cattn_gradients *g) {
    g->dq = blank_like(g->dq);
    g->dk = blank_like(g->dk);
    g->dv = blank_like(g->dv);
    g->dbias = blank_like(g->dbias);
    g->dsinks = blank_like(g->dsinks);
}

/* Likewise, from the outputs that the case has. */
static inline Case run_backward(Case c, const Kernels *kernels, int64_t threads) {
    blank_gradients(&c.g);
    if (!kernels) {
        assert_int_equal(cattn_backward(&c.p, &c.g, &on_reference), CATTN_OK);
        return c;
    }
    Problem p;
    assert_int_equal(cattn_check_problem(&c.p, &p), CATTN_OK);
    assert_int_equal(cattn_check_gradients(&c.g, &p), CATTN_OK);
    assert_int_equal(cattn_make_programs(&p), CATTN_OK);
    cattn_where where = {.size = sizeof where, .threads = threads};
    give_workspace(&where, cattn_cpu_backward_bytes(&p, kernels, &where));
    cattn_cpu_backward(&p, kernels, &where);
    free(where.workspace);
    cattn_free_programs(&p);
    cattn_fill_unused(&p.dq, &p.queries, p.sequences, 0);
    cattn_fill_unused(&p.dk, &p.keys, p.sequences, 0);
    cattn_fill_unused(&p.dv, &p.keys, p.sequences, 0);
    return c;
}

#endif
