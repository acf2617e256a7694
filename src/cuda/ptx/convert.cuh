/* Conversions between dtypes that are named, whatever the variant's DTYPE. */
#ifndef CATTN_CUDA_PTX_CONVERT_CUH
#define CATTN_CUDA_PTX_CONVERT_CUH

#include "base/freestanding.h"

INLINE float f16_as_float(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

INLINE float2 f16_pair_as_floats(uint32_t pair) {
    float2 values;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, "
        "high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

INLINE uint16_t round_to_f16(float value) {
    uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

INLINE uint16_t round_to_bf16(float value) {
    uint16_t half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

#if __CUDA_ARCH__ >= 890
/* To nearest even, and at most 448 in size. */
INLINE uint32_t round_to_e4m3_pair(float low, float high) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

/* Two of a word's four e4m3 numbers, exactly. Without the instruction, their bits are moved to
 * where they stand for 2^-8 times as much, and a NaN's exponent is filled up. */
INLINE uint32_t e4m3_as_f16_pair(uint32_t four, int which) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 890
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(four));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[which]));
#else
    uint32_t spread = __byte_perm(four, 0, which ? 0x3424 : 0x1404),
             size = (spread >> 1) & 0x3f803f80;
    uint32_t small = (spread & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5c005c00));
#endif
    return pair;
}

#endif
