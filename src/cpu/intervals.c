#include "cpu/intervals.h"

/* A load is bounded by reading all that it may read, if that is no more than this. */
enum { MOST_READS = 4096 };

static const Interval any_int = {INT32_MIN, INT32_MAX}, any_bool = {0, 1};

static bool is_point(Interval a) {
    return a.low == a.high;
}

static Interval hull(Interval a, Interval b) {
    return (Interval){min64(a.low, b.low), max64(a.high, b.high)};
}

static Interval between(int64_t a, int64_t b) {
    return (Interval){min64(a, b), max64(a, b)};
}

static Interval of_range(Range range) {
    return (Interval){range.begin, range.end - 1};
}

static Interval of_equal(Interval a, Interval b) {
    return (Interval){is_point(a) && is_point(b) && a.low == b.low,
                      a.low <= b.high && b.low <= a.high};
}

static Interval of_not(Interval a) {
    return (Interval){!a.high, !a.low};
}

/* By a divisor that is known, and above 0. */
static Interval of_division(int32_t opcode, Interval a, int32_t b) {
    Interval whole = {floor_div((int32_t)a.low, b), floor_div((int32_t)a.high, b)};
    if (opcode == CATTN_OP_FLOOR_DIV)
        return whole;
    return is_point(whole) ? (Interval){a.low - whole.low * b, a.high - whole.low * b}
                           : (Interval){0, b - 1};
}

/* Of ints, as if they did not wrap. */
static Interval of_ints(int32_t opcode, Interval a, Interval b) {
    switch (opcode) {
    case CATTN_OP_ADD:
        return (Interval){a.low + b.low, a.high + b.high};
    case CATTN_OP_SUB:
        return (Interval){a.low - b.high, a.high - b.low};
    case CATTN_OP_MUL:
        return hull(between(a.low * b.low, a.low * b.high),
                    between(a.high * b.low, a.high * b.high));
    case CATTN_OP_MIN:
        return (Interval){min64(a.low, b.low), min64(a.high, b.high)};
    case CATTN_OP_MAX:
        return (Interval){max64(a.low, b.low), max64(a.high, b.high)};
    case CATTN_OP_NEG:
        return (Interval){-a.high, -a.low};
    case CATTN_OP_ABS:
        return (Interval){max64(max64(a.low, -a.high), 0), max64(-a.low, a.high)};
    case CATTN_OP_TO_INT:
        return a;
    case CATTN_OP_FLOOR_DIV:
    case CATTN_OP_MOD:
        return is_point(b) && b.low > 0 ? of_division(opcode, a, (int32_t)b.low) : any_int;
    case OP_INDEX:
        if (a.low < 0 && a.high >= 0)
            return (Interval){0, b.high - 1};
        return (Interval){apply_to_ints(opcode, INT_TYPE, (int32_t)a.low, (int32_t)b.low),
                          apply_to_ints(opcode, INT_TYPE, (int32_t)a.high, (int32_t)b.low)};
    default:
        return any_int;
    }
}

static Interval of_bools(int32_t opcode, Interval a, Interval b) {
    switch (opcode) {
    case CATTN_OP_LESS:
        return (Interval){a.high < b.low, a.low < b.high};
    case CATTN_OP_LESS_EQUAL:
        return (Interval){a.high <= b.low, a.low <= b.high};
    case CATTN_OP_EQUAL:
        return of_equal(a, b);
    case CATTN_OP_AND:
        return (Interval){a.low & b.low, a.high & b.high};
    case CATTN_OP_OR:
        return (Interval){a.low | b.low, a.high | b.high};
    case CATTN_OP_NOT:
        return of_not(a);
    default: /* CATTN_OP_NOT_EQUAL and CATTN_OP_XOR */
        return of_not(of_equal(a, b));
    }
}

/* Whether all the memory between any two elements is the tensor's own. */
static bool has_no_gaps(const cattn_captured *tensor) {
    int64_t next = 1;
    for (int32_t axis = tensor->rank - 1; axis >= 0; axis--) {
        if (tensor->stride[axis] && tensor->stride[axis] != next)
            return false;
        next *= tensor->stride[axis] ? tensor->shape[axis] : 1;
    }
    return true;
}

static Interval of_load(const cattn_captured *tensor, Interval offsets, Interval unknown) {
    if (!is_point(offsets) && (offsets.high - offsets.low >= MOST_READS || !has_no_gaps(tensor)))
        return unknown;
    Interval values = {INT32_MAX, INT32_MIN};
    for (int64_t offset = offsets.low; offset <= offsets.high; offset++) {
        int32_t value = load_captured(tensor->data, tensor->dtype, (int32_t)offset).i;
        values = hull(values, (Interval){value, value});
    }
    return values;
}

static Interval of_leaf(const Program *program, const Node *node, Box box) {
    if (node->opcode == CATTN_OP_HEAD || node->opcode == CATTN_OP_QUERY)
        return of_range(node->opcode == CATTN_OP_HEAD ? box.heads : box.queries);
    if (node->opcode == CATTN_OP_KEY)
        return of_range(box.keys);
    int32_t value = node->opcode == CATTN_OP_BATCH ? box.sequence : value_of_leaf(program, node).i;
    return (Interval){value, value};
}

static Interval of_node(const Program *program, const Node *node, Box box, const Interval *known) {
    int32_t count = count_operands(node);
    Interval unknown = node->type == BOOL_TYPE ? any_bool : any_int;
    if (node->type == FLOAT_TYPE || (count && program->nodes[node->operands[0]].type == FLOAT_TYPE))
        return unknown;
    if (!count)
        return of_leaf(program, node, box);
    Interval a = known[node->operands[0]], b = known[node->operands[count > 1]];
    if (node->opcode == OP_LOAD)
        return of_load(&program->captured[node->tensor], a, unknown);
    if (node->opcode == CATTN_OP_WHERE)
        return a.low ? b : a.high ? hull(b, known[node->operands[2]]) : known[node->operands[2]];
    if (is_point(a) && is_point(b)) {
        int32_t value = apply_to_ints(node->opcode, node->type, (int32_t)a.low, (int32_t)b.low);
        return (Interval){value, value};
    }
    Interval bounds = (node->type == BOOL_TYPE ? of_bools : of_ints)(node->opcode, a, b);
    return bounds.low < INT32_MIN || bounds.high > INT32_MAX ? any_int : bounds;
}

int32_t cattn_bound_mask(const Program *mask_mod, Box box, Interval *intervals) {
    for (int32_t i = 0; i < mask_mod->count; i++)
        intervals[i] = of_node(mask_mod, &mask_mod->nodes[i], box, intervals);
    Interval result = intervals[mask_mod->result];
    return result.low ? FULL : result.high ? PARTIAL : HIDDEN;
}
