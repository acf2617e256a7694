/* Stands for src/cuda/ptx/tma.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_TMA_CUH
#define CATTN_CUDA_PTX_TMA_CUH

#include "base/freestanding.h"

typedef struct Corner {
    int32_t at[5];
} Corner;

INLINE void tma_load(uint32_t to, const void *map, Corner corner, uint32_t barrier) {
    gpu_tma_load(to, map, corner.at, barrier);
}

INLINE void tma_store(uint32_t from, const void *map, Corner corner) {
    gpu_tma_store(from, map, corner.at);
}

INLINE void tma_add_floats(void *to, uint32_t from, int bytes) {
    gpu_gather(~0U, "elect.sync", 0, NULL);
    if (threadIdx.x % 32 == 0 && bytes > 0)
        gpu_tma_add(to, from, bytes);
}

INLINE void tma_await_stores(void) {
    gpu_await_stores();
}

INLINE void tma_prefetch(const void *, Corner) {}
INLINE void tma_prefetch_map(const void *) {}

#endif
