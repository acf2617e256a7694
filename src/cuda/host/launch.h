/* The loading and launch of kernels. A context on the GPU must be current. */
#ifndef CATTN_CUDA_HOST_LAUNCH_H
#define CATTN_CUDA_HOST_LAUNCH_H

#include "cuda/host/kernels.h"

/* Those that the GPU can run. */
cattn_status cattn_load_all_kernels(const Gpu *gpu);

/* Loads the kernel first, if need be. */
cattn_status cattn_launch(Kernel *kernel, const Gpu *gpu, CUstream stream, int64_t blocks,
                          void *params);

#endif
