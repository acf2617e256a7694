#include "api/views.h"

#include "base/error.h"
#include "base/freestanding.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* Far beyond any memory, and low enough that sums and small multiples of sizes cannot overflow. */
#define MAX_ELEMENTS 0x1p48

static cattn_status expect_whole_blocks(const char *name, const cattn_tensor *tensor) {
    const char *dtype = cattn_dtype_name((cattn_dtype)tensor->dtype);
    const int64_t *stride = tensor->stride;
    if (tensor->shape[DIM] % CATTN_QUANT_BLOCK)
        return FAIL(CATTN_INVALID,
                    "{%s} is %s with rows of %" PRId64 " elements; that must be a multiple of %d",
                    name, dtype, tensor->shape[DIM], CATTN_QUANT_BLOCK);
    bool splits_blocks = (stride[BATCH] | stride[TOKEN] | stride[HEAD]) % CATTN_QUANT_BLOCK;
    if (!is_empty(tensor) && (stride[DIM] != 1 || splits_blocks))
        return FAIL(CATTN_INVALID,
                    "{%s} is %s with strides " SHAPE_FORMAT
                    "; they count elements, so the last must be 1 and the others multiples of %d",
                    name, dtype, SHAPE_VALUES(stride), CATTN_QUANT_BLOCK);
    return CATTN_OK;
}

cattn_status cattn_check_view(const char *name, cattn_tensor *tensor) {
    if (!is_number(tensor->dtype) && !cattn_dtype_name((cattn_dtype)tensor->dtype))
        return FAIL(CATTN_INVALID,
                    "{%s}.dtype is %d; it must be CATTN_F32, CATTN_BF16, CATTN_F16 or "
                    "CATTN_F8_E4M3, for a cache CATTN_Q8_0 or CATTN_Q4_0, or for a mask CATTN_BOOL",
                    name, tensor->dtype);
    if (tensor->reserved)
        return FAIL(CATTN_INVALID, "{%s}.reserved is %d; it must be 0", name, tensor->reserved);
    if ((uintptr_t)tensor->data & (uintptr_t)(alignment_of(tensor->dtype) - 1))
        return FAIL(CATTN_INVALID, "{%s}.data is %p; it must be aligned to one %s %s", name,
                    tensor->data, cattn_dtype_name((cattn_dtype)tensor->dtype),
                    has_quant_blocks(tensor->dtype) ? "block's fp16 scale" : "element");
    double elements = 1, reach = 0;
    for (int axis = 0; axis < AXES; axis++) {
        int64_t size = tensor->shape[axis];
        if (size < 0 || size > CATTN_MAX_TOKENS)
            return FAIL(CATTN_INVALID,
                        "{%s} has shape " SHAPE_FORMAT "; each size must be from 0 to %d", name,
                        SHAPE_VALUES(tensor->shape), CATTN_MAX_TOKENS);
        if (size <= 1) {
            tensor->stride[axis] = axis == DIM;
            continue;
        }
        elements *= (double)size;
        reach += fabs((double)tensor->stride[axis]) * (double)(size - 1);
    }
    if (elements > MAX_ELEMENTS || reach > MAX_ELEMENTS)
        return FAIL(CATTN_INVALID,
                    "{%s} has shape " SHAPE_FORMAT " and strides " SHAPE_FORMAT
                    "; it must hold and span at most 2^48 elements",
                    name, SHAPE_VALUES(tensor->shape), SHAPE_VALUES(tensor->stride));
    return has_quant_blocks(tensor->dtype) ? expect_whole_blocks(name, tensor) : CATTN_OK;
}

cattn_status cattn_expect_shape(const char *name, const cattn_tensor *tensor,
                                const int64_t shape[AXES], const char *reason) {
    if (memcmp(tensor->shape, shape, sizeof tensor->shape) == 0)
        return CATTN_OK;
    return FAIL(CATTN_INVALID, "{%s} has shape " SHAPE_FORMAT "; it must be " SHAPE_FORMAT ", %s",
                name, SHAPE_VALUES(tensor->shape), SHAPE_VALUES(shape), reason);
}

cattn_status cattn_expect_dtype(const char *name, const cattn_tensor *tensor, int32_t dtype,
                                const char *reason) {
    if (tensor->dtype == dtype)
        return CATTN_OK;
    return FAIL(CATTN_INVALID, "{%s} is %s; it must be %s%s", name,
                cattn_dtype_name((cattn_dtype)tensor->dtype), cattn_dtype_name((cattn_dtype)dtype),
                reason);
}

cattn_status cattn_expect_derivative(const char *name, cattn_tensor *derivative,
                                     const cattn_tensor *of, const char *kind) {
    char reason[64];
    (void)snprintf(reason, sizeof reason, ", like the tensor that it is the %s of", kind);
    TRY(cattn_check_view(name, derivative));
    TRY(cattn_expect_dtype(name, derivative, of->dtype, reason));
    return cattn_expect_shape(name, derivative, of->shape, reason + strlen(", "));
}

cattn_status cattn_check_numbers(const char *name, cattn_tensor *tensor, int32_t widest) {
    TRY(cattn_check_view(name, tensor));
    if (!is_number(tensor->dtype))
        return FAIL(CATTN_INVALID, "{%s} is %s; it must be fp32, bf16 or fp16", name,
                    cattn_dtype_name((cattn_dtype)tensor->dtype));
    return cattn_expect_head_dim(name, tensor, widest);
}

cattn_status cattn_expect_head_dim(const char *name, const cattn_tensor *tensor, int32_t widest) {
    if (tensor->shape[DIM] >= 1 && tensor->shape[DIM] <= widest)
        return CATTN_OK;
    return FAIL(CATTN_INVALID, "{%s} has a head dimension of %" PRId64 "; it must be from 1 to %d",
                name, tensor->shape[DIM], widest);
}

cattn_status cattn_check_per_query(const char *name, cattn_tensor *tensor, const cattn_tensor *q) {
    TRY(cattn_check_view(name, tensor));
    TRY(cattn_expect_dtype(name, tensor, CATTN_F32, ""));
    TRY(cattn_expect_shape(name, tensor,
                           (int64_t[]){q->shape[BATCH], q->shape[HEAD], q->shape[TOKEN], 1},
                           "which is [batch, heads, queries, 1]"));
    cattn_swap_heads_and_queries(tensor);
    return CATTN_OK;
}

cattn_status cattn_expect_zeros(const char *name, const uint8_t *bytes, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (bytes[i])
            return FAIL(CATTN_INVALID, "{%s} is not zero; it must be, or use a newer library",
                        name);
    return CATTN_OK;
}

void cattn_swap_heads_and_queries(cattn_tensor *tensor) {
    cattn_tensor given = *tensor;
    tensor->shape[TOKEN] = given.shape[HEAD];
    tensor->stride[TOKEN] = given.stride[HEAD];
    tensor->shape[HEAD] = given.shape[TOKEN];
    tensor->stride[HEAD] = given.stride[TOKEN];
}
