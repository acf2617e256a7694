/* From a block of keys to its scores, in the kernels that compile as the forward pass. */
#ifndef CATTN_CUDA_KERNELS_SM80_SCORES_CUH
#define CATTN_CUDA_KERNELS_SM80_SCORES_CUH

#include "cuda/kernels/sm80/walk.cuh"
#include "cuda/kernels/softmax.cuh"

/* Of an FP8 cache, if a sequence's rows all have the same; or 1. */
INLINE float cache_scale(const Warp *w, int which) {
    return scale_of_sequence(cache_of(w), served_as(w), which, w->tile->sequence, streamed_head(w));
}

INLINE void await_block(const Warp *w, int which) {
    if (served_as(w) != UNQUANTIZED) {
        await_own_copies();
        dequantize_block(boxes_of(w) + STREAMED_AT(0, which), cache_of(w), served_as(w), which,
                         w->shared->floats[0][which]);
    }
    await_loads();
}

/* q.k, with the keys' scales. */
INLINE void find_scaled_dots(const Warp *w, float dots[STRIPS][TILE_COLUMNS / 2], float key_scale) {
    find_dots(w, dots, KEYS);
    complete_dots(w, dots[0]);
    if (served_as(w) != UNQUANTIZED)
        EACH_STRIP scale_scores(dots[strip], cache_of(w), served_as(w), key_scale,
                                w->shared->floats[0][KEYS]);
}

/* Leaves the scores short of their last factor. Returns whether the block needed a mask. */
INLINE bool modify_and_mask(const Warp *w, int strip, float *scores, Gradient tangent) {
    score_mod(scores, block_of_strip(w, strip), tangent);
    bool masked = needs_mask(w);
    if (masked) {
        apply_sign(scores, w->params->attention.sign);
        mask(w, strip, scores, -INFINITY);
    }
    return masked;
}

#endif
