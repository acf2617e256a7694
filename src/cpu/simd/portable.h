/* Four lanes in the compiler's generic vectors, which it maps to whatever the processor has. */
#ifndef CATTN_CPU_SIMD_PORTABLE_H
#define CATTN_CPU_SIMD_PORTABLE_H

enum { LANES = 4, TILE_VECTORS = 2 };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

#include "cpu/simd/vector.h"

VECTOR_INLINE Vector splat(float value) {
    return (Vector){value, value, value, value};
}

VECTOR_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return a * b + c;
}

VECTOR_INLINE Vector maximum(Vector a, Vector b) {
    return choose(a > b, a, b);
}

VECTOR_INLINE Vector minimum(Vector a, Vector b) {
    return choose(a < b, a, b);
}

VECTOR_INLINE Vector select_in_range(int32_t index, Integers begin, Integers end, Vector inside,
                                     Vector outside) {
    return choose((begin <= index) & (end > index), inside, outside);
}

/* No lower than -127, whose power of two has an exponent field of 0. NaN gives that too. */
VECTOR_INLINE Integers floor_of_exponent(Vector x) {
    x = maximum(x, splat(-127));
    Integers truncated = __builtin_convertvector(x, Integers);
    return truncated + (__builtin_convertvector(truncated, Vector) > x);
}

VECTOR_INLINE Vector fraction(Vector x) {
    return maximum(splat(-127), x) - __builtin_convertvector(floor_of_exponent(x), Vector);
}

VECTOR_INLINE Vector times_power_of_two(Vector y, Vector x) {
    return y * (Vector)((floor_of_exponent(x) + 127) << 23);
}

VECTOR_INLINE void transpose(Vector square[LANES]) {
    Vector a = square[0], b = square[1], c = square[2], d = square[3];
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = (Vector){a[i], b[i], c[i], d[i]};
}

VECTOR_INLINE Vector sum_each(const Vector x[LANES]) {
    Vector square[LANES] = {x[0], x[1], x[2], x[3]};
    transpose(square);
    return (square[0] + square[1]) + (square[2] + square[3]);
}

VECTOR_INLINE Vector load_bf16(const void *from) {
    const uint16_t *half = from;
    return (Vector)((Bits){half[0], half[1], half[2], half[3]} << 16);
}

VECTOR_INLINE Vector load_f16(const void *from) {
    uint16_t half[LANES];
    memcpy(half, from, sizeof half);
    return (Vector){f16_to_float(half[0]), f16_to_float(half[1]), f16_to_float(half[2]),
                    f16_to_float(half[3])};
}

VECTOR_INLINE Halves sign_extend_bytes(const void *from) {
    const int8_t *byte = from;
    return (Halves){byte[0], byte[1], byte[2], byte[3]};
}

VECTOR_INLINE Integers load_bytes(const void *from) {
    const int8_t *byte = from;
    return (Integers){byte[0], byte[1], byte[2], byte[3]};
}

VECTOR_INLINE Vector splat_f16(const void *from) {
    return splat(f16_to_float(*(const uint16_t *)from));
}

VECTOR_INLINE void store_bf16(void *to, Vector x) {
    Bits rounded = round_to_bf16(x);
    for (int i = 0; i < LANES; i++)
        ((uint16_t *)to)[i] = (uint16_t)rounded[i];
}

VECTOR_INLINE void store_f16(void *to, Vector x) {
    for (int i = 0; i < LANES; i++)
        ((uint16_t *)to)[i] = float_to_f16(x[i]);
}

#endif
