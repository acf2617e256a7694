/* The kernels that have been spliced and compiled so far. Any thread may use them. */
#ifndef CATTN_CUDA_HOST_SPLICED_H
#define CATTN_CUDA_HOST_SPLICED_H

#include "cuda/host/splice.h"

/* Like cattn_launch, for a programmed kernel. `params` has the addresses of its two parameters. */
cattn_status cattn_launch_spliced(const Kernel *kernel, const Splice *splice, const Gpu *gpu,
                                  CUstream stream, int64_t blocks, void *params[2]);

#endif
