/* A random batch of sequences over an empty KV cache, for the tests that read or fill one. */
#ifndef CATTN_TESTS_RANDOM_CACHE_H
#define CATTN_TESTS_RANDOM_CACHE_H

#include "host_tensors.h"

enum { MOST_SEQUENCES = 4 };

/* Its queries are q[batch, first : first + queries], and its keys the rows from `padding` on. */
typedef struct Sequence {
    int32_t batch, first, queries, padding, keys;
} Sequence;

typedef struct Batch {
    cattn_attention problem; /* q is random, and the cache is all NaN */
    Sequence sequences[MOST_SEQUENCES];
    int32_t *table, capacity;
} Batch;

static inline cattn_tensor random_scales(int64_t sequences, int64_t kv_heads) {
    cattn_tensor scales =
        new_tensor(CATTN_F32, SOMETIMES ? 1 : sequences, SOMETIMES ? 1 : kv_heads, 1, 1);
    FOR_EACH (at, &scales)
        set(&scales, at, (float)random_between(1, 6) / 4);
    return scales;
}

static inline void choose_cache(Batch *b, int32_t q_dtype) {
    cattn_attention *p = &b->problem;
    int32_t dtype = SOMETIMES              ? CATTN_F8_E4M3
                    : q_dtype == CATTN_F32 ? ONE_OF(CATTN_F32, CATTN_BF16, CATTN_F16)
                                           : q_dtype;
    int32_t dim = random_between(0, 19) ? ONE_OF(2, 7, 16, 24, 40, 64) : CATTN_MAX_CACHE_DIM;
    int32_t kv_heads = dim > CATTN_MAX_DIM ? 1 : ONE_OF(1, 2, 3);
    int32_t pages = (int32_t)p->sequences, size = b->capacity = (int32_t)random_between(1, 150);
    if (!SOMETIMES) {
        size = ONE_OF(1, 2, 3, 16, 17, 64, 100);
        p->pages_per_sequence = (b->capacity + size - 1) / size;
        p->page_table_stride = p->pages_per_sequence + ONE_OF(0, 3);
        pages *= (int32_t)p->page_table_stride;
        p->page_table = b->table = shuffled(pages);
        b->capacity = (int32_t)p->pages_per_sequence * size;
    }
    p->k = in_any_order(new_tensor(dtype, pages, size, kv_heads, dim));
    int32_t value_dim = dim > CATTN_MAX_DIM ? CATTN_MAX_DIM : SOMETIMES ? ONE_OF(1, 32) : dim;
    p->v = in_any_order(new_tensor(dtype, pages, size, kv_heads, value_dim));
    if (dtype == CATTN_F8_E4M3 && !SOMETIMES) {
        p->k_scale = random_scales(p->sequences, kv_heads);
        p->v_scale = random_scales(p->sequences, kv_heads);
    }
}

static inline void choose_keys(Batch *b) {
    int64_t count = b->problem.sequences;
    int32_t *lengths = random_between(0, 7) ? new_integers(count) : NULL;
    int32_t *starts = SOMETIMES ? new_integers(count) : NULL;
    for (int32_t s = 0; s < count; s++) {
        Sequence *own = &b->sequences[s];
        int32_t end = lengths ? lengths[s] = (int32_t)random_between(0, b->capacity) : b->capacity;
        own->padding = starts ? starts[s] = (int32_t)random_between(0, end) : 0;
        own->keys = end - own->padding;
    }
    b->problem.k_lengths = lengths;
    b->problem.k_starts = starts;
}

/* Returns the size of q's second axis. */
static inline int32_t choose_queries(Batch *b, bool are_keys) {
    int64_t count = b->problem.sequences;
    int32_t *offsets = SOMETIMES ? new_integers(count + 1) : NULL;
    int32_t *lengths = are_keys || SOMETIMES ? new_integers(count) : NULL;
    int32_t *starts = SOMETIMES ? new_integers(count) : NULL;
    int32_t tokens = offsets ? offsets[0] = 0 : ONE_OF(1, 1, 4, 20);
    for (int32_t s = 0; s < count; s++) {
        Sequence *own = &b->sequences[s];
        int32_t owned = offsets ? ONE_OF(0, 1, 1, 3, 5, 35) : tokens;
        int32_t most = are_keys && own->keys < owned ? own->keys : owned;
        int32_t end =
            lengths ? lengths[s] = SOMETIMES ? (int32_t)random_between(0, most) : most : owned;
        int32_t padding = starts ? starts[s] = (int32_t)random_between(0, end / 2) : 0;
        own->batch = offsets ? 0 : s;
        own->first = (offsets ? offsets[s] : 0) + padding;
        own->queries = end - padding;
        if (offsets)
            tokens = offsets[s + 1] = offsets[s] + owned;
    }
    b->problem.q_offsets = offsets;
    b->problem.q_lengths = lengths;
    b->problem.q_starts = starts;
    return offsets ? tokens + ONE_OF(0, 2) : tokens;
}

/* With `are_keys`, no sequence has more queries than keys. */
static inline Batch random_batch(bool are_keys) {
    Batch b = {.problem = {.size = sizeof b.problem,
                           .sequences = random_between(1, MOST_SEQUENCES),
                           .has_cache = true}};
    cattn_attention *p = &b.problem;
    int32_t dtype = ONE_OF(CATTN_F32, CATTN_BF16, CATTN_F16);
    choose_cache(&b, dtype);
    choose_keys(&b);
    int32_t tokens = choose_queries(&b, are_keys);
    p->q = randomized(new_tensor(dtype, p->q_offsets ? 1 : p->sequences, tokens,
                                 p->k.shape[HEAD] * ONE_OF(1, 2, 5), p->k.shape[DIM]));
    return b;
}

/* The slot of key j of sequence s: its page times the page size, plus its row there. */
static inline int32_t slot_of(const Batch *b, int32_t s, int32_t j) {
    int32_t row = b->sequences[s].padding + j, size = (int32_t)b->problem.k.shape[TOKEN];
    int32_t page = b->table ? b->table[s * b->problem.page_table_stride + row / size] : s;
    return page * size + row % size;
}

static inline float scale_at(const cattn_tensor *scales, int32_t s, int64_t kv_head) {
    return is_given(scales) ? get(scales, AT(s, kv_head)) : 1;
}

/* Leaves only the entries of the table for which `needed` is true. */
static inline void spoil_table(Batch *b, const bool *needed) {
    int32_t pages = (int32_t)b->problem.k.shape[BATCH];
    for (int32_t i = 0; b->table && i < pages; i++)
        if (!needed[b->table[i]])
            b->table[i] = ONE_OF(-1, INT32_MIN, INT32_MAX, pages);
}

static inline bool *none_needed(const Batch *b) {
    return memset(allocate(b->problem.k.shape[BATCH]), 0, (size_t)b->problem.k.shape[BATCH]);
}

#endif
