/* A score function's derivative, in reverse mode. A node's adjoint is d result / d node. */
#include "base/nodes.h"

#define LN_2 0.69314718056F

typedef struct Adjoint {
    int16_t node;   /* or NO_NODE for 0 */
    bool is_wanted; /* the score, or a read that wants a gradient, is among its sources */
    bool is_gated;  /* it is 0 where a WHERE, a MIN or a MAX has chosen the other side */
} Adjoint;

static int32_t add_float(Program *p, float value) {
    return cattn_add_leaf(p, CATTN_OP_FLOAT, 0, (Value){.f = value});
}

static int32_t add_where(Program *p, int32_t condition, int32_t chosen, int32_t other) {
    return cattn_add_node(p, CATTN_OP_WHERE, condition, chosen, other);
}

static int32_t unless_zero(Program *p, int32_t tested, int32_t value) {
    int32_t zero = add_float(p, 0);
    return add_where(p, add_binary(p, CATTN_OP_EQUAL, tested, zero), zero, value);
}

/* The derivative of node y, which is smooth, with respect to its k-th operand. */
static int32_t partial_derivative(Program *p, int32_t y, int32_t k) {
    int32_t a = p->nodes[y].operands[0], b = p->nodes[y].operands[1], one = add_float(p, 1);
    switch (p->nodes[y].opcode) {
    case CATTN_OP_MUL:
        return k ? a : b;
    case CATTN_OP_DIV:
        return add_binary(p, CATTN_OP_DIV, k ? add_unary(p, CATTN_OP_NEG, y) : one, b);
    case CATTN_OP_ABS: {
        int32_t zero = add_float(p, 0), minus_one = add_float(p, -1);
        int32_t is_negative = add_binary(p, CATTN_OP_LESS, a, zero);
        return unless_zero(p, a, add_where(p, is_negative, minus_one, one));
    }
    case CATTN_OP_POW: {
        int32_t factor = k ? add_unary(p, CATTN_OP_LOG, a)
                           : add_binary(p, CATTN_OP_POW, a, add_binary(p, CATTN_OP_SUB, b, one));
        return unless_zero(p, k ? a : b, add_binary(p, CATTN_OP_MUL, k ? y : b, factor));
    }
    case CATTN_OP_SQRT:
        return add_binary(p, CATTN_OP_DIV, add_float(p, 0.5F), y);
    case CATTN_OP_EXP:
        return y;
    case CATTN_OP_EXP2:
        return add_binary(p, CATTN_OP_MUL, y, add_float(p, LN_2));
    case CATTN_OP_LOG:
        return add_binary(p, CATTN_OP_DIV, one, a);
    case CATTN_OP_LOG2:
        return add_binary(p, CATTN_OP_DIV, add_float(p, 1 / LN_2), a);
    case CATTN_OP_TANH:
        return add_binary(p, CATTN_OP_SUB, one, add_binary(p, CATTN_OP_MUL, y, y));
    case CATTN_OP_SIN:
        return add_unary(p, CATTN_OP_COS, a);
    default: /* CATTN_OP_COS */
        return add_unary(p, CATTN_OP_NEG, add_unary(p, CATTN_OP_SIN, a));
    }
}

static bool chooses(int32_t opcode) {
    return opcode == CATTN_OP_WHERE || opcode == CATTN_OP_MIN || opcode == CATTN_OP_MAX;
}

