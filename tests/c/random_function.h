/* Building score and mask functions by hand, or at random. It needs only the public header. */
#ifndef CATTN_TESTS_RANDOM_FUNCTION_H
#define CATTN_TESTS_RANDOM_FUNCTION_H

#include "cattn.h"

#include <math.h>
#include <stdlib.h>

/* A wild float may be anything, so it only ever decides. A tame one is within a few dozen of 0 and
 * smooth in the score, so two back ends must agree on it closely. */
typedef enum Sort { AN_INT, A_BOOL, A_WILD_FLOAT, A_TAME_FLOAT, SORTS } Sort;

typedef struct Draft {
    cattn_function function;
    cattn_operation operations[CATTN_MAX_OPERATIONS];
    cattn_captured captured[CATTN_MAX_CAPTURED];

    /* For random ones. */
    int64_t (*between)(int64_t least, int64_t most);
    void *(*allocate)(size_t bytes);
    int32_t size, latest[SORTS]; /* one past an operation of each sort, or 0 */
} Draft;

/* ---- By hand --------------------------------------------------------------------------------- */

static inline int32_t add_operation(Draft *d, cattn_operation operation) {
    d->function = (cattn_function){sizeof d->function, d->operations, d->function.operation_count,
                                   d->captured, d->function.captured_count};
    if (d->size++ >= CATTN_MAX_OPERATIONS)
        abort();
    d->operations[d->function.operation_count] = operation;
    return (int32_t)d->function.operation_count++;
}

