/* A random problem that is large enough for several threads, strips and blocks of keys. */
#ifndef CATTN_TESTS_TEST_CPU_H
#define CATTN_TESTS_TEST_CPU_H

#include "base/tensor.h"
#include "cpu/levels.h"
#include "harness.h"

#include <math.h>
#include <stdlib.h>

typedef struct Sizes {
    int64_t queries, keys, heads, kv_heads, dim, value_dim;
} Sizes;

static inline int64_t elements_of(cattn_tensor tensor) {
    return tensor.shape[0] * tensor.shape[1] * tensor.shape[2] * tensor.shape[3];
}

static inline size_t bytes_of(cattn_tensor tensor) {
    return (size_t)storage_bytes(tensor.dtype, elements_of(tensor));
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

/* Small, and of any dtype, mask and size of patch as the rounds go by. */
static inline cattn_attention random_masked_problem(int round, int64_t most_dim) {
    int64_t group = random_between(1, 3);
    Sizes sizes = {random_between(1, 90),       random_between(8, 200),     group, 1,
                   random_between(1, most_dim), random_between(1, most_dim)};
    if (round % 4 == 0)
        sizes.dim = sizes.value_dim = 32;
    cattn_attention problem = random_problem(CATTN_F32 + round % 3, sizes);
    problem.causal = random_between(0, 1);
    problem.window_left = random_between(0, 1) * random_between(1, 100);
    problem.chunk = random_between(0, 3) ? 0 : random_between(1, 100);
    return problem;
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

/* Of the index-th level, or NULL past the highest that this process may use. */
static inline const Kernels *level_kernels(int32_t index, int32_t dtype) {
    const Level *highest;
    const Kernels *granted;
    assert_int_equal(cattn_current_cpu_kernels(dtype, &granted), CATTN_OK);
    assert_int_equal(cattn_current_cpu_level(&highest), CATTN_OK);
    return index > 0 && cattn_cpu_level(index - 1) == highest
               ? NULL
               : kernels_for(cattn_cpu_level(index), dtype);
}

/* Full of NaN. The caller frees it. */
static inline void give_workspace(cattn_where *where, size_t bytes) {
    where->workspace_bytes = bytes;
    where->workspace = aligned_alloc(CACHE_LINE, bytes);
    memset(where->workspace, 0xff, bytes);
}

/* Infinities and NaN must match exactly, and the rest in relative L2 error. */
static inline void assert_close(cattn_tensor actual, cattn_tensor expected, double tolerance,
                                const char *kernel) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < elements_of(actual); i++) {
        double got = load_element(actual.data, actual.dtype, i);
        double wanted = load_element(expected.data, expected.dtype, i);
        if (isfinite(wanted)) {
            error += (got - wanted) * (got - wanted);
            size += wanted * wanted;
        } else if (isnan(wanted) ? !isnan(got) : got != wanted) {
            fail_msg("%s gives %g for %g", kernel, got, wanted);
        }
    }
    if (!(sqrt(error) <= tolerance * sqrt(size)))
        fail_msg("%s has a relative error of %g", kernel, sqrt(error / size));
}

#endif
