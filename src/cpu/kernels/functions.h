/* The operations of a user's function, each over a run of vectors. They mean what
 * base/operations.h says, and go there lane by lane for what is rare or must be rounded exactly. */
#ifndef CATTN_CPU_KERNELS_FUNCTIONS_H
#define CATTN_CPU_KERNELS_FUNCTIONS_H

#include "cpu/kernels/weights.h"

/* ---- One vector ------------------------------------------------------------------------------ */

VECTOR_INLINE Integers choose_ints(Integers condition, Integers yes, Integers no) {
    return (Integers)choose(condition, (Vector)yes, (Vector)no);
}

VECTOR_INLINE Integers is_nan(Vector x) {
    return (Integers)magnitude(x) > 0x7f800000;
}

VECTOR_INLINE Integers saturated_ints(Vector x) {
    Integers fits = magnitude(x) < 0x1p31F;
    Integers whole = __builtin_convertvector(choose(fits, x, splat(0)), Integers);
    return choose_ints(fits | is_nan(x), whole, (x < 0) ^ INT32_MAX);
}

VECTOR_INLINE Vector floors(Vector x) {
    Vector whole = __builtin_convertvector(saturated_ints(x), Vector);
    return choose((magnitude(x) < 0x1p23F) & (whole != x), choose(whole > x, whole - 1, whole), x);
}

/* A double's quotient of two ints is never rounded to the next whole number. */
VECTOR_INLINE Bits floor_quotients(Integers a, Integers b) {
    Integers is_special = (b == 0) | (b == -1), divisor = choose_ints(is_special, -is_special, b);
    Doubles above, below;
    for (int lane = 0; lane < LANES; lane++) { /* GCC 12 crashes on the whole vector at -O0 */
        above[lane] = a[lane];
        below[lane] = divisor[lane];
    }
    Integers whole = __builtin_convertvector(above / below, Integers);
    whole += (whole * divisor != a) & ((a ^ divisor) < 0);
    return (Bits)choose_ints(is_special, (Integers)((Bits)a * (Bits)b), whole);
}

VECTOR_INLINE Bits floor_remainders(Integers a, Integers b) {
    return ((Bits)a - floor_quotients(a, b) * (Bits)b) & (Bits)(b != 0);
}

VECTOR_INLINE Integers clamped_indices(Integers index, Integers size) {
    index += (index < 0) & size;
    return choose_ints(index < size, index & (index > 0), size - 1);
}

VECTOR_INLINE Vector powers_of_two(Vector x) {
    x = minimum(splat(128), x);
    raise_two(1, &x);
    return x;
}

/* x = 2^e m with m near 1, and log m = 2 atanh(r) for r = (m - 1) / (m + 1). */
VECTOR_INLINE Vector binary_logarithms(Vector x) {
    Integers is_subnormal = x < FLT_MIN;
    Bits bits = (Bits)choose(is_subnormal, x * 0x1p23F, x);
    Integers e = (Integers)(bits - bits_of_float(0.70710678F)) >> 23;
    Vector m = (Vector)(bits - ((Bits)e << 23)), r = (m - 1) / (m + 1), series = splat(0);
    UNROLL
    for (int power = 9; power > 0; power -= 2)
        series = multiply_add(series, r * r, splat((float)(2 * LOG2_E / power)));
    Vector y = multiply_add(series, r, __builtin_convertvector(e - (is_subnormal & 23), Vector));
    Vector special = choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), x));
    return choose((x > 0) & (x < INFINITY), y, special);
}

VECTOR_INLINE Vector hyperbolic_tangents(Vector x) {
    Integers is_far = magnitude(x) > 1;
    Vector near = x * near_tanh_over(x);
    return is_any(is_far) ? choose(is_far, far_tanh(x), near) : near;
}

static Vector lane_by_lane(int32_t opcode, Vector a, Vector b) {
    for (int lane = 0; lane < LANES; lane++)
        a[lane] = (float)apply_to_reals(opcode, a[lane], b[lane]);
    return a;
}

/* The other lanes stay as they are, so that a pair's bits do not depend on its neighbours. */
VECTOR_INLINE Vector mend(Vector y, Integers is_wrong, int32_t opcode, Vector a, Vector b) {
    return is_any(is_wrong) ? choose(is_wrong, lane_by_lane(opcode, a, b), y) : y;
}

VECTOR_INLINE Vector square_roots(Vector x) {
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = x[lane] < 0 ? NAN : sqrtf(x[lane]);
    return x;
}

VECTOR_INLINE Vector powers(Vector a, Vector b) {
    Integers is_usual = (magnitude(a) > 0) & (magnitude(a) < INFINITY) & (magnitude(b) < 0x1p23F);
    Integers whole = saturated_ints(b);
    Vector size = powers_of_two(b * binary_logarithms(magnitude(a)));
    Vector of_negative = choose(__builtin_convertvector(whole, Vector) == b,
                                (Vector)((Bits)size ^ (Bits)whole << 31), splat(NAN));
    return mend(choose(a < 0, of_negative, size), ~is_usual, CATTN_OP_POW, a, b);
}

