/* AVX2 with FMA and F16C: 16 registers of 8 lanes. Define TILE_PATCHES first: a tile is as wide as
 * so many patches. */
#ifndef CATTN_CPU_SIMD_AVX2_H
#define CATTN_CPU_SIMD_AVX2_H

#include <immintrin.h>

enum { LANES = 8, TILE_VECTORS = 3 * TILE_PATCHES };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

#define PATCH_ROWS 4
#define PATCH_VECTORS 3
#define UNROLL_PRODUCT _Pragma("GCC unroll 4")

#include "cpu/simd/vector.h"

VECTOR_INLINE Vector splat(float value) {
    return _mm256_set1_ps(value);
}

VECTOR_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return _mm256_fmadd_ps(a, b, c);
}

VECTOR_INLINE Vector maximum(Vector a, Vector b) {
    return _mm256_max_ps(a, b);
}

VECTOR_INLINE Vector minimum(Vector a, Vector b) {
    return _mm256_min_ps(a, b);
}

VECTOR_INLINE Vector select_in_range(int32_t index, Integers begin, Integers end, Vector inside,
                                     Vector outside) {
    return _mm256_blendv_ps(outside, inside, (Vector)(~(begin > index) & (end > index)));
}

/* 2^-127 has an exponent field of 0, which makes it zero. This order of operands keeps a NaN. */
VECTOR_INLINE Vector clamp_exponent(Vector x) {
    return maximum(splat(-127), x);
}

VECTOR_INLINE Vector fraction(Vector x) {
    return clamp_exponent(x) - _mm256_floor_ps(clamp_exponent(x));
}

VECTOR_INLINE Vector times_power_of_two(Vector y, Vector x) {
    /* Adding 2^23 leaves a whole number in the lowest bits. */
    Vector exponent = _mm256_floor_ps(clamp_exponent(x)) + (0x1p23F + 127);
    return y * (Vector)((Bits)exponent << 23);
}

/* Each round swaps one bit of the row's index with one bit of the lane's. */
VECTOR_INLINE void transpose(Vector square[LANES]) {
    Vector a[LANES], b[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        a[i] = i & 1 ? _mm256_unpackhi_ps(square[i - 1], square[i])
                     : _mm256_unpacklo_ps(square[i], square[i + 1]);
    UNROLL
    for (int i = 0; i < LANES; i++) {
        int low = (i & 4) + (i >> 1 & 1);
        b[i] = i & 1 ? _mm256_shuffle_ps(a[low], a[low + 2], 0xee)
                     : _mm256_shuffle_ps(a[low], a[low + 2], 0x44);
    }
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = i & 4 ? _mm256_permute2f128_ps(b[i - 4], b[i], 0x31)
                          : _mm256_permute2f128_ps(b[i], b[i + 4], 0x20);
}

VECTOR_INLINE Vector sum_each(const Vector x[LANES]) {
    Vector twos[4], fours[2];
    UNROLL
    for (int i = 0; i < 4; i++)
        twos[i] =
            _mm256_unpacklo_ps(x[2 * i], x[2 * i + 1]) + _mm256_unpackhi_ps(x[2 * i], x[2 * i + 1]);
    UNROLL
    for (int i = 0; i < 2; i++)
        fours[i] = _mm256_shuffle_ps(twos[2 * i], twos[2 * i + 1], 0x4e) +
                   _mm256_blend_ps(twos[2 * i], twos[2 * i + 1], 0xcc);
    return _mm256_permute2f128_ps(fours[0], fours[1], 0x21) +
           _mm256_blend_ps(fours[0], fours[1], 0xf0);
}

/* The load fills both halves of the register, so one shuffle of bytes does the rest. */
VECTOR_INLINE Vector load_bf16(const void *from) {
    const Bits lane = {0, 1, 2, 3, 4, 5, 6, 7};
    return (Vector)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)),
                                       (__m256i)(lane * 0x02020000 + 0x01008080));
}

VECTOR_INLINE Vector load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

VECTOR_INLINE Halves sign_extend_bytes(const void *from) {
    return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
}

VECTOR_INLINE Integers load_bytes(const void *from) {
    return (Integers)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

VECTOR_INLINE Vector splat_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_set1_epi16(*(const int16_t *)from));
}

VECTOR_INLINE void store_bf16(void *to, Vector x) {
    __m256i rounded = (__m256i)round_to_bf16(x);
    _mm_storeu_si128(to, _mm_packus_epi32(_mm256_castsi256_si128(rounded),
                                          _mm256_extracti128_si256(rounded, 1)));
}

VECTOR_INLINE void store_f16(void *to, Vector x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#endif
