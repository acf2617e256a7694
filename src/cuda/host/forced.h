/* CATTN_CUDA_KERNEL, which forces a kernel for tests and tuning. */
#ifndef CATTN_CUDA_HOST_FORCED_H
#define CATTN_CUDA_HOST_FORCED_H

#include "cuda/host/choose.h"

/* NULL if the variable is unset or empty. */
const char *cattn_forced_name(void);

/* Leaves `forced` NULL if the kernel is of the other pass. */
cattn_status cattn_find_forced_kernel(const Problem *problem, Kernel **forced);

cattn_status cattn_check_forced_kernel(const Kernel *kernel, const Problem *problem,
                                       const Gpu *gpu);

#endif
