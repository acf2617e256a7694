#include "base/nodes.h"

static int32_t find_or_append(Program *program, const Node *node) {
    for (int32_t i = node->operands[0] + 1; i < program->count; i++) {
        const Node *old = &program->nodes[i];
        if (old->opcode == node->opcode && old->tensor == node->tensor &&
            old->constant.i == node->constant.i &&
            memcmp(old->operands, node->operands, sizeof node->operands) == 0)
            return i;
    }
    program->nodes[program->count] = *node;
    return program->count++;
}

int32_t cattn_add_leaf(Program *program, int32_t opcode, int32_t tensor, Value constant) {
    static const uint8_t arguments[OPCODES] = {[CATTN_OP_SCORE] = ON_SCORE,
                                               [CATTN_OP_BATCH] = ON_BATCH,
                                               [CATTN_OP_HEAD] = ON_HEAD,
                                               [CATTN_OP_QUERY] = ON_QUERY,
                                               [CATTN_OP_KEY] = ON_KEY};
    return find_or_append(program, &(Node){.opcode = (uint8_t)opcode,
                                           .type = result_type(opcode, INT_TYPE),
                                           .dependence = arguments[opcode],
                                           .tensor = (uint8_t)tensor,
                                           .operands = {NO_NODE, NO_NODE, NO_NODE},
                                           .constant = constant});
}

int32_t cattn_add_load(Program *program, int32_t tensor, int32_t offset) {
    return find_or_append(program, &(Node){.opcode = OP_LOAD,
                                           .type = type_of_dtype(program->captured[tensor].dtype),
                                           .dependence = program->nodes[offset].dependence,
                                           .tensor = (uint8_t)tensor,
                                           .operands = {(int16_t)offset, NO_NODE, NO_NODE}});
}

int32_t cattn_add_node(Program *program, int32_t opcode, int32_t a, int32_t b, int32_t c) {
    Node node = {.opcode = (uint8_t)opcode,
                 .type = result_type(opcode, program->nodes[b == NO_NODE ? a : b].type),
                 .operands = {(int16_t)a, (int16_t)b, (int16_t)c}};
    for (int32_t k = 0; k < count_operands(&node); k++)
        node.dependence |= program->nodes[node.operands[k]].dependence;
    return find_or_append(program, &node);
}

void cattn_prune(Program *program) {
    int16_t places[MOST_NODES]; /* first whether a node is needed, and then where it has gone */
    memset(places, 0, (size_t)program->count * sizeof *places);
    places[program->result] = true;
    if (program->slope != NO_NODE)
        places[program->slope] = true;
    for (int32_t t = 0; t < program->term_count; t++)
        places[program->terms[t].element] = places[program->terms[t].factor] = true;
    for (int32_t i = program->count - 1; i >= 0; i--)
        for (int32_t k = 0; places[i] && k < count_operands(&program->nodes[i]); k++)
            places[program->nodes[i].operands[k]] = true;

    int16_t kept = 0;
    for (int32_t i = 0; i < program->count; i++) {
        if (!places[i])
            continue;
        Node node = program->nodes[i];
        for (int32_t k = 0; k < count_operands(&node); k++)
            node.operands[k] = places[node.operands[k]];
        places[i] = kept;
        program->nodes[kept++] = node;
    }
    program->count = kept;
    program->result = places[program->result];
    if (program->slope != NO_NODE)
        program->slope = places[program->slope];
    for (int32_t t = 0; t < program->term_count; t++) {
        program->terms[t].element = places[program->terms[t].element];
        program->terms[t].factor = places[program->terms[t].factor];
    }
}
