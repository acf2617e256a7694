/* AVX-512 F, DQ, BW and VL: 32 registers of 16 lanes. */
#ifndef CATTN_CPU_SIMD_AVX512_H
#define CATTN_CPU_SIMD_AVX512_H

#include <immintrin.h>

enum { LANES = 16, TILE_VECTORS = 4 };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

#define HAS_SCALE_NIBBLES
#include "cpu/simd/vector.h"

VECTOR_INLINE Vector splat(float value) {
    return _mm512_set1_ps(value);
}

VECTOR_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm512_fmadd_ps(a, b, c);
}

VECTOR_INLINE Vector maximum(Vector a, Vector b) {
    return _mm512_max_ps(a, b);
}

VECTOR_INLINE Vector minimum(Vector a, Vector b) {
    return _mm512_min_ps(a, b);
}

VECTOR_INLINE Vector select_in_range(int32_t index, Integers begin, Integers end, Vector inside,
                                     Vector outside) {
    __m512i indices = _mm512_set1_epi32(index);
    __mmask16 begun = _mm512_cmpge_epi32_mask(indices, (__m512i)begin);
    return _mm512_mask_mov_ps(outside, _mm512_mask_cmplt_epi32_mask(begun, indices, (__m512i)end),
                              inside);
}

/* The instruction gives 0 for an infinity, so nothing needs a clamp. */
VECTOR_INLINE Vector fraction(Vector x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

VECTOR_INLINE Vector times_power_of_two(Vector y, Vector x) {
    return _mm512_scalef_ps(y, x);
}

/* Interleaving the upper half of the rows with the lower rotates the bits of (row, lane) by one
 * place, so four rounds exchange the two. */
VECTOR_INLINE void transpose(Vector square[LANES]) {
    const Integers low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLL
    for (int round = 0; round < 4; round++) {
        Vector mixed[LANES];
        UNROLL
        for (int i = 0; i < LANES; i++)
            mixed[i] = _mm512_permutex2var_ps(square[i / 2], (__m512i)(low + i % 2 * 8),
                                              square[i / 2 + 8]);
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = mixed[i];
    }
}

/* Each round adds the lanes whose indices differ in one bit, and keeps the sums of two vectors
 * whose indices differ in that bit. Going from the highest bit down, vectors that are known to be
 * zero at every fourth index cost nothing. */
VECTOR_INLINE Vector sum_each(const Vector x[LANES]) {
    const Integers lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const __mmask16 has_bit[] = {0xaaaa, 0xcccc, 0xf0f0, 0xff00};
    Vector sums[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        sums[i] = x[i];
    UNROLL
    for (int round = 3; round >= 0; round--) {
        int bit = 1 << round;
        __m512i partners = (__m512i)((lane ^ bit) | (lane & bit) << (4 - round));
        UNROLL
        for (int i = 0; i < bit; i++)
            sums[i] = _mm512_mask_blend_ps(has_bit[round], sums[i], sums[i + bit]) +
                      _mm512_permutex2var_ps(sums[i], partners, sums[i + bit]);
    }
    return sums[0];
}

VECTOR_INLINE Vector load_bf16(const void *from) {
    return (Vector)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

VECTOR_INLINE Vector load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

VECTOR_INLINE Halves sign_extend_bytes(const void *from) {
    return (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
}

VECTOR_INLINE Integers load_bytes(const void *from) {
    return (Integers)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

VECTOR_INLINE Vector splat_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_set1_epi16(*(const int16_t *)from));
}

/* The lanes are a table of all that the block can hold. */
VECTOR_INLINE Vector scale_nibbles(Integers nibbles, Vector scale) {
    const Vector quants = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    return _mm512_permutexvar_ps((__m512i)nibbles, quants * scale);
}

VECTOR_INLINE void store_bf16(void *to, Vector x) {
#ifdef __AVX512BF16__
    _mm256_storeu_si256(to, (__m256i)_mm512_cvtneps_pbh(x));
#else
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)round_to_bf16(x)));
#endif
}

VECTOR_INLINE void store_f16(void *to, Vector x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#endif
