/* Addressing in a strided view. */
#ifndef CATTN_BASE_TENSOR_H
#define CATTN_BASE_TENSOR_H

#include "base/dtype.h"
#include "base/freestanding.h"

/* The axes of q, k, v and out. Once checked, the LSE has them too, and so has a tensor over the
 * scores, such as a mask, with its sequences as BATCH, its queries as TOKEN and its keys as DIM. */
enum { BATCH, TOKEN, HEAD, DIM, AXES };

static inline bool is_given(const cattn_tensor *tensor) {
    return tensor->dtype != CATTN_ABSENT;
}

static inline bool is_empty(const cattn_tensor *tensor) {
    return !tensor->shape[0] || !tensor->shape[1] || !tensor->shape[2] || !tensor->shape[3];
}

/* The address of tensor[batch, token, head, 0]. */
static inline void *row_at(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head) {
    const int64_t *stride = tensor->stride;
    int64_t index = batch * stride[BATCH] + token * stride[TOKEN] + head * stride[HEAD];
    return (char *)tensor->data + storage_bytes(tensor->dtype, index);
}

/* An axis that the tensor is broadcast over counts as one element. */
static inline int64_t size_without_repeats(const cattn_tensor *tensor, int axis) {
    return tensor->stride[axis] ? tensor->shape[axis] : min64(tensor->shape[axis], 1);
}

#endif
