/* The host's side of KV caches. */
#ifndef CATTN_CUDA_HOST_CACHE_H
#define CATTN_CUDA_HOST_CACHE_H

#include "base/problem.h"
#include "cuda/host/kernels.h"

/* Whether the kernels can read the dtype of k and v, and a cache where it is. */
cattn_status cattn_check_storage(const Problem *problem);

/* Of any problem, since an invariant one is read as if from a cache. */
Cache cattn_describe_cache(const Problem *problem);

/* `lost_token` is as in Cache, and may be NULL. */
cattn_status cattn_launch_append(const Append *append, bool *lost_token, const Gpu *gpu,
                                 CUstream stream);

#endif
