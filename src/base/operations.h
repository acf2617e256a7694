/* The nodes that a user's function is lowered to, and what each does to single values. */
#ifndef CATTN_BASE_OPERATIONS_H
#define CATTN_BASE_OPERATIONS_H

#include "base/freestanding.h"
#include "cattn.h"

#include <math.h>

/* A node has a cattn_opcode or one of these. No node is a CATTN_OP_READ: that becomes a LOAD of a
 * sum of INDEX * STRIDE, so that the part of an address that depends on less is found less often.
 */
enum {
    LAST_PUBLIC_OPCODE = CATTN_OP_COS,
    OP_INDEX,  /* a, counted from the end if it is negative, and clamped into an axis of size b */
    OP_STRIDE, /* captured[tensor].stride[constant.i], which is 0 along an axis of size 1 */
    OP_LOAD,   /* element a from captured[tensor].data, where a may be negative */
    OPCODES
};

typedef enum Type { FLOAT_TYPE, INT_TYPE, BOOL_TYPE } Type;

/* The arguments that a node's value depends on, as the bits of a set. */
enum { ON_BATCH = 1, ON_HEAD = 2, ON_QUERY = 4, ON_KEY = 8, ON_SCORE = 16 };

/* A bool is an int that is 0 or 1. */
typedef union Value {
    float f;
    int32_t i;
} Value;

#define NO_NODE (-1)

typedef struct Node {
    uint8_t opcode, type, dependence;
    uint8_t tensor;      /* of CATTN_OP_SIZE, OP_STRIDE and OP_LOAD; otherwise 0 */
    int16_t operands[3]; /* earlier nodes, and then NO_NODE */

    /* The value stays the same when the query and the key both move by one step. */
    bool by_distance;

    /* A float that is on its way to a comparison, a FLOOR or a TO_INT, where its last bit can pick
     * another element of a table. It should be rounded correctly, and not fused or approximated. */
    bool decides;

    Value constant; /* of a constant; the axis of CATTN_OP_SIZE and OP_STRIDE; otherwise 0 */
} Node;

INLINE int32_t count_operands(const Node *node) {
    return (node->operands[0] != NO_NODE) + (node->operands[1] != NO_NODE) +
           (node->operands[2] != NO_NODE);
}

INLINE bool is_comparison(int32_t opcode) {
    return opcode >= CATTN_OP_LESS && opcode <= CATTN_OP_NOT_EQUAL;
}

/* Of any cattn_opcode but CATTN_OP_READ. */
INLINE int32_t arity_of(int32_t opcode) {
    bool is_unary = opcode == CATTN_OP_TO_FLOAT || opcode == CATTN_OP_TO_INT ||
                    opcode == CATTN_OP_NEG || opcode == CATTN_OP_ABS || opcode == CATTN_OP_NOT ||
                    opcode >= CATTN_OP_FLOOR;
    return opcode <= CATTN_OP_SIZE ? 0 : opcode == CATTN_OP_WHERE ? 3 : is_unary ? 1 : 2;
}

/* Of anything but a read or a load. `last` is the type of its last operand, or without one int. */
INLINE Type result_type(int32_t opcode, Type last) {
    if (opcode == CATTN_OP_SCORE || opcode == CATTN_OP_FLOAT || opcode == CATTN_OP_TO_FLOAT)
        return FLOAT_TYPE;
    if (opcode == CATTN_OP_BOOL || is_comparison(opcode))
        return BOOL_TYPE;
    return opcode == CATTN_OP_TO_INT ? INT_TYPE : last;
}