/* OP(d, ADD, a, b) */
#define OP(d, name, ...)                                                                           \
    add_operation(d, (cattn_operation){CATTN_OP_##name, {__VA_ARGS__}, 0, 0, 0})
#define ARGUMENT(d, name) OP(d, name, 0)
#define READ(d, t, ...) add_operation(d, (cattn_operation){CATTN_OP_READ, {__VA_ARGS__}, t, 0, 0})

static inline int32_t an_int(Draft *d, int32_t value) {
    return add_operation(d, (cattn_operation){.opcode = CATTN_OP_INT, .integer = value});
}

static inline int32_t a_float(Draft *d, float value) {
    return add_operation(d, (cattn_operation){.opcode = CATTN_OP_FLOAT, .number = value});
}

static inline int32_t apply(Draft *d, int64_t opcode, int32_t a, int32_t b) {
    return add_operation(d, (cattn_operation){.opcode = (int32_t)opcode, .operands = {a, b}});
}

static inline int64_t captured_elements(const cattn_captured *tensor) {
    int64_t elements = 1;
    for (int32_t axis = 0; axis < tensor->rank; axis++)
        elements *= tensor->shape[axis];
    return elements;
}

static inline cattn_captured contiguous(void *data, int32_t dtype, int32_t rank,
                                        const int64_t shape[]) {
    cattn_captured tensor = {.data = data, .dtype = dtype, .rank = rank};
    for (int64_t axis = rank - 1, stride = 1; axis >= 0; stride *= shape[axis--]) {
        tensor.shape[axis] = shape[axis];
        tensor.stride[axis] = stride;
    }
    return tensor;
}

static inline int32_t capture(Draft *d, cattn_captured tensor) {
    d->captured[d->function.captured_count] = tensor;
    return (int32_t)d->function.captured_count++;
}

/* ---- At random ------------------------------------------------------------------------------- */

#define DRAW(d, type, ...)                                                                         \
    ((const type[]){                                                                               \
        __VA_ARGS__})[(d)->between(0, sizeof((const type[]){__VA_ARGS__}) / sizeof(type) - 1)]

static inline Sort sort_of_dtype(int32_t dtype) {
    return dtype <= CATTN_F16 ? A_TAME_FLOAT : dtype == CATTN_BOOL ? A_BOOL : AN_INT;
}

/* Integers and bools come in runs, as the numbers of documents do. */
static inline void fill_captured(Draft *d, char *data, cattn_dtype dtype, int64_t count) {
    int64_t bytes = (int64_t)cattn_dtype_bytes(dtype), run = DRAW(d, int64_t, 1, 20, 100),
            value = 0;
    for (int64_t i = 0; i < count; i++) {
        float number = (float)d->between(-15, 15) / 8;
        value = d->between(1, run) == 1 ? d->between(-2, 4) : value;
        if (sort_of_dtype(dtype) == A_TAME_FLOAT)
            cattn_convert(data + i * bytes, dtype, &number, CATTN_F32, 1);
        for (int64_t byte = 0; sort_of_dtype(dtype) != A_TAME_FLOAT && byte < bytes; byte++)
            data[i * bytes + byte] = (char)((uint64_t)value >> 8 * byte);
    }
}

/* Any axis may be reversed or broadcast, and the elements may have gaps between them. */
static inline cattn_captured random_captured(Draft *d, Sort sort) {
    cattn_dtype dtype = sort == A_BOOL   ? CATTN_BOOL
                        : sort == AN_INT ? DRAW(d, cattn_dtype, CATTN_U8, CATTN_I32, CATTN_I64)
                                         : DRAW(d, cattn_dtype, CATTN_F32, CATTN_BF16, CATTN_F16);
    cattn_captured tensor = {.dtype = dtype, .rank = DRAW(d, int32_t, 0, 1, 1, 1, 1, 2, 2, 3, 8)};
    int64_t most = tensor.rank < 2 ? 300 : tensor.rank < 4 ? 24 : 3;
    int64_t count = DRAW(d, int64_t, 1, 1, 1, 2), first = 0;
    for (int32_t axis = tensor.rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = d->between(1, most);
        tensor.stride[axis] = count * DRAW(d, int64_t, 1, 1, 1, 1, -1, 0);
        first += tensor.stride[axis] < 0 ? count * (tensor.shape[axis] - 1) : 0;
        count *= tensor.stride[axis] ? tensor.shape[axis] : 1;
    }
    char *data = d->allocate((size_t)count * cattn_dtype_bytes(dtype));
    fill_captured(d, data, dtype, count);
    tensor.data = data + (size_t)first * cattn_dtype_bytes(dtype);
    return tensor;
}

// NOLINTBEGIN(misc-no-recursion): an expression's depth falls with each level
static inline int32_t draw(Draft *d, Sort sort, int depth);

static inline int32_t draw_read(Draft *d, Sort sort, int depth) {
    int32_t t = (int32_t)d->between(0, CATTN_MAX_CAPTURED - 1);
    if (t >= d->function.captured_count)
        t = capture(d, random_captured(d, sort));
    if (sort_of_dtype(d->captured[t].dtype) != sort)
        return draw(d, sort, 0);
    cattn_operation read = {.opcode = CATTN_OP_READ, .tensor = t};
    for (int32_t axis = 0; axis < d->captured[t].rank; axis++, d->size++)
        read.operands[axis] = draw(d, AN_INT, d->captured[t].rank < 4 ? depth : 0);
    return add_operation(d, read);
}

static inline int32_t draw_leaf(Draft *d, Sort sort) {
    if (sort == A_BOOL)
        return add_operation(
            d, (cattn_operation){CATTN_OP_BOOL, .integer = (int32_t)d->between(0, 3)});
    if (sort == A_WILD_FLOAT)
        return a_float(d, DRAW(d, float, 0, 0.5F, -1, 3, 40, 1e20F, -3e9F, INFINITY, NAN));
    if (sort == A_TAME_FLOAT)
        return d->between(0, 1) ? ARGUMENT(d, SCORE) : a_float(d, (float)d->between(-15, 15) / 8);
    int32_t t = (int32_t)d->between(0, 50);
    if (t < d->function.captured_count && d->captured[t].rank)
        return add_operation(
            d, (cattn_operation){CATTN_OP_SIZE, .tensor = t, .integer = d->captured[t].rank - 1});
    if (d->between(0, 3) == 0)
        return an_int(d,
                      DRAW(d, int32_t, 0, 1, -1, 2, 3, 7, 32, 64, 100, -70, INT32_MAX, INT32_MIN));
    return apply(d,
                 DRAW(d, int, CATTN_OP_BATCH, CATTN_OP_HEAD, CATTN_OP_QUERY, CATTN_OP_QUERY,
                      CATTN_OP_KEY, CATTN_OP_KEY),
                 0, 0);
}

static inline int32_t draw_binary(Draft *d, int64_t opcode, Sort sort, int depth) {
    int32_t a = draw(d, sort, depth);
    return apply(d, opcode, a, draw(d, sort, depth));
}

static inline int32_t draw_int(Draft *d, int depth) {
    int32_t query = ARGUMENT(d, QUERY);
    switch (d->between(0, 7)) {
    case 0:
        return OP(d, TO_INT, draw(d, DRAW(d, Sort, A_BOOL, A_WILD_FLOAT), depth));
    case 1:
    case 2:
        return OP(d, SUB, query, ARGUMENT(d, KEY));
    case 3:
    case 4:
        return draw_binary(d, d->between(CATTN_OP_ADD, CATTN_OP_ABS), AN_INT, depth);
    default:
        return draw_binary(d, d->between(CATTN_OP_AND, CATTN_OP_SHIFT_RIGHT), AN_INT, depth);
    }
}

static inline int32_t draw_bool(Draft *d, int depth) {
    if (d->between(0, 2) == 0)
        return draw_binary(d, d->between(CATTN_OP_EQUAL, CATTN_OP_NOT), A_BOOL, depth);
    return draw_binary(d, d->between(CATTN_OP_LESS, CATTN_OP_NOT_EQUAL),
                       DRAW(d, Sort, AN_INT, AN_INT, A_WILD_FLOAT), depth);
}

/* What could be subnormal becomes 0, since only some processors flush it. */
static inline int32_t draw_wild_float(Draft *d, int depth) {
    if (d->between(0, 2) == 0)
        return OP(d, TO_FLOAT, draw(d, DRAW(d, Sort, AN_INT, AN_INT, A_BOOL), depth));
    int64_t opcode = d->between(0, 2) ? d->between(CATTN_OP_DIV, CATTN_OP_COS)
                                      : d->between(CATTN_OP_ADD, CATTN_OP_ABS);
    int32_t x = draw_binary(d, opcode, A_WILD_FLOAT, depth), size = OP(d, ABS, x);
    int32_t is_tiny = OP(d, LESS, size, a_float(d, 1e-30F));
    return OP(d, WHERE, is_tiny, a_float(d, 0), x);
}

/* Only what is exact meets a corner, so every back end takes the same side of it. */
static inline int32_t draw_tame_float(Draft *d, int depth) {
    int64_t choice = d->between(0, 9);
    if (choice == 0)
        return OP(d, SIN, OP(d, TO_FLOAT, draw(d, AN_INT, depth)));
    if (choice == 1) {
        int32_t a = draw_leaf(d, A_TAME_FLOAT);
        return apply(d, d->between(CATTN_OP_MIN, CATTN_OP_ABS), a, a_float(d, 0.3F));
    }
    int32_t a = draw(d, A_TAME_FLOAT, depth);
    if (choice < 4)
        return apply(d, CATTN_OP_ADD + choice % 2, a, draw(d, A_TAME_FLOAT, depth));
    int32_t small = apply(d, d->between(CATTN_OP_TANH, CATTN_OP_COS), a, 0);
    if (choice < 6)
        return OP(d, MUL, small, draw(d, A_TAME_FLOAT, depth));
    int32_t positive = OP(d, ADD, small, a_float(d, 2));
    if (choice == 6)
        return OP(d, DIV, draw(d, A_TAME_FLOAT, depth), positive);
    if (choice == 7)
        return OP(d, POW, positive, OP(d, TANH, draw(d, A_TAME_FLOAT, depth)));
    int64_t opcode = d->between(CATTN_OP_SQRT, CATTN_OP_LOG2);
    return apply(d, opcode, opcode == CATTN_OP_EXP || opcode == CATTN_OP_EXP2 ? small : positive,
                 0);
}

static inline int32_t draw(Draft *d, Sort sort, int depth) {
    static int32_t (*const draw_own[SORTS])(Draft *, int) = {draw_int, draw_bool, draw_wild_float,
                                                             draw_tame_float};
    int64_t choice = d->between(0, 11);
    if (choice == 0 && d->latest[sort])
        return d->latest[sort] - 1;
    if (depth == 0 || d->size > CATTN_MAX_OPERATIONS / 2)
        return draw_leaf(d, sort);
    int32_t made;
    if (choice == 1) {
        int32_t condition = draw(d, A_BOOL, depth - 1), chosen = draw(d, sort, depth - 1);
        made = OP(d, WHERE, condition, chosen, draw(d, sort, depth - 1));
    } else if (choice < (sort == A_TAME_FLOAT ? 6 : 4) && sort != A_WILD_FLOAT) {
        made = draw_read(d, sort, depth - 1);
    } else {
        made = draw_own[sort](d, depth - 1);
    }
    d->latest[sort] = made + 1;
    return made;
}
// NOLINTEND(misc-no-recursion)

/* Each takes a draft that has only `between` and `allocate`. */
static inline const cattn_function *random_score_mod(Draft *d) {
    int32_t score = ARGUMENT(d, SCORE), other = draw(d, A_TAME_FLOAT, (int)d->between(1, 4));
    int32_t result = apply(d, DRAW(d, int, CATTN_OP_ADD, CATTN_OP_ADD, CATTN_OP_NEG), other, score);
    if (d->between(0, 3) == 0) {
        int32_t is_visible = draw(d, A_BOOL, 2);
        OP(d, WHERE, is_visible, result, a_float(d, -INFINITY));
    }
    return &d->function;
}

/* Half are a band, so that some tiles are hidden and some full. */
static inline const cattn_function *random_mask_mod(Draft *d) {
    int32_t drawn = draw(d, A_BOOL, (int)d->between(1, 5)), query = ARGUMENT(d, QUERY);
    int32_t distance = OP(d, ABS, OP(d, SUB, query, ARGUMENT(d, KEY)));
    int32_t is_near = OP(d, LESS, distance, an_int(d, (int32_t)d->between(1, 200)));
    apply(d, d->between(CATTN_OP_AND, CATTN_OP_XOR), d->between(0, 1) ? drawn : is_near, drawn);
    if (d->between(0, 3))
        return &d->function;
    OP(d, OR, drawn, is_near);
    return &d->function;
}

#endif
