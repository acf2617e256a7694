/* Stands for src/cuda/ptx/barrier.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_BARRIER_CUH
#define CATTN_CUDA_PTX_BARRIER_CUH

#include "base/freestanding.h"

INLINE uint32_t shared_address(const void *pointer) {
    return gpu_shared_address(pointer);
}

INLINE void barrier_init(uint32_t barrier, int arrivals) {
    gpu_barrier_init(barrier, arrivals);
}

INLINE void barrier_arrive(uint32_t barrier) {
    gpu_barrier_arrive(barrier, 0);
}

INLINE void barrier_arrive_if(uint32_t barrier, bool condition) {
    if (condition)
        gpu_barrier_arrive(barrier, 0);
}

INLINE void barrier_arrive_expecting(uint32_t barrier, int bytes) {
    gpu_barrier_arrive(barrier, bytes);
}

INLINE void barrier_wait(uint32_t barrier, uint32_t parity) {
    gpu_barrier_wait(barrier, parity);
}

INLINE void named_barrier_wait(int number, int threads) {
    gpu_numbered_barrier(number, threads, true, false);
}

INLINE void named_barrier_arrive(int number, int threads) {
    gpu_numbered_barrier(number, threads, false, false);
}

INLINE void fence_async_proxy(void) {
    gpu_fence_async_proxy();
}

/* Launches never overlap here. */
#define MAY_START_EARLY (__CUDA_ARCH__ == 900)
INLINE void let_next_kernel_start(void) {}
INLINE void await_previous_kernel(void) {}
INLINE void forget_early_reads(void) {}

#endif