/* What node y, whose adjoint is g, adds to the adjoint of its k-th operand. */
static int32_t pull_back(Program *p, int32_t y, int32_t k, Adjoint g) {
    int32_t opcode = p->nodes[y].opcode, a = p->nodes[y].operands[0], b = p->nodes[y].operands[1];
    if (opcode == CATTN_OP_ADD || (opcode == CATTN_OP_SUB && k == 0))
        return g.node;
    if (opcode == CATTN_OP_SUB || opcode == CATTN_OP_NEG)
        return add_unary(p, CATTN_OP_NEG, g.node);
    if (chooses(opcode)) {
        int32_t zero = add_float(p, 0);
        int32_t takes_first = opcode == CATTN_OP_WHERE ? a
                              : opcode == CATTN_OP_MIN ? add_binary(p, CATTN_OP_LESS_EQUAL, a, b)
                                                       : add_binary(p, CATTN_OP_LESS_EQUAL, b, a);
        return k == (opcode == CATTN_OP_WHERE) ? add_where(p, takes_first, g.node, zero)
                                               : add_where(p, takes_first, zero, g.node);
    }
    int32_t partial = partial_derivative(p, y, k);
    if (is_float_constant(&p->nodes[g.node], 1))
        return partial;
    /* The side that was not chosen may well be NaN, as in where(x > 0, sqrt(x), 0). */
    int32_t product = add_binary(p, CATTN_OP_MUL, g.node, partial);
    bool is_finite =
        p->nodes[partial].opcode == CATTN_OP_FLOAT && isfinite(p->nodes[partial].constant.f);
    return g.is_gated && !is_finite ? unless_zero(p, g.node, product) : product;
}

/* A load's offset again, with the strides of a contiguous tensor. */
// NOLINTNEXTLINE(misc-no-recursion): one level for each axis
static int32_t contiguous_offset(Program *p, int32_t offset) {
    Node node = p->nodes[offset];
    if (node.opcode == CATTN_OP_INT)
        return offset;
    if (node.opcode == CATTN_OP_ADD) {
        int32_t first = contiguous_offset(p, node.operands[0]);
        return add_binary(p, CATTN_OP_ADD, first, contiguous_offset(p, node.operands[1]));
    }
    Node given = p->nodes[node.operands[1]];
    int32_t stride = NO_NODE;
    for (int32_t axis = p->captured[given.tensor].rank - 1; axis > given.constant.i; axis--) {
        int32_t size = add_size(p, given.tensor, axis);
        stride = stride == NO_NODE ? size : add_binary(p, CATTN_OP_MUL, stride, size);
    }
    return stride == NO_NODE ? node.operands[0]
                             : add_binary(p, CATTN_OP_MUL, node.operands[0], stride);
}

static void find_wanted(const Program *p, Adjoint *adjoints) {
    memset(adjoints, 0, (size_t)p->count * sizeof *adjoints);
    for (int32_t i = 0; i <= p->result; i++) {
        const Node *node = &p->nodes[i];
        bool is_wanted = node->opcode == CATTN_OP_SCORE ||
                         (node->opcode == OP_LOAD && p->wanted >> node->tensor & 1);
        bool is_smooth = node->type == FLOAT_TYPE && node->opcode != CATTN_OP_FLOOR;
        for (int32_t k = 0; is_smooth && k < count_operands(node); k++)
            is_wanted |= adjoints[node->operands[k]].is_wanted;
        adjoints[i] = (Adjoint){NO_NODE, is_wanted, false};
    }
}

void cattn_differentiate(Program *p) {
    Adjoint adjoints[MOST_NODES];
    find_wanted(p, adjoints);
    adjoints[p->result].node = (int16_t)add_float(p, 1);
    p->slope = add_float(p, 0);
    for (int32_t y = p->result; y >= 0; y--) {
        Node node = p->nodes[y];
        Adjoint g = adjoints[y];
        if (!g.is_wanted || g.node == NO_NODE)
            continue;
        if (node.opcode == CATTN_OP_SCORE)
            p->slope = g.node;
        if (node.opcode == OP_LOAD)
            p->terms[p->term_count++] = (GradientTerm){
                node.tensor, (int16_t)contiguous_offset(p, node.operands[0]), g.node};
        for (int32_t k = 0; k < count_operands(&node); k++) {
            Adjoint *to = &adjoints[node.operands[k]];
            if (!to->is_wanted)
                continue;
            int32_t part = pull_back(p, y, k, g);
            to->node =
                (int16_t)(to->node == NO_NODE ? part : add_binary(p, CATTN_OP_ADD, to->node, part));
            to->is_gated |= g.is_gated || chooses(node.opcode);
        }
    }
}
