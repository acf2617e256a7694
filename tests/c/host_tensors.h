/* Tensors in host memory that a test fills, and compares, element by element. */
#ifndef CATTN_TESTS_HOST_TENSORS_H
#define CATTN_TESTS_HOST_TENSORS_H

#include "harness.h"

#include "base/tensor.h"

#include <math.h>
#include <stdlib.h>

#define ONE_OF(...) INTEGERS(__VA_ARGS__)[random_between(0, COUNT(INTEGERS(__VA_ARGS__)) - 1)]
#define SOMETIMES (random_between(0, 2) == 0)

/* Runs the statement that follows for each index `at` of a tensor. */
#define FOR_EACH(at, tensor)                                                                       \
    for (int64_t at[AXES] = {0}, left = element_count(tensor); left--; advance(at, tensor))

static const cattn_where on_cpu = {.size = sizeof on_cpu};
enum { HOSTS = 2 };
static const cattn_where *const hosts[HOSTS] = {&on_reference, &on_cpu};

static struct {
    void *blocks[256];
    size_t count;
} allocated;

/* It is full of NaN in every dtype, and lasts until free_all. */
static inline void *allocate(int64_t bytes) {
    void *block = malloc((size_t)bytes + 1);
    if (!block || allocated.count == COUNT(allocated.blocks))
        abort();
    return allocated.blocks[allocated.count++] = memset(block, 0xff, (size_t)bytes);
}

static inline void free_all(void) {
    while (allocated.count)
        free(allocated.blocks[--allocated.count]);
}

static inline int32_t *new_integers(int64_t count) {
    return allocate(count * (int64_t)sizeof(int32_t));
}

/* The numbers below `count`, in a random order. */
static inline int32_t *shuffled(int32_t count) {
    int32_t *numbers = new_integers(count);
    for (int32_t i = 0; i < count; i++) {
        int64_t other = random_between(0, i);
        numbers[i] = numbers[other];
        numbers[other] = i;
    }
    return numbers;
}

static inline int64_t element_count(const cattn_tensor *tensor) {
    return tensor->shape[0] * tensor->shape[1] * tensor->shape[2] * tensor->shape[3];
}

static inline void advance(int64_t at[AXES], const cattn_tensor *tensor) {
    for (int axis = AXES - 1; axis >= 0 && ++at[axis] == tensor->shape[axis]; axis--)
        at[axis] = 0;
}

static inline cattn_tensor new_tensor(int32_t dtype, int64_t a, int64_t b, int64_t c, int64_t d) {
    return cattn_dense(allocate(a * b * c * d * element_bytes(dtype)), (cattn_dtype)dtype, a, b, c,
                       d);
}

static inline cattn_tensor new_like(const cattn_tensor *tensor, int32_t dtype) {
    return new_tensor(dtype, tensor->shape[0], tensor->shape[1], tensor->shape[2],
                      tensor->shape[3]);
}

/* Of the same shape, with the two middle axes in either order in memory. */
static inline cattn_tensor in_any_order(cattn_tensor dense) {
    if (SOMETIMES) {
        dense.stride[TOKEN] = dense.shape[DIM];
        dense.stride[HEAD] = dense.shape[DIM] * dense.shape[TOKEN];
    }
    return dense;
}

/* An axis of size 1 is broadcast. */
static inline int64_t index_of(const cattn_tensor *tensor, const int64_t at[AXES]) {
    int64_t index = 0;
    for (int axis = 0; axis < AXES; axis++)
        index += tensor->shape[axis] == 1 ? 0 : at[axis] * tensor->stride[axis];
    return index;
}

#define AT(...) ((const int64_t[AXES]){__VA_ARGS__})

static inline float get(const cattn_tensor *tensor, const int64_t at[AXES]) {
    if (tensor->dtype == CATTN_BOOL)
        return ((const uint8_t *)tensor->data)[index_of(tensor, at)];
    return load_element(tensor->data, tensor->dtype, index_of(tensor, at));
}

static inline void set(const cattn_tensor *tensor, const int64_t at[AXES], float value) {
    if (tensor->dtype == CATTN_BOOL)
        ((uint8_t *)tensor->data)[index_of(tensor, at)] = value != 0;
    else
        store_element(tensor->data, tensor->dtype, index_of(tensor, at), value);
}

/* Eighths below 2, which every dtype holds exactly. */
static inline float random_value(void) {
    return (float)random_between(-15, 15) / 8;
}

static inline cattn_tensor randomized(cattn_tensor tensor) {
    FOR_EACH (at, &tensor)
        set(&tensor, at, tensor.dtype == CATTN_BOOL ? (float)!SOMETIMES : random_value());
    return tensor;
}

static inline cattn_tensor converted(const cattn_tensor *tensor, int32_t dtype) {
    cattn_tensor copy = new_like(tensor, dtype);
    FOR_EACH (at, tensor)
        set(&copy, at, get(tensor, at));
    return copy;
}

/* NaN matches only NaN. The tolerance is relative for numbers above 1. */
static inline void assert_close(const char *name, const cattn_tensor *got,
                                const cattn_tensor *expected, float tolerance) {
    assert_memory_equal(got->shape, expected->shape, sizeof got->shape);
    FOR_EACH (at, got) {
        float ours = get(got, at), theirs = get(expected, at);
        if (isfinite(theirs) ? !(fabsf(ours - theirs) <= tolerance * fmaxf(1, fabsf(theirs)))
                             : ours != theirs && !(isnan(ours) && isnan(theirs)))
            fail_msg("%s[%d, %d, %d, %d] is %.9g, not %.9g", name, (int)at[0], (int)at[1],
                     (int)at[2], (int)at[3], ours, theirs);
    }
}

#define assert_succeeds(call)                                                                      \
    do {                                                                                           \
        if ((call) != CATTN_OK)                                                                    \
            fail_msg("%s", cattn_last_error());                                                    \
    } while (0)

#endif
