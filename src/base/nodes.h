/* Building a program. Each function returns the index of its node, which may be an earlier one. */
#ifndef CATTN_BASE_NODES_H
#define CATTN_BASE_NODES_H

#include "base/program.h"

int32_t cattn_add_leaf(Program *program, int32_t opcode, int32_t tensor, Value constant);
int32_t cattn_add_load(Program *program, int32_t tensor, int32_t offset);
int32_t cattn_add_node(Program *program, int32_t opcode, int32_t a, int32_t b, int32_t c);

static inline int32_t add_unary(Program *program, int32_t opcode, int32_t a) {
    return cattn_add_node(program, opcode, a, NO_NODE, NO_NODE);
}

static inline int32_t add_binary(Program *program, int32_t opcode, int32_t a, int32_t b) {
    return cattn_add_node(program, opcode, a, b, NO_NODE);
}

static inline int32_t add_size(Program *program, int32_t tensor, int32_t axis) {
    return cattn_add_leaf(program, CATTN_OP_SIZE, tensor, (Value){.i = axis});
}

/* Drops the nodes that neither the result, the slope nor a term needs. */
void cattn_prune(Program *program);

/* Appends the slope and the terms to a pruned program. */
void cattn_differentiate(Program *program);

#endif
