/* From a user's operations to a program's nodes. */
#include "base/nodes.h"

/* The axes' offsets are added in the order of their dependence, so those of the batch and the head
 * meet before any that changes with each query or key. */
static int32_t lower_read(Program *program, int32_t tensor, const int32_t *indices) {
    int32_t rank = program->captured[tensor].rank, offsets[CATTN_MAX_RANK] = {0};
    for (int32_t axis = 0; axis < rank; axis++) {
        int32_t size = add_size(program, tensor, axis);
        int32_t index = add_binary(program, OP_INDEX, indices[axis], size);
        int32_t stride = cattn_add_leaf(program, OP_STRIDE, tensor, (Value){.i = axis});
        int32_t offset = add_binary(program, CATTN_OP_MUL, index, stride), at = axis;
        uint8_t dependence = program->nodes[offset].dependence;
        for (; at > 0 && program->nodes[offsets[at - 1]].dependence > dependence; at--)
            offsets[at] = offsets[at - 1];
        offsets[at] = offset;
    }
    int32_t sum = rank ? offsets[0] : cattn_add_leaf(program, CATTN_OP_INT, 0, (Value){.i = 0});
    for (int32_t axis = 1; axis < rank; axis++)
        sum = add_binary(program, CATTN_OP_ADD, sum, offsets[axis]);
    return cattn_add_load(program, tensor, sum);
}

/* `nodes` are those of the earlier operations. */
static int32_t lower_operation(Program *program, const cattn_operation *operation,
                               const int32_t *nodes) {
    int32_t opcode = operation->opcode, operands[CATTN_MAX_RANK];
    int32_t count =
        opcode == CATTN_OP_READ ? program->captured[operation->tensor].rank : arity_of(opcode);
    for (int32_t k = 0; k < CATTN_MAX_RANK; k++)
        operands[k] = k < count ? nodes[operation->operands[k]] : NO_NODE;
    switch (opcode) {
    case CATTN_OP_READ:
        return lower_read(program, operation->tensor, operands);
    case CATTN_OP_SIZE:
        return add_size(program, operation->tensor, operation->integer);
    case CATTN_OP_FLOAT:
        return cattn_add_leaf(program, opcode, 0, (Value){.f = operation->number});
    case CATTN_OP_INT:
        return cattn_add_leaf(program, opcode, 0, (Value){.i = operation->integer});
    case CATTN_OP_BOOL:
        return cattn_add_leaf(program, opcode, 0, (Value){.i = operation->integer != 0});
    default:
        return count ? cattn_add_node(program, opcode, operands[0], operands[1], operands[2])
                     : cattn_add_leaf(program, opcode, 0, (Value){.i = 0});
    }
}

/* A node's drift is what it gains when the query and the key both gain 1, if that is a constant. */
enum { NO_DRIFT_KNOWN = INT16_MIN };

static bool is_position(const Node *node) {
    return node->opcode == CATTN_OP_QUERY || node->opcode == CATTN_OP_KEY;
}

static int64_t drift_of(const Program *program, const Node *node, const int16_t *drifts) {
    int32_t count = count_operands(node), opcode = node->opcode, of[3] = {0};
    if (!count)
        return opcode == CATTN_OP_SCORE ? NO_DRIFT_KNOWN : is_position(node);
    for (int32_t k = 0; k < count; k++) {
        of[k] = drifts[node->operands[k]];
        if (of[k] == NO_DRIFT_KNOWN)
            return NO_DRIFT_KNOWN;
    }
    const Node *a = &program->nodes[node->operands[0]];
    const Node *b = &program->nodes[node->operands[count > 1]];
    if (opcode == CATTN_OP_ADD || opcode == CATTN_OP_SUB || opcode == CATTN_OP_NEG)
        return apply_to_ints(opcode, INT_TYPE, of[0], of[1]);
    if (opcode == CATTN_OP_MUL && (a->opcode == CATTN_OP_INT || b->opcode == CATTN_OP_INT))
        return (int64_t)of[0] * b->constant.i + (int64_t)of[1] * a->constant.i;
    /* Other ints that drift alike might wrap at different times. */
    bool compares_positions = is_comparison(opcode) && is_position(a) && is_position(b);
    return compares_positions || !(of[0] | of[1] | of[2]) ? 0 : NO_DRIFT_KNOWN;
}

static void mark_by_distance(Program *program) {
    int16_t drifts[MOST_NODES];
    memset(drifts, 0, (size_t)program->count * sizeof *drifts);
    for (int32_t i = 0; i < program->count; i++) {
        int64_t drift = drift_of(program, &program->nodes[i], drifts);
        drifts[i] = (int16_t)(drift > INT16_MAX ? NO_DRIFT_KNOWN : max64(drift, NO_DRIFT_KNOWN));
        program->nodes[i].by_distance = drift == 0;
    }
}

/* The score is itself rounded, so nothing is gained by care in what comes of it. */
static void mark_deciders(Program *program) {
    for (int32_t i = program->result; i >= 0; i--) {
        const Node *node = &program->nodes[i];
        bool is_step = node->type != FLOAT_TYPE || node->opcode == CATTN_OP_FLOOR;
        if (!(is_step || node->decides) || node->dependence & ON_SCORE)
            continue;
        for (int32_t k = 0; k < count_operands(node); k++) {
            Node *operand = &program->nodes[node->operands[k]];
            operand->decides = operand->type == FLOAT_TYPE;
        }
    }
}

void cattn_lower_function(const cattn_function *function, bool with_derivative, Program *program) {
    int32_t nodes[CATTN_MAX_OPERATIONS] = {0};
    program->count = program->term_count = 0;
    program->slope = NO_NODE;
    for (int32_t i = 0; i < function->operation_count; i++)
        program->result = nodes[i] = lower_operation(program, &function->operations[i], nodes);
    cattn_prune(program);
    mark_deciders(program);
    if (with_derivative) {
        cattn_differentiate(program);
        cattn_prune(program);
    }
    mark_by_distance(program);
}
