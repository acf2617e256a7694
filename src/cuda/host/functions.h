/* The host's side of a user's score and mask functions. */
#ifndef CATTN_CUDA_HOST_FUNCTIONS_H
#define CATTN_CUDA_HOST_FUNCTIONS_H

#include "base/problem.h"
#include "cuda/abi/functions.h"
#include "cuda/host/arena.h"
#include "cuda/host/launch.h"

size_t cattn_mask_mod_summary_bytes(const Problem *problem);
cattn_status cattn_launch_classify(const Problem *problem, void *summary, bool is_reused,
                                   const Gpu *gpu, CUstream stream);

/* The gradients of the score function's captured tensors. The data of unwanted sums is NULL. */
void cattn_take_captured_sums(Arena *arena, const Problem *problem, CapturedSums *all);
int64_t cattn_captured_sums_bound(const Problem *problem);
cattn_status cattn_clear_captured_sums(const Problem *problem, const CapturedSums *sums,
                                       CUstream stream);
cattn_status cattn_launch_add_copies(const Problem *problem, const CapturedSums *sums,
                                     const Gpu *gpu, CUstream stream);

/* What a kernel that modifies scores is launched for. */
typedef struct Purpose {
    const Problem *problem;
    bool has_packed_heads;    /* its rows may be of several heads */
    const CapturedSums *sums; /* or NULL */
} Purpose;

cattn_status cattn_launch_programmed(const Kernel *kernel, Purpose purpose, const Gpu *gpu,
                                     CUstream stream, int64_t blocks, void *params);

static inline cattn_status launch_for(Kernel *kernel, Purpose purpose, const Gpu *gpu,
                                      CUstream stream, int64_t blocks, void *params) {
    return is_programmed(kernel)
               ? cattn_launch_programmed(kernel, purpose, gpu, stream, blocks, params)
               : cattn_launch(kernel, gpu, stream, blocks, params);
}

#endif
