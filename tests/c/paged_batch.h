/* A random batch over a paged cache, whose pages are given out key by key. */
#ifndef CATTN_TESTS_PAGED_BATCH_H
#define CATTN_TESTS_PAGED_BATCH_H

#include "kept_tensors.h"

enum { MOST_SEQUENCES = 4 };

/* [sequences, heads, 1, 1], from 0.01 to 1. */
static inline cattn_tensor random_factors(int64_t sequences, int64_t heads) {
    cattn_tensor tensor = kept(new_like(cattn_dense(NULL, CATTN_F32, sequences, heads, 1, 1)));
    for (int64_t i = 0; i < elements_of(tensor); i++)
        ((float *)tensor.data)[i] = (float)random_between(1, 100) / 100;
    return tensor;
}

static inline int32_t random_cache_dtype(int32_t dtype) {
    if (one_in(4))
        return CATTN_F8_E4M3;
    return dtype == CATTN_F32 ? (int32_t)random_between(CATTN_F32, CATTN_F16) : dtype;
}

/* For k or for v, whatever the other has. */
static inline int32_t random_mixable_dtype(int32_t dtype) {
    if (!one_in(3))
        return one_in(2) ? CATTN_Q8_0 : CATTN_Q4_0;
    return dtype == CATTN_F32 ? (int32_t)random_between(CATTN_F32, CATTN_F16) : dtype;
}

static inline int64_t random_dim_for(int32_t dtype) {
    return has_quant_blocks(dtype) ? CATTN_QUANT_BLOCK * random_between(1, 5) : random_dim();
}

typedef struct Batch {
    cattn_attention problem;
    int32_t offsets[MOST_SEQUENCES + 1], lengths[MOST_SEQUENCES], starts[MOST_SEQUENCES];
    int32_t *table;
} Batch;

/* Full of NaN. */
static inline cattn_tensor new_cache(int32_t dtype, int64_t pages, int64_t size, int64_t heads,
                                     int64_t dim) {
    cattn_tensor cache = kept(new_like(cattn_dense(NULL, dtype, pages, size, heads, dim)));
    if (one_in(2)) {
        cache.stride[TOKEN] = dim;
        cache.stride[HEAD] = size * dim;
    }
    return cache;
}

/* Packed queries, and an empty cache whose table leads far outside it. In `sizes`, the queries are
 * the most that a sequence has. */
static inline void start_batch(Batch *batch, int32_t dtype, int32_t cache_dtype, Sizes sizes) {
    int32_t sequences = (int32_t)random_between(1, MOST_SEQUENCES);
    batch->offsets[0] = 0;
    for (int32_t s = 0; s < sequences; s++) {
        int64_t queries = one_in(2) ? 1 : random_between(s == 0, one_in(2) ? 5 : sizes.queries);
        batch->offsets[s + 1] = batch->offsets[s] + (int32_t)queries;
        batch->starts[s] = one_in(2) ? 0 : (int32_t)random_between(0, 20);
        batch->lengths[s] = batch->starts[s] + (int32_t)random_between(0, sizes.keys);
    }
    int64_t tokens = batch->offsets[sequences], size = one_in(3) ? 1 : random_between(2, 70);
    int64_t columns = CEIL_DIV(sizes.keys + 20, size), pages = sequences * columns;
    batch->table = keep(malloc(pages * sizeof(int32_t)));
    for (int64_t i = 0; i < pages; i++)
        batch->table[i] = INT32_MAX;
    batch->problem = (cattn_attention){
        .size = sizeof(cattn_attention),
        .q = kept(random_tensor(dtype, tokens, sizes.heads, sizes.dim)),
        .k = new_cache(cache_dtype, pages, size, sizes.kv_heads, sizes.dim),
        .v = new_cache(cache_dtype, pages, size, sizes.kv_heads, sizes.value_dim),
        .out =
            kept(new_like(cattn_dense(NULL, CATTN_F32, 1, tokens, sizes.heads, sizes.value_dim))),
        .lse = kept(new_like(cattn_dense(NULL, CATTN_F32, 1, sizes.heads, tokens, 1))),
        .sequences = sequences,
        .q_offsets = batch->offsets,
        .k_lengths = batch->lengths,
        .k_starts = batch->starts,
        .has_cache = true,
        .page_table = batch->table,
        .pages_per_sequence = columns,
    };
    if (cache_dtype == CATTN_F8_E4M3) {
        batch->problem.k_scale = random_factors(sequences, sizes.kv_heads);
        batch->problem.v_scale = random_factors(1, sizes.kv_heads);
    }
}

/* With k and v in any two dtypes that may be mixed, and dimensions that suit them. */
static inline void start_mixed_batch(Batch *batch, int32_t dtype, Sizes *sizes) {
    int32_t k_dtype = random_mixable_dtype(dtype), v_dtype = random_mixable_dtype(dtype);
    sizes->dim = ROUND_UP(random_dim_for(k_dtype), 2);
    sizes->value_dim = random_dim_for(v_dtype);
    start_batch(batch, dtype, k_dtype,
                (Sizes){sizes->queries, sizes->keys, sizes->heads, sizes->kv_heads, sizes->dim,
                        sizes->dim});
    cattn_attention *p = &batch->problem;
    p->v =
        new_cache(v_dtype, p->k.shape[BATCH], p->k.shape[TOKEN], sizes->kv_heads, sizes->value_dim);
    p->out = kept(new_like(
        cattn_dense(NULL, CATTN_F32, 1, p->q.shape[TOKEN], sizes->heads, sizes->value_dim)));
}

/* Gives the key a page, in falling order. */
static inline Slot place_key(Batch *batch, int32_t sequence, int32_t key) {
    const cattn_attention *p = &batch->problem;
    int64_t row = batch->starts[sequence] + key, size = p->k.shape[TOKEN];
    int64_t entry = sequence * p->pages_per_sequence + row / size;
    batch->table[entry] = (int32_t)(p->k.shape[BATCH] - 1 - entry);
    return (Slot){batch->table[entry], (int32_t)(row % size)};
}

#endif