INLINE int32_t floor_div(int32_t a, int32_t b) {
    if (b == 0 || b == -1) /* INT32_MIN / -1 would trap */
        return (int32_t)((uint32_t)a * (uint32_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

INLINE int32_t float_to_int(float x) {
    return isnan(x) ? 0 : x >= 0x1p31F ? INT32_MAX : x <= -0x1p31F ? INT32_MIN : (int32_t)x;
}

/* An operation whose operands are ints or bools, and whose result is one too. */
INLINE int32_t apply_to_ints(int32_t opcode, int32_t type, int32_t a, int32_t b) {
    uint32_t x = (uint32_t)a, y = (uint32_t)b;
    switch (opcode) {
    case CATTN_OP_ADD:
        return (int32_t)(x + y);
    case CATTN_OP_SUB:
        return (int32_t)(x - y);
    case CATTN_OP_MUL:
        return (int32_t)(x * y);
    case CATTN_OP_MIN:
        return min32(a, b);
    case CATTN_OP_MAX:
        return max32(a, b);
    case CATTN_OP_NEG:
        return (int32_t)(0 - x);
    case CATTN_OP_ABS:
        return (int32_t)(a < 0 ? 0 - x : x);
    case CATTN_OP_LESS:
        return a < b;
    case CATTN_OP_LESS_EQUAL:
        return a <= b;
    case CATTN_OP_EQUAL:
        return a == b;
    case CATTN_OP_NOT_EQUAL:
        return a != b;
    case CATTN_OP_AND:
        return a & b;
    case CATTN_OP_OR:
        return a | b;
    case CATTN_OP_XOR:
        return a ^ b;
    case CATTN_OP_NOT:
        return a ^ (type == BOOL_TYPE ? 1 : -1);
    case CATTN_OP_FLOOR_DIV:
        return floor_div(a, b);
    case CATTN_OP_MOD:
        return b ? (int32_t)(x - (uint32_t)floor_div(a, b) * y) : 0;
    case CATTN_OP_SHIFT_LEFT:
        return y < 32 ? (int32_t)(x << y) : 0;
    case CATTN_OP_SHIFT_RIGHT:
        return a >> (y < 32 ? y : 31);
    case OP_INDEX:
        return clamp32((int32_t)(x + (a < 0 ? y : 0)), 0, b - 1);
    default: /* CATTN_OP_TO_INT of a bool */
        return a;
    }
}

/* An operation on floats, in double. A comparison gives 0 or 1. */
INLINE double apply_to_reals(int32_t opcode, double a, double b) {
    switch (opcode) {
    case CATTN_OP_ADD:
        return a + b;
    case CATTN_OP_SUB:
        return a - b;
    case CATTN_OP_MUL:
        return a * b;
    case CATTN_OP_DIV:
        return a / b;
    case CATTN_OP_MIN:
        return a <= b || isnan(a) ? a : b;
    case CATTN_OP_MAX:
        return a >= b || isnan(a) ? a : b;
    case CATTN_OP_NEG:
        return -a;
    case CATTN_OP_ABS:
        return fabs(a);
    case CATTN_OP_LESS:
        return a < b;
    case CATTN_OP_LESS_EQUAL:
        return a <= b;
    case CATTN_OP_EQUAL:
        return a == b;
    case CATTN_OP_NOT_EQUAL:
        return a != b;
    case CATTN_OP_POW:
        return pow(a, b);
    case CATTN_OP_FLOOR:
        return floor(a);
    case CATTN_OP_SQRT:
        return sqrt(a);
    case CATTN_OP_EXP:
        return exp(a);
    case CATTN_OP_EXP2:
        return exp2(a);
    case CATTN_OP_LOG:
        return log(a);
    case CATTN_OP_LOG2:
        return log2(a);
    case CATTN_OP_TANH:
        return tanh(a);
    case CATTN_OP_SIN:
        return sin(a);
    default:
        return cos(a);
    }
}

/* Any node that has operands, but for OP_LOAD. `from` is the type of a. */
INLINE Value apply_node(const Node *node, int32_t from, Value a, Value b, Value c) {
    Value result;
    if (node->opcode == CATTN_OP_WHERE)
        result = a.i ? b : c;
    else if (node->opcode == CATTN_OP_TO_FLOAT)
        result.f = (float)a.i;
    else if (from != FLOAT_TYPE)
        result.i = apply_to_ints(node->opcode, node->type, a.i, b.i);
    else if (node->opcode == CATTN_OP_TO_INT)
        result.i = float_to_int(a.f);
    else if (node->type == BOOL_TYPE)
        result.i = apply_to_reals(node->opcode, a.f, b.f) != 0;
    else
        result.f = (float)apply_to_reals(node->opcode, a.f, b.f);
    return result;
}

#endif
