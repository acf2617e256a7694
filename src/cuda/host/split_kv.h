/* The workspace of split-KV's partial results, and the kernel that combines them. */
#ifndef CATTN_CUDA_HOST_SPLIT_KV_H
#define CATTN_CUDA_HOST_SPLIT_KV_H

#include "base/problem.h"
#include "cuda/host/arena.h"
#include "cuda/host/kernels.h"

/* Room for so many partials of a kernel, each of so many rows. */
Partials cattn_take_partials(Arena *arena, const Variant *variant, int64_t count,
                             int32_t heads_in_tile, int32_t rows_in_tile);

/* The same for a kernel with fixed splits, which needs no other to combine them. */
FixedPartials cattn_take_fixed_partials(Arena *arena, const Variant *variant, int64_t count);

/* For partials of which at most `rows` are used. It takes up to `warps` of each multiprocessor. */
cattn_status cattn_launch_combine(const Variant *variant, CombineParams params, int32_t rows,
                                  int32_t warps, const Gpu *gpu, CUstream stream);

#endif
