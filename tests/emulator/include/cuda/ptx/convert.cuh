/* Stands for src/cuda/ptx/convert.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_CONVERT_CUH
#define CATTN_CUDA_PTX_CONVERT_CUH

#include "base/freestanding.h"

INLINE float f16_as_float(uint16_t half) {
    return gpu_widen(GPU_f16, half);
}

INLINE float2 f16_pair_as_floats(uint32_t pair) {
    return {f16_as_float(pair), f16_as_float(pair >> 16)};
}

INLINE uint16_t round_to_f16(float value) {
    return gpu_round(GPU_f16, value, false);
}

INLINE uint16_t round_to_bf16(float value) {
    return gpu_round(GPU_bf16, value, false);
}

INLINE uint32_t e4m3_as_f16_pair(uint32_t four, int which) {
    uint32_t two = four >> 16 * which;
    return round_to_f16(gpu_widen(GPU_e4m3, two)) |
           (uint32_t)round_to_f16(gpu_widen(GPU_e4m3, two >> 8)) << 16;
}

#if __CUDA_ARCH__ >= 890
INLINE uint32_t round_to_e4m3_pair(float low, float high) {
    return gpu_round(GPU_e4m3, low, true) | gpu_round(GPU_e4m3, high, true) << 8;
}
#endif

#endif
