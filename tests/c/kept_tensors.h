/* Tensors that a round of a test frees all at once, and what its random choices share. */
#ifndef CATTN_TESTS_KEPT_TENSORS_H
#define CATTN_TESTS_KEPT_TENSORS_H

#include "test_cpu.h"

static void *allocations[64];
static size_t allocation_count;

/* Until free_all. */
static inline void *keep(void *data) {
    assert_non_null(data);
    assert_true(allocation_count < COUNT(allocations));
    return allocations[allocation_count++] = data;
}

static inline void free_all(void) {
    while (allocation_count)
        free(allocations[--allocation_count]);
}

static inline cattn_tensor kept(cattn_tensor tensor) {
    keep(tensor.data);
    return tensor;
}

static inline cattn_tensor copy_of(cattn_tensor tensor) {
    cattn_tensor copy = kept(new_like(tensor));
    memcpy(copy.data, tensor.data, bytes_of(tensor));
    return copy;
}

static inline void assert_same_bits(cattn_tensor a, cattn_tensor b) {
    assert_memory_equal(a.data, b.data, bytes_of(a));
}

static inline bool one_in(int64_t count) {
    return random_between(1, count) == 1;
}

static inline int64_t random_dim(void) {
    return one_in(2) ? 16 * random_between(1, 5) : random_between(1, 40);
}

#endif
