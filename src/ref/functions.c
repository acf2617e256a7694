#include "ref/functions.h"

static double widen(const Node *node, Value value) {
    return node->type == FLOAT_TYPE ? (double)value.f : (double)value.i;
}

static double evaluate(const Program *program, const Node *node, const double *arguments,
                       const double *values) {
    int32_t count = count_operands(node);
    if (node->opcode <= CATTN_OP_KEY)
        return arguments[node->opcode - CATTN_OP_SCORE];
    if (!count)
        return widen(node, value_of_leaf(program, node));
    double a = values[node->operands[0]], b = values[node->operands[count > 1]];
    const cattn_captured *tensor = &program->captured[node->tensor];
    if (node->opcode == OP_LOAD)
        return widen(node, load_captured(tensor->data, tensor->dtype, (int32_t)a));
    if (node->opcode == CATTN_OP_WHERE)
        return a != 0 ? b : values[node->operands[2]];
    if (node->opcode == CATTN_OP_TO_FLOAT)
        return (float)a;
    if (program->nodes[node->operands[0]].type != FLOAT_TYPE)
        return apply_to_ints(node->opcode, node->type, (int32_t)a, (int32_t)b);
    if (node->opcode == CATTN_OP_TO_INT)
        return float_to_int((float)a);
    double result = apply_to_reals(node->opcode, a, b);
    return node->decides ? (float)result : result;
}

double cattn_reference_evaluate(const Program *program, const double arguments[5],
                                Evaluation *values) {
    for (int32_t i = 0; i < program->count; i++)
        values->of[i] = evaluate(program, &program->nodes[i], arguments, values->of);
    return values->of[program->result];
}
