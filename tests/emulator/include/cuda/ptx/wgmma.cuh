/* Stands for src/cuda/ptx/wgmma.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_WGMMA_CUH
#define CATTN_CUDA_PTX_WGMMA_CUH

#include "cuda/ptx/warp.cuh"

INLINE uint32_t wgmma_descriptor(uint32_t address, uint32_t box_bytes) {
    return address >> 4 | box_bytes >> 4 << 16;
}

INLINE uint32_t wgmma_advance(uint32_t descriptor, uint32_t bytes) {
    return descriptor + (bytes >> 4);
}

INLINE uint64_t whole_descriptor(uint32_t low_half) {
    return 0x40000040ULL << 32 | low_half;
}

#define WGMMA_FROM_SHARED(n, d, a, b, transposed, add)                                             \
    gpu_wgmma(GPU_DTYPE, n, d, NULL, whole_descriptor(a), whole_descriptor(b), transposed, add)
#define WGMMA_FROM_REGISTERS(n, d, a, b, transposed, add)                                          \
    gpu_wgmma(GPU_DTYPE, n, d, a, 0, whole_descriptor(b), transposed, add)
#define WGMMA_FP16_FROM_REGISTERS(n, d, a, b, add)                                                 \
    gpu_wgmma(GPU_f16, n, d, a, 0, whole_descriptor(b), false, add)
#define WGMMA_FP8_FROM_SHARED(n, d, a, b, add)                                                     \
    gpu_wgmma(GPU_e4m3, n, d, NULL, whole_descriptor(a), whole_descriptor(b), false, add)
#define WGMMA_FP8_FROM_REGISTERS(n, d, a, b, add)                                                  \
    gpu_wgmma(GPU_e4m3, n, d, a, 0, whole_descriptor(b), false, add)

INLINE void wgmma_fence(void) {
    gpu_gather(~0U, "wgmma.fence", 0, NULL);
}

INLINE void wgmma_commit(void) {
    gpu_commit_products();
}

INLINE void await_products(int pending) {
    gpu_await_products(pending == 0 || pending == 1 ? pending : 2);
}

INLINE void forget_floats(float *values, int count) {
    for (int i = 0; i < count; i++)
        values[i] = NAN;
}

INLINE void pin_floats(float *, int) {}
INLINE void pin_pairs(uint32_t *, int) {}

#endif
