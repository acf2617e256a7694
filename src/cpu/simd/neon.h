/* NEON, which every 64-bit Arm processor has: 32 registers of 4 lanes. */
#ifndef CATTN_CPU_SIMD_NEON_H
#define CATTN_CPU_SIMD_NEON_H

#include <arm_neon.h>

enum { LANES = 4, TILE_VECTORS = 4 };
typedef float32x4_t Vector;

#include "cpu/simd/vector.h"

VECTOR_INLINE Vector splat(float value) {
    return vdupq_n_f32(value);
}

VECTOR_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return vfmaq_f32(c, a, b);
}

/* NEON's own instructions treat a NaN alike in both operands. */
VECTOR_INLINE Vector maximum(Vector a, Vector b) {
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

VECTOR_INLINE Vector minimum(Vector a, Vector b) {
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

VECTOR_INLINE Vector select_in_range(int32_t index, Integers begin, Integers end, Vector inside,
                                     Vector outside) {
    return vbslq_f32((uint32x4_t)((begin <= index) & (end > index)), inside, outside);
}

/* 2^-127 has an exponent field of 0, which makes it zero. A NaN is kept. */
VECTOR_INLINE Vector clamp_exponent(Vector x) {
    return vmaxq_f32(x, splat(-127));
}

VECTOR_INLINE Vector fraction(Vector x) {
    return clamp_exponent(x) - vrndmq_f32(clamp_exponent(x));
}

VECTOR_INLINE Vector times_power_of_two(Vector y, Vector x) {
    Bits exponent = (Bits)vcvtmq_s32_f32(clamp_exponent(x));
    return y * (Vector)((exponent + 127) << 23);
}

/* Interleaving the upper half of the rows with the lower rotates the bits of (row, lane) by one
 * place, so two rounds exchange the two. */
VECTOR_INLINE void transpose(Vector square[LANES]) {
    UNROLL
    for (int round = 0; round < 2; round++) {
        Vector a = square[0], b = square[1], c = square[2], d = square[3];
        square[0] = vzip1q_f32(a, c);
        square[1] = vzip2q_f32(a, c);
        square[2] = vzip1q_f32(b, d);
        square[3] = vzip2q_f32(b, d);
    }
}

VECTOR_INLINE Vector sum_each(const Vector x[LANES]) {
    return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
}

VECTOR_INLINE Vector load_bf16(const void *from) {
    return (Vector)vshll_n_u16(vld1_u16(from), 16);
}

VECTOR_INLINE Vector load_f16(const void *from) {
    return vcvt_f32_f16((float16x4_t)vld1_u16(from));
}

VECTOR_INLINE Halves sign_extend_bytes(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Halves)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(bytes)));
}

VECTOR_INLINE Integers load_bytes(const void *from) {
    return (Integers)vmovl_s16((int16x4_t)sign_extend_bytes(from));
}

VECTOR_INLINE Vector splat_f16(const void *from) {
    return vcvt_f32_f16((float16x4_t)vdup_n_u16(*(const uint16_t *)from));
}

VECTOR_INLINE void store_bf16(void *to, Vector x) {
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
    vst1_u16(to, vreinterpret_u16_bf16(vcvt_bf16_f32(x)));
#else
    vst1_u16(to, vmovn_u32((uint32x4_t)round_to_bf16(x)));
#endif
}

VECTOR_INLINE void store_f16(void *to, Vector x) {
    vst1_u16(to, (uint16x4_t)vcvt_f16_f32(x));
}

#endif
