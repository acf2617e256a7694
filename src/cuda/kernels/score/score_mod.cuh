/* score_mod: what becomes of q.k before the softmax, on a warp's block [16, WARP_COLUMNS].
 *
 *     score = function(cap * tanh(scale * q.k / cap)) - slope * |p - j| + bias
 *
 * Each step takes the `factor` that the scores have yet to be multiplied by, which saves a pass. */
#ifndef CATTN_CUDA_KERNELS_SCORE_SCORE_MOD_CUH
#define CATTN_CUDA_KERNELS_SCORE_SCORE_MOD_CUH

#include "cuda/kernels/score/bias.cuh"
#include "cuda/kernels/score/functions.cuh"
#include "cuda/kernels/score/tanh.cuh"

INLINE void take_tanh(float *scores, float factor) {
    float largest[2] = {};
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
        largest[i % 2] = fmaxf(largest[i % 2], fabsf(scores[i]));
    if (any_lane(fmaxf(largest[0], largest[1]) * fabsf(factor) > SMALL_FOR_TANH)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] = tanh_of_any(scores[i] * factor);
    } else {
        /* Products that both branches shared would be taken first, into registers of their own. */
        factor = __shfl_sync(ALL_LANES, factor, 0);
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] = tanh_of_small(scores[i] * factor);
    }
}

INLINE void add_alibi(float *scores, float factor, WarpBlock block) {
    const BlockInfo *info = block.info;
    const OwnRow rows[2] = {own_row_of(block, 0), own_row_of(block, 1)};
    int origin = ROWS_ARE_KEYS(PART) ? -info->site.grid.origin : info->site.grid.origin;
    int shift = origin - info->column - lane_column();
    const float first[2] = {(float)(rows[0].index + shift), (float)(rows[1].index + shift)};
    if (IS_DECODE || packed_heads(block.packing) > 1) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
            float distance = first[side_of(i)] - column_of(i);
            scores[i] = fmaf(scores[i], factor, -rows[side_of(i)].slope * fabsf(distance));
        }
    } else {
        /* Two rows of one head are 8 apart, and so have all but two of their terms in common. */
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
            float distance = first[0] + (8 * side_of(i) - column_of(i));
            scores[i] = fmaf(scores[i], factor, -rows[0].slope * fabsf(distance));
        }
    }
}

INLINE float factor_after_cap(const Modifiers *modifiers) {
    return has(modifiers, HAS_SOFTCAP) ? modifiers->softcap : modifiers->scale;
}

INLINE void add_terms(float *scores, WarpBlock block) {
    const Modifiers *modifiers = block.modifiers;
    float factor = CALLS(modifiers, HAS_SCORE_MOD) ? 1 : factor_after_cap(modifiers);
    if (has(modifiers, HAS_ALIBI)) {
        add_alibi(scores, factor, block);
        factor = 1;
    }
    if (block.block_kind & MUST_READ(OF_BIAS)) {
        add_bias(scores, factor, block);
    } else if (has(modifiers, HAS_BIAS)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] *= factor;
    }
}

/* How a kernel hands score_mod the gradient of the scores, or their tangent. It is asked for as
 * late as can be, so that its product runs under the tanh. */
typedef struct Gradient {
    float *(*await)(void *context); /* NULL if there is none */
    void *context;
} Gradient;

/* For one that is there already. */
INLINE float *at_hand(void *gradient) {
    return (float *)gradient;
}

/* With a function, ALiBi or a bias this leaves the scores themselves. Without, it leaves them short
 * of their last factor, which the softmax applies for free.
 *
 * There are no registers to keep the derivative in, so it goes into the gradient at once, but for
 * the scale. Returns whether it asked for the gradient, which a constant derivative does not. */
INLINE bool score_mod(float *scores, WarpBlock block, Gradient gradient) {
    const bool is_capped = has(block.modifiers, HAS_SOFTCAP);
    const bool is_curved = is_capped || (IS_PROGRAMMED && (has_slope() || count_terms() > 0));
    if (is_capped)
        take_tanh(scores, block.modifiers->scale);
    if (is_curved && gradient.await) {
        float *dscores = gradient.await(gradient.context);
        if (ADDS_TO_CAPTURED)
            MOVE_BLOCK(PUT_FLOAT, dp_minus_delta, dscores);
        if (!IS_PROGRAMMED || is_capped) {
            UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
                dscores[i] *= fmaf(-scores[i], scores[i], 1);
        }
        if (CALLS(block.modifiers, HAS_SCORE_MOD))
            call_score_function(scores, factor_after_cap(block.modifiers), dscores, block);
    } else if (CALLS(block.modifiers, HAS_SCORE_MOD)) {
        call_score_function(scores, factor_after_cap(block.modifiers), NULL, block);
    }
    if (has(block.modifiers, HAS_ALIBI | HAS_BIAS))
        add_terms(scores, block);
    return is_curved && gradient.await;
}

#endif
