/* Dense copies, in the workspace, of tensors whose layout the kernels cannot use in place. */
#ifndef CATTN_CUDA_HOST_STAGING_H
#define CATTN_CUDA_HOST_STAGING_H

#include "cuda/host/driver.h"

/* Hands out a workspace from its start. With a NULL base it only counts. */
typedef struct Arena {
    char *base;
    size_t used;
} Arena;

void *cattn_take(Arena *arena, size_t bytes);

/* A view of new memory with the tensor's shape and dtype, its rows padded to be aligned. */
cattn_tensor cattn_stage(Arena *arena, const cattn_tensor *tensor);

/* Does nothing if the two are the same memory. */
cattn_status cattn_copy(const cattn_tensor *to, const cattn_tensor *from, const Gpu *gpu,
                        CUstream stream);

#endif
