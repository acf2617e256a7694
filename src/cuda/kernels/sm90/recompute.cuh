/* The backward pass on Hopper finds a block's weights again, from its scores and the LSE. */
#ifndef CATTN_CUDA_KERNELS_SM90_RECOMPUTE_CUH
#define CATTN_CUDA_KERNELS_SM90_RECOMPUTE_CUH

#include "cuda/kernels/gradients.cuh"
#include "cuda/kernels/sm90/consumer.cuh"

/* Where any LSE is large, the producers leave a task no unmasked columns. So only a block that
 * needs a mask has to look for one, and a caller may know that none of its blocks has to. */
INLINE void recompute_weights(const Consumer *c, float *block, const RowStats *row_stats,
                              bool may_be_large) {
    const BackwardParams *params = &c->params->attention.backward;
    if (may_be_large && __builtin_expect(c->needs_mask, false) && has_large_lse(row_stats))
        subtract_large_lse(block, params->factor, row_stats, &params->row_stats, first_query(c));
    scores_to_weights(block, params->factor.scale_log2, row_stats);
    if (c->needs_mask)
        mask(c, block, 0);
}

#endif
