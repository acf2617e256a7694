/* The loading and launch of kernels. A context on the GPU must be current. */
#ifndef CATTN_CUDA_HOST_LAUNCH_H
#define CATTN_CUDA_HOST_LAUNCH_H

#include "cuda/host/kernels.h"

/* Those that the GPU can run, but for the programmed ones. */
cattn_status cattn_load_all_kernels(const Gpu *gpu);

/* For a small kernel whose thread blocks loop over the work. */
static inline int64_t blocks_to_fill(const Gpu *gpu, int threads) {
    return (int64_t)gpu->multiprocessors * (2048 / threads);
}

/* How many neighbouring lanes of a warp share a row, if each takes a piece at a time. */
static inline int32_t lanes_log2_for(int64_t dim) {
    int32_t lanes_log2 = 0;
    while (lanes_log2 < 5 && PIECE_COLUMNS << lanes_log2 < dim)
        lanes_log2++;
    return lanes_log2;
}

/* From this image, unless it is loaded already. The driver makes a copy of it. */
cattn_status cattn_load(Kernel *kernel, const char *image, const Gpu *gpu);

/* For a kernel that is loaded, but may not stay so. `params` has each parameter's address. */
cattn_status cattn_launch_loaded(const Kernel *kernel, const Gpu *gpu, CUstream stream,
                                 int64_t blocks, void **params);

/* Loads the kernel first, if need be. */
cattn_status cattn_launch(Kernel *kernel, const Gpu *gpu, CUstream stream, int64_t blocks,
                          void *params);

#endif
