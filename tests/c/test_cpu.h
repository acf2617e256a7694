/* A random problem that is large enough for several threads, strips and blocks of keys. */
#ifndef CATTN_TESTS_TEST_CPU_H
#define CATTN_TESTS_TEST_CPU_H

#include "base/tensor.h"
#include "harness.h"

#include <stdlib.h>

typedef struct Sizes {
    int64_t queries, keys, heads, kv_heads, dim, value_dim;
} Sizes;

static inline int64_t elements_of(cattn_tensor tensor) {
    return tensor.shape[0] * tensor.shape[1] * tensor.shape[2] * tensor.shape[3];
}

static inline size_t bytes_of(cattn_tensor tensor) {
    return (size_t)(elements_of(tensor) * element_bytes(tensor.dtype));
}

/* Full of NaN. */
static inline cattn_tensor new_like(cattn_tensor tensor) {
    tensor.data = malloc(bytes_of(tensor));
    if (!tensor.data)
        abort();
    memset(tensor.data, 0xff, bytes_of(tensor));
    return tensor;
}

static inline cattn_tensor random_tensor(cattn_dtype dtype, int64_t tokens, int64_t heads,
                                         int64_t dim) {
    cattn_tensor tensor = new_like(cattn_dense(NULL, dtype, 1, tokens, heads, dim));
    for (int64_t i = 0; i < elements_of(tensor); i++)
        store_element(tensor.data, dtype, i, (float)random_between(-2000, 2000) / 1000);
    return tensor;
}

/* The same inputs, with outputs of its own. */
static inline cattn_attention with_new_outputs(cattn_attention problem) {
    problem.out = new_like(problem.out);
    problem.lse = new_like(problem.lse);
    return problem;
}

/* The output is in fp32, where a difference in the arithmetic is least likely to be rounded away.
 */
static inline cattn_attention random_problem(cattn_dtype dtype, Sizes sizes) {
    return with_new_outputs((cattn_attention){
        .size = sizeof(cattn_attention),
        .q = random_tensor(dtype, sizes.queries, sizes.heads, sizes.dim),
        .k = random_tensor(dtype, sizes.keys, sizes.kv_heads, sizes.dim),
        .v = random_tensor(dtype, sizes.keys, sizes.kv_heads, sizes.value_dim),
        .out = cattn_dense(NULL, CATTN_F32, 1, sizes.queries, sizes.heads, sizes.value_dim),
        .lse = cattn_dense(NULL, CATTN_F32, 1, sizes.heads, sizes.queries, 1),
    });
}

static inline void free_outputs(cattn_attention problem) {
    free(problem.out.data);
    free(problem.lse.data);
}

static inline void free_problem(cattn_attention problem) {
    free(problem.q.data);
    free(problem.k.data);
    free(problem.v.data);
    free_outputs(problem);
}

#endif
