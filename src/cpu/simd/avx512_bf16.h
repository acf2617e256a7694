/* AVX-512 BF16: a lane of an operand holds two bf16, and one instruction sums both products. */
#ifndef CATTN_CPU_SIMD_AVX512_BF16_H
#define CATTN_CPU_SIMD_AVX512_BF16_H

#include "cpu/simd/avx512.h"

#define WORD_ELEMENTS 2

VECTOR_INLINE Vector multiply_add_words(Vector a, Vector b, Vector sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

VECTOR_INLINE Vector words_along(const Vector x[WORD_ELEMENTS]) {
    return (Vector)_mm512_cvtne2ps_pbh(x[1], x[0]);
}

VECTOR_INLINE Vector words_across(const Vector x[WORD_ELEMENTS]) {
    const Integers lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vector)_mm512_permutexvar_epi16((__m512i)(lane | (lane + LANES) << 16),
                                            (__m512i)words_along(x));
}

VECTOR_INLINE void store_along(float *words, int64_t index, Vector x) {
    store_bf16((uint16_t *)words + index, x);
}

#endif
