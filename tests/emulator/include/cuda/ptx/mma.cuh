/* Stands for src/cuda/ptx/mma.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_MMA_CUH
#define CATTN_CUDA_PTX_MMA_CUH

#include "cuda/ptx/warp.cuh"

INLINE void mma_pairs(float sums[4], const uint32_t a[4], const uint32_t b[2]) {
    gpu_mma(GPU_DTYPE, sums, a, b);
}

INLINE void mma_tf32(float sums[4], const uint32_t a[4], const uint32_t b[2]) {
    gpu_mma(GPU_f32, sums, a, b);
}

INLINE uint32_t rest_of_tf32(uint32_t word, uint32_t high) {
    return __float_as_uint(__uint_as_float(word) - __uint_as_float(high & 0xffffe000));
}

#endif