/* sin(x + shift pi) = (-1)^n sin(r), where r = x + (shift - n) pi is within pi / 2 of 0. */
VECTOR_INLINE Vector sines(int32_t opcode, Vector x) {
    const double pi = 3.141592653589793, shift = opcode == CATTN_OP_COS ? 0.5 : 0;
    Integers is_usual = magnitude(x) < 0x1p21F;
    Doubles turns =
        __builtin_convertvector(choose(is_usual, x, splat(0)), Doubles) * (1 / pi) + shift;
    Doubles n = (turns + 0x1.8p52) - 0x1.8p52;
    Vector r = __builtin_convertvector((turns - n) * pi, Vector), series = splat(1);
    UNROLL
    for (int power = 13; power > 1; power -= 2) /* Taylor's */
        series = multiply_add(series, r * r * (-1.0F / (float)(power * (power - 1))), splat(1));
    Bits signs = (Bits) __builtin_convertvector(n, Integers) << 31;
    return mend((Vector)((Bits)(series * r) ^ signs), ~is_usual, opcode, x, x);
}

/* ---- A run of vectors ------------------------------------------------------------------------ */

/* An instruction's arrays, at one vector of rows. */
typedef struct Arrays {
    Value *to;
    const Value *a, *b, *c;
    int64_t to_stride, a_stride, b_stride, c_stride, count;
} Arrays;

/* Stores an expression of the operands a, b and c, which are vectors of the given type. */
#define EACH(Type, expression)                                                                     \
    for (int64_t i = 0; i < run.count; i++) {                                                      \
        Type a = (Type)load(run.a + i * run.a_stride), b = (Type)load(run.b + i * run.b_stride);   \
        Type c = (Type)load(run.c + i * run.c_stride);                                             \
        (void)b, (void)c;                                                                          \
        store(run.to + i * run.to_stride, (Vector)(expression));                                   \
    }                                                                                              \
    return true

/* These return false for an operation that they do not have. A comparison's lanes are 0 or -1. */
// clang-format off
VECTOR_INLINE bool run_on_ints(const Node *node, Arrays run) {
    switch (node->opcode) {
    case CATTN_OP_TO_FLOAT:    EACH(Integers, __builtin_convertvector(a, Vector));
    case CATTN_OP_TO_INT:      EACH(Integers, a);
    case CATTN_OP_WHERE:       EACH(Integers, choose_ints(a != 0, b, c));
    case CATTN_OP_ADD:         EACH(Bits, a + b);
    case CATTN_OP_SUB:         EACH(Bits, a - b);
    case CATTN_OP_MUL:         EACH(Bits, a * b);
    case CATTN_OP_MIN:         EACH(Integers, choose_ints(a < b, a, b));
    case CATTN_OP_MAX:         EACH(Integers, choose_ints(a > b, a, b));
    case CATTN_OP_NEG:         EACH(Bits, -a);
    case CATTN_OP_ABS:         EACH(Integers, choose_ints(a < 0, (Integers)-(Bits)a, a));
    case CATTN_OP_LESS:        EACH(Integers, -(a < b));
    case CATTN_OP_LESS_EQUAL:  EACH(Integers, -(a <= b));
    case CATTN_OP_EQUAL:       EACH(Integers, -(a == b));
    case CATTN_OP_NOT_EQUAL:   EACH(Integers, -(a != b));
    case CATTN_OP_AND:         EACH(Bits, a & b);
    case CATTN_OP_OR:          EACH(Bits, a | b);
    case CATTN_OP_XOR:         EACH(Bits, a ^ b);
    case CATTN_OP_NOT:         EACH(Integers, a ^ (node->type == BOOL_TYPE ? 1 : -1));
    case CATTN_OP_FLOOR_DIV:   EACH(Integers, floor_quotients(a, b));
    case CATTN_OP_MOD:         EACH(Integers, floor_remainders(a, b));
    case CATTN_OP_SHIFT_LEFT:  EACH(Bits, a << (b & 31) & (Bits)(b < 32));
    case CATTN_OP_SHIFT_RIGHT: EACH(Integers, a >> ((b | ((Bits)b > 31)) & 31));
    case OP_INDEX:             EACH(Integers, clamped_indices(a, b));
    default:                   return false;
    }
}

