#include "api/captured.h"

#include "base/error.h"

#include <inttypes.h>

static bool can_be_captured(int32_t dtype) {
    return is_number(dtype) || dtype == CATTN_BOOL || dtype == CATTN_U8 || dtype == CATTN_I32 ||
           dtype == CATTN_I64;
}

/* Copies tensor `t` of a function over a cleared one. */
static cattn_status check_tensor(const char *name, int32_t t, const cattn_captured *given,
                                 cattn_captured *tensor) {
    if (!can_be_captured(given->dtype))
        return FAIL(CATTN_INVALID,
                    "{%s}->captured[%d].dtype is %d; it must be CATTN_F32, CATTN_BF16, CATTN_F16, "
                    "CATTN_BOOL, CATTN_U8, CATTN_I32 or CATTN_I64",
                    name, t, given->dtype);
    if (given->rank < 0 || given->rank > CATTN_MAX_RANK)
        return FAIL(CATTN_INVALID, "{%s}->captured[%d].rank is %d; it must be from 0 to %d", name,
                    t, given->rank, CATTN_MAX_RANK);
    if ((uintptr_t)given->data % (uintptr_t)captured_element_bytes(given->dtype))
        return FAIL(CATTN_INVALID,
                    "{%s}->captured[%d].data is %p; it must be aligned to one %s element", name, t,
                    given->data, cattn_dtype_name((cattn_dtype)given->dtype));
    *tensor = (cattn_captured){.data = given->data, .dtype = given->dtype, .rank = given->rank};
    double elements = 1, span = 1;
    for (int32_t axis = 0; axis < given->rank; axis++) {
        int64_t size = tensor->shape[axis] = given->shape[axis];
        if (size < 0)
            return FAIL(CATTN_INVALID,
                        "{%s}->captured[%d].shape[%d] is %" PRId64 "; it must not be negative",
                        name, t, axis, size);
        if (size <= 1)
            continue;
        tensor->stride[axis] = given->stride[axis];
        elements *= (double)size;
        span += fabs((double)given->stride[axis]) * (double)(size - 1);
    }
    if (elements > INT32_MAX || span > INT32_MAX)
        return FAIL(
            CATTN_INVALID,
            "{%s}->captured[%d] holds %.0f elements and spans %.0f; both must be below 2^31", name,
            t, elements, span);
    return CATTN_OK;
}

cattn_status cattn_check_captured(const char *name, const cattn_function *function,
                                  Program *program) {
    if (function->captured_count < 0 || function->captured_count > CATTN_MAX_CAPTURED)
        return FAIL(CATTN_INVALID, "{%s} captures %" PRId64 " tensors; it may capture from 0 to %d",
                    name, function->captured_count, CATTN_MAX_CAPTURED);
    if (function->captured_count && !function->captured)
        return FAIL(CATTN_INVALID, "{%s}->captured is NULL; it must point to an array", name);
    program->captured_count = (int32_t)function->captured_count;
    for (int32_t t = 0; t < program->captured_count; t++)
        TRY(check_tensor(name, t, &function->captured[t], &program->captured[t]));
    return CATTN_OK;
}

static cattn_status check_gradient(int32_t t, const cattn_captured *gradient,
                                   const cattn_captured *of) {
    if (!is_number(of->dtype))
        return FAIL(CATTN_INVALID, "{dcaptured}[%d] is given; a tensor in %s has no gradient", t,
                    cattn_dtype_name((cattn_dtype)of->dtype));
    if (gradient->dtype != CATTN_F32)
        return FAIL(CATTN_INVALID, "{dcaptured}[%d].dtype is %d; it must be CATTN_F32", t,
                    gradient->dtype);
    if ((uintptr_t)gradient->data % sizeof(float))
        return FAIL(CATTN_INVALID,
                    "{dcaptured}[%d].data is %p; it must be aligned to one fp32 element", t,
                    gradient->data);
    if (gradient->rank != of->rank ||
        memcmp(gradient->shape, of->shape, (size_t)of->rank * sizeof *of->shape) != 0)
        return FAIL(CATTN_INVALID,
                    "{dcaptured}[%d] must have the rank and the shape of {score_mod}->captured[%d]",
                    t, t);
    int64_t stride = 1;
    for (int32_t axis = of->rank - 1; axis >= 0 && count_elements(of); axis--) {
        if (of->shape[axis] > 1 && gradient->stride[axis] != stride)
            return FAIL(CATTN_INVALID,
                        "{dcaptured}[%d].stride[%d] is %" PRId64 "; it must be %" PRId64
                        ", as in a contiguous tensor",
                        t, axis, gradient->stride[axis], stride);
        stride *= of->shape[axis];
    }
    return CATTN_OK;
}

cattn_status cattn_check_dcaptured(const cattn_captured *dcaptured, Program *program) {
    for (int32_t t = 0; t < program->captured_count; t++) {
        if (dcaptured[t].dtype == CATTN_ABSENT && !dcaptured[t].data)
            continue;
        TRY(check_gradient(t, &dcaptured[t], &program->captured[t]));
        program->gradients[t] = dcaptured[t].data;
        program->wanted |= (uint32_t)(count_elements(&program->captured[t]) > 0) << t;
    }
    return CATTN_OK;
}
