/* The checks of a call's arguments that need the driver. A context on the GPU must be current. */
#ifndef CATTN_CUDA_HOST_VALIDATE_H
#define CATTN_CUDA_HOST_VALIDATE_H

#include "base/problem.h"
#include "cuda/host/driver.h"

/* Checks that the GPU can reach every pointer. With CATTN_VALIDATE=1, also waits for the stream and
 * checks what the arrays hold. */
cattn_status cattn_validate(const Problem *problem, const cattn_where *where, const Gpu *gpu);
cattn_status cattn_validate_append(const Append *append, const Gpu *gpu, CUstream stream);
cattn_status cattn_validate_quantization(const Quantization *q, const Gpu *gpu, CUstream stream);
cattn_status cattn_validate_mask_mod(const Problem *problem, void *summary, const Gpu *gpu,
                                     CUstream stream);
cattn_status cattn_validate_merge(const Merge *merge, const Gpu *gpu, CUstream stream);

/* Whether the GPU can reach this memory. */
cattn_status cattn_check_pointer(const char *name, const void *pointer, const Gpu *gpu,
                                 CUstream stream);

#endif