VECTOR_INLINE bool run_on_floats(const Node *node, Arrays run) {
    switch (node->opcode) {
    case CATTN_OP_TO_INT:     EACH(Vector, saturated_ints(a));
    case CATTN_OP_ADD:        EACH(Vector, a + b);
    case CATTN_OP_SUB:        EACH(Vector, a - b);
    case CATTN_OP_MUL:        EACH(Vector, a * b);
    case CATTN_OP_DIV:        EACH(Vector, a / b);
    case CATTN_OP_MIN:        EACH(Vector, choose((a <= b) | is_nan(a), a, b));
    case CATTN_OP_MAX:        EACH(Vector, choose((a >= b) | is_nan(a), a, b));
    case CATTN_OP_NEG:        EACH(Vector, -a);
    case CATTN_OP_ABS:        EACH(Vector, magnitude(a));
    case CATTN_OP_LESS:       EACH(Vector, -(a < b));
    case CATTN_OP_LESS_EQUAL: EACH(Vector, -(a <= b));
    case CATTN_OP_EQUAL:      EACH(Vector, -(a == b));
    case CATTN_OP_NOT_EQUAL:  EACH(Vector, -(a != b));
    case CATTN_OP_FLOOR:      EACH(Vector, floors(a));
    case CATTN_OP_SQRT:       EACH(Vector, square_roots(a));
    case OP_UNLESS_HIDDEN:    EACH(Vector, choose(a == -INFINITY, splat(0), b * c));
    default:                  return false;
    }
}

/* Within a few units of the last place, or for EXP and POW of that of the exponent. */
VECTOR_INLINE bool approximate(const Node *node, Arrays run) {
    switch (node->decides ? 0 : node->opcode) {
    case CATTN_OP_EXP:  EACH(Vector, powers_of_two(a * (float)LOG2_E));
    case CATTN_OP_EXP2: EACH(Vector, powers_of_two(a));
    case CATTN_OP_LOG:  EACH(Vector, binary_logarithms(a) * (float)(1 / LOG2_E));
    case CATTN_OP_LOG2: EACH(Vector, binary_logarithms(a));
    case CATTN_OP_POW:  EACH(Vector, powers(a, b));
    case CATTN_OP_TANH: EACH(Vector, hyperbolic_tangents(a));
    case CATTN_OP_SIN:
    case CATTN_OP_COS:  EACH(Vector, sines(node->opcode, a));
    default:            EACH(Vector, lane_by_lane(node->opcode, a, b));
    }
}
// clang-format on

VECTOR_INLINE void gather(const void *data, int32_t dtype, Arrays run) {
    for (int64_t i = 0; i < run.count; i++) {
        UNROLL
        for (int lane = 0; lane < LANES; lane++)
            run.to[i * run.to_stride + lane] =
                load_captured(data, dtype, run.a[i * run.a_stride + lane].i);
    }
}

static void run_load(const cattn_captured *tensor, Arrays run) {
    if (tensor->dtype == CATTN_F32)
        gather(tensor->data, CATTN_F32, run);
    else if (tensor->dtype == CATTN_BF16)
        gather(tensor->data, CATTN_BF16, run);
    else
        gather(tensor->data, tensor->dtype, run);
}

/* Neighbouring sums may overlap, and a load that straddles a recent store waits for it. So they are
 * taken far apart. */
static void add_products(Arrays run) {
    int64_t spacing = run.to_stride ? LANES : 1;
    Vector sum = splat(0);
    for (int64_t first = 0; first < spacing; first++) {
        for (int64_t i = first; i < run.count; i += spacing) {
            Vector a = load(run.a + i * run.a_stride);
            Vector product = choose(a == 0, a, a * load(run.b + i * run.b_stride));
            if (run.to_stride)
                store(run.to + i * run.to_stride, load(run.to + i * run.to_stride) + product);
            else
                sum += product;
        }
    }
    store(run.to, load(run.to) + sum);
}

static void spread(Arrays run) {
    for (int64_t i = 0; i < run.count * LANES; i++)
        store(run.to + i * LANES, (Vector)((Integers){0} + run.a[i].i));
}

static void count_true(Arrays run) {
    Integers sum = {0};
    for (int64_t i = 0; i < run.count; i++)
        sum += (Integers)load(run.a + i * run.a_stride);
    store(run.to, (Vector)sum);
}

static void execute(const Instruction *instructions, int32_t length, int32_t lane, int32_t count) {
    for (const Instruction *it = instructions; it < instructions + length; it++) {
        const Node *node = &it->node;
        Arrays run = {at_lane(it->to, lane), at_lane(it->a, lane), at_lane(it->b, lane),
                      at_lane(it->c, lane),  it->to.stride,        it->a.stride,
                      it->b.stride,          it->c.stride,         count};
        if (node->opcode == OP_LOAD)
            run_load(it->tensor, run);
        else if (node->opcode == OP_ADD_PRODUCT)
            add_products(run);
        else if (node->opcode == OP_SPREAD)
            spread(run);
        else if (node->opcode == OP_COUNT)
            count_true(run);
        else if (!it->takes_floats)
            run_on_ints(node, run);
        else if (!run_on_floats(node, run))
            approximate(node, run);
    }
}

#endif
