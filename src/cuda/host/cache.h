/* The host's side of KV caches. */
#ifndef CATTN_CUDA_HOST_CACHE_H
#define CATTN_CUDA_HOST_CACHE_H

#include "base/problem.h"
#include "cuda/host/kernels.h"

/* Whether the kernels can read the problem's cache where it is. */
cattn_status cattn_check_cache_layout(const Problem *problem);

/* Of any problem, since an invariant one is read as if from a cache. */
Cache cattn_describe_cache(const Problem *problem);

/* The size of the slabs (see abi/cache.h) that the pages divide into, or 0 if there is none. */
int32_t cattn_slab_rows(const Problem *problem);

cattn_status cattn_launch_append(const Append *append, bool *lost_token, const Gpu *gpu,
                                 CUstream stream);

#endif
