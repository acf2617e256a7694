/* The host's side of merging partial results. */
#ifndef CATTN_CUDA_HOST_MERGE_H
#define CATTN_CUDA_HOST_MERGE_H

#include "base/problem.h"
#include "cuda/host/driver.h"

cattn_status cattn_launch_merge(const Merge *merge, const Gpu *gpu, CUstream stream);

#endif
