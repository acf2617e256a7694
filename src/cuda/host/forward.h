/* The forward pass on a GPU, as base/backend.h describes its two steps. */
#ifndef CATTN_CUDA_HOST_FORWARD_H
#define CATTN_CUDA_HOST_FORWARD_H

#include "base/problem.h"

cattn_status cattn_cuda_plan(const Problem *problem, const cattn_where *where, cattn_plan *plan);
cattn_status cattn_cuda_forward(const Problem *problem, const cattn_where *where);

#endif
