/* A user's function that has passed the checks, lowered to nodes that every back end can run. */
#ifndef CATTN_BASE_PROGRAM_H
#define CATTN_BASE_PROGRAM_H

#include "base/dtype.h"
#include "base/operations.h"

/* No operation, and no index of a read, becomes more than 24 nodes with its derivative. */
enum { MOST_NODES = 24 * CATTN_MAX_OPERATIONS };

/* What one read adds to its tensor's gradient: gradients[tensor][element] += dscore * factor, where
 * dscore is the gradient of the function's result. Only visible pairs add, and none whose result is
 * -infinity: elsewhere the factor, like the slope, may be NaN. */
typedef struct GradientTerm {
    int16_t tensor, element, factor; /* the last two are nodes */
} GradientTerm;

/* The nodes are in order of use, no two are alike, and all are needed. Those up to `result` are the
 * function, and its derivative follows. They depend on the captured tensors' dtypes and ranks, but
 * not on their data, shapes or strides, and have no padding, so their bytes can be compared. */
typedef struct Program {
    int32_t count, result;
    int32_t slope; /* d result / d score, in the backward pass and the JVP; otherwise NO_NODE */
    int32_t term_count, captured_count;
    GradientTerm terms[CATTN_MAX_OPERATIONS];

    /* A tensor that is read is not empty, and its sizes and offsets fit an int32_t. */
    cattn_captured captured[CATTN_MAX_CAPTURED];

    /* Contiguous, and written whole by the backward pass if their bit is in `wanted`. */
    float *gradients[CATTN_MAX_CAPTURED];
    uint32_t wanted;

    Node nodes[MOST_NODES];
} Program;

/* Lowers a checked function, whose tensors and wanted gradients the program already has. */
void cattn_lower_function(const cattn_function *function, bool with_derivative, Program *program);

static inline uint32_t dependence_of(const Program *program) {
    return program->nodes[program->result].dependence;
}

static inline bool is_float_constant(const Node *node, float value) {
    return node->opcode == CATTN_OP_FLOAT && node->constant.f == value;
}

static inline int64_t count_elements(const cattn_captured *tensor) {
    int64_t elements = 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        elements *= tensor->shape[axis];
    return elements;
}

/* Where tensor t's elements begin, if the wanted gradients are laid end to end. */
static inline int64_t start_of_gradient(const Program *program, int32_t t) {
    int64_t start = 0;
    for (int32_t before = 0; before < t; before++)
        start += program->wanted >> before & 1 ? count_elements(&program->captured[before]) : 0;
    return start;
}

static inline Type type_of_dtype(int32_t dtype) {
    return is_number(dtype) ? FLOAT_TYPE : dtype == CATTN_BOOL ? BOOL_TYPE : INT_TYPE;
}

/* OP_LOAD, in host memory. */
static inline Value load_captured(const void *data, int32_t dtype, int32_t offset) {
    if (is_number(dtype))
        return (Value){.f = load_element(data, dtype, offset)};
    if (dtype == CATTN_I32)
        return (Value){.i = ((const int32_t *)data)[offset]};
    if (dtype == CATTN_I64)
        return (Value){.i = (int32_t)((const int64_t *)data)[offset]};
    uint8_t byte = ((const uint8_t *)data)[offset];
    return (Value){.i = dtype == CATTN_BOOL ? byte != 0 : byte};
}

/* A node that has no operands and is no argument. */
static inline Value value_of_leaf(const Program *program, const Node *node) {
    const cattn_captured *tensor = &program->captured[node->tensor];
    if (node->opcode == CATTN_OP_SIZE)
        return (Value){.i = (int32_t)tensor->shape[node->constant.i]};
    return node->opcode == OP_STRIDE ? (Value){.i = (int32_t)tensor->stride[node->constant.i]}
                                     : node->constant;
}

#endif
