/* The operations of a user's function that take more than a few instructions. These are never
 * launched: host/instructions.c pastes a routine's body wherever it is needed, since a call would
 * serialise Hopper's products. They have no branches, so that ptxas can interleave many.
 *
 * The precise ones work in double, and so round correctly all but very rarely. They serve fp32, and
 * any value whose last bit may pick an element of a table. */
#include "cuda/kernels/score/tanh.cuh"
#include "cuda/ptx/arithmetic.cuh"
#include "cuda/ptx/markers.cuh"

#define ROUTINE(name, type, TYPE, result)                                                          \
    extern "C" __global__ void routine_##name(void) {                                              \
        __attribute__((unused)) type a, b;                                                         \
        GET_##TYPE(operand, 0, a);                                                                 \
        GET_##TYPE(operand, 1, b);                                                                 \
        PUT_##TYPE(operand, 0, (type)(result));                                                    \
    }

/* On sizes, so that no quotient overflows. With signs that differ, a / b = ~((|a| - 1) / |b|). */
INLINE int32_t divide_down(int32_t a, int32_t b) {
    uint32_t size = a < 0 ? 0U - a : a, divisor = b < 0 ? 0U - b : b;
    bool is_negative = (a ^ b) < 0 && a != 0;
    uint32_t quotient = (size - is_negative) / max(divisor, 1U);
    return (quotient ^ -(uint32_t)is_negative) & -(uint32_t)(b != 0);
}

ROUTINE(floor_div, int32_t, INT, divide_down(a, b))
ROUTINE(mod, int32_t, INT, (a - (uint32_t)divide_down(a, b) * b) & -(uint32_t)(b != 0))

/* One step of Newton's method, unless that meets an infinity or divides by 0. */
INLINE float refine(float estimate, float residual, float derivative) {
    float refined = estimate + rough_quotient(residual, derivative);
    return isfinite(refined) && residual != 0 ? refined : estimate;
}

INLINE float divide(float a, float b) {
    float quotient = rough_quotient(a, b);
    return refine(quotient, fmaf(-quotient, b, a), b);
}

INLINE float square_root(float a) {
    float root = rough_root(a);
    return refine(root, fmaf(-root, root, a), 2 * root);
}

ROUTINE(precise_div, float, FLOAT, divide(a, b))
ROUTINE(precise_sqrt, float, FLOAT, square_root(a))

/* By the series of 2 atanh((m - 1) / (m + 1)), for a mantissa m between 0.71 and 1.41. */
INLINE double precise_log2(float a) {
    bool is_tiny = a < 0x1p-126F;
    int32_t bits = __float_as_int(a * (is_tiny ? 0x1p24F : 1)),
            exponent = (bits - 0x3f3504f3) >> 23;
    float mantissa = __int_as_float(bits - ((uint32_t)exponent << 23));
    double above = mantissa + 1.0, inverse = fast_reciprocal(mantissa + 1);
    double z = (mantissa - 1) * fma(fma(-above, inverse, 1.0), inverse, inverse), sum = 1 / 15.0;
#pragma unroll
    for (int power = 13; power > 0; power -= 2)
        sum = fma(sum, z * z, 1.0 / power);
    double result = fma(sum * z, 2 * M_LOG2E, (double)(exponent - 24 * is_tiny));
    float special = rough_log2(a);
    return result + choose(isfinite(special), 0, special);
}

INLINE double precise_exp2(double a) {
    double bounded = fmin(fmax(a, -200.0), 200.0), whole = rint(bounded);
    double x = (bounded - whole) * M_LN2, sum = choose(isnan(a), NAN, 1);
#pragma unroll
    for (int power = 11; power > 0; power--)
        sum = fma(sum, x * (1.0 / power), 1.0);
    return sum * __hiloint2double(((int32_t)whole + 1023) << 20, 0);
}

ROUTINE(precise_log2, float, FLOAT, precise_log2(a))
ROUTINE(precise_log, float, FLOAT, precise_log2(a) * M_LN2)
ROUTINE(precise_exp2, float, FLOAT, precise_exp2(a))
ROUTINE(precise_exp, float, FLOAT, precise_exp2(a *M_LOG2E))

/* C's pow, from |a|^b. */
INLINE float signed_power(float a, float b, float size) {
    bool is_whole = floorf(b) == b, is_odd = is_whole & (floorf(b / 2) != b / 2);
    bool is_one = (b == 0) | (a == 1) | ((a == -1) & !isnan(b));
    size = choose(is_one, 1, size);
    size = is_odd ? copysignf(size, a) : size;
    return (a < 0) & (a > -INFINITY) & !is_whole ? NAN : size;
}

ROUTINE(pow, float, FLOAT, signed_power(a, b, fast_exp2(b *rough_log2(fabsf(a)))))
ROUTINE(precise_pow, float, FLOAT, signed_power(a, b, precise_exp2(b *precise_log2(fabsf(a)))))

/* The same angle within half a turn of 0, where the instructions are accurate. */
INLINE float reduce_angle(float a) {
    const float turn = 2 * M_PI, rest = 2 * M_PI - turn;
    float turns = rintf(a * (1 / turn));
    return fmaf(turns, -rest, fmaf(turns, -turn, a));
}

/* Of so many half turns. */
INLINE double precise_sine(double halves) {
    double whole = rint(halves), x = (halves - whole) * M_PI, sum = 1;
#pragma unroll
    for (int power = 17; power > 1; power -= 2)
        sum = fma(sum, x * x * (-1.0 / (power * (power - 1))), 1.0);
    return sum * (rint(whole / 2) == whole / 2 ? x : -x);
}

ROUTINE(sin, float, FLOAT, __sinf(reduce_angle(a)))
ROUTINE(cos, float, FLOAT, __cosf(reduce_angle(a)))
ROUTINE(precise_sin, float, FLOAT, precise_sine(a *M_1_PI))
ROUTINE(precise_cos, float, FLOAT, precise_sine(a *M_1_PI + 0.5))

ROUTINE(small_tanh, float, FLOAT, tanh_of_small(a))
ROUTINE(tanh, float, FLOAT, choose(fabsf(a) > SMALL_FOR_TANH, tanh_of_large(a), tanh_of_small(a)))
