/* NEON with BF16: a lane of an operand holds two bf16, and one instruction sums both products. */
#ifndef CATTN_CPU_SIMD_NEON_BF16_H
#define CATTN_CPU_SIMD_NEON_BF16_H

#include "cpu/simd/neon.h"

#define WORD_ELEMENTS 2

/* It takes subnormals for zero, and rounds to odd. That loses one more bit than rounding to
 * nearest, but has no bias either, and only one step's terms are ever summed so. */
VECTOR_INLINE Vector multiply_add_words(Vector a, Vector b, Vector sum) {
    return vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

VECTOR_INLINE Vector words_along(const Vector x[WORD_ELEMENTS]) {
    return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(x[0]), x[1]));
}

VECTOR_INLINE Vector words_across(const Vector x[WORD_ELEMENTS]) {
    return (Vector)vzip1q_u16(vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(x[0])),
                              vreinterpretq_u16_bf16(vcvtq_low_bf16_f32(x[1])));
}

VECTOR_INLINE void store_along(float *words, int64_t index, Vector x) {
    store_bf16((uint16_t *)words + index, x);
}

#endif
