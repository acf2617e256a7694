/* The host's side of the kernels for short sequences. */
#ifndef CATTN_CUDA_HOST_SHORT_H
#define CATTN_CUDA_HOST_SHORT_H

#include "cuda/abi/short.h"
#include "cuda/host/choose.h"

typedef struct ShortLaunch {
    Kernel *kernel; /* or NULL */
    bool takes_all; /* or else the other kernels take the long sequences */
    int32_t team, heads, heads_in_task, blocks;
    int32_t dbias_splits; /* 0 if dbias is not its job */
} ShortLaunch;

bool cattn_can_take_short(const Kernel *kernel, const Problem *problem);

/* Its kernel is NULL if the other kernels are to take all. */
ShortLaunch cattn_arrange_short(const Problem *problem, const Resources *resources);

/* `attention` is filled in but for its schedule. With several splits, `dbias` is their sums. */
cattn_status cattn_launch_short(const Problem *problem, const ShortLaunch *launch,
                                const AttentionParams *attention, const cattn_tensor *dbias,
                                const Gpu *gpu, CUstream stream);

#endif
