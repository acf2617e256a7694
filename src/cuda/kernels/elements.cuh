/* Single elements of a tensor whose dtype is known only when the kernel runs. */
#ifndef CATTN_CUDA_KERNELS_ELEMENTS_CUH
#define CATTN_CUDA_KERNELS_ELEMENTS_CUH

#include "cuda/abi/cache.h"
#include "cuda/ptx/convert.cuh"

INLINE float read_element(const Elements *tensor, const char *row, int column) {
    const char *from = row + column * tensor->view.dim_stride;
    if (tensor->dtype == IS_F32)
        return *(const float *)from;
    uint16_t half = *(const uint16_t *)from;
    return tensor->dtype == IS_F16 ? f16_as_float(half) : __uint_as_float((uint32_t)half << 16);
}

/* To nearest even, and at most 448 in size. Below 2^-6 the numbers are evenly spaced. */
INLINE uint8_t round_to_e4m3(float value) {
    float size = fminf(fabsf(value), 448);
    uint32_t bits = __float_as_uint(size);
    uint32_t code = size < 0x1p-6F ? __float2uint_rn(size * 0x1p9F)
                                   : ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3);
    return (value != value ? 0x7f : code) | ((__float_as_uint(value) >> 24) & 0x80);
}

INLINE void write_element(const Elements *tensor, char *row, int column, float value) {
    char *to = row + column * tensor->view.dim_stride;
    if (tensor->dtype == IS_F32)
        *(float *)to = value;
    else if (tensor->dtype == IS_E4M3)
        *(uint8_t *)to = round_to_e4m3(value);
    else
        *(uint16_t *)to = tensor->dtype == IS_F16 ? round_to_f16(value) : round_to_bf16(value);
}

#endif
