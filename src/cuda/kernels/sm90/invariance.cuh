/* How a warp of the forward pass keeps to the fixed splits of abi/fixed_splits.h. The state of a
 * softmax is its rows' maxima and sums, with the sums of their outputs. */
#ifndef CATTN_CUDA_KERNELS_SM90_INVARIANCE_CUH
#define CATTN_CUDA_KERNELS_SM90_INVARIANCE_CUH

#include "cuda/kernels/results.cuh"
#include "cuda/kernels/sm90/outputs.cuh"

typedef struct FixedSplit {
    int end;          /* of its keys; 0 before a task's first block */
    bool has_earlier; /* whose folded state is set aside */
} FixedSplit;

/* In decoding most lanes have none, and need not touch memory. */
INLINE bool has_rows(const Consumer *c) {
    return own_place(c, 0).exists || own_place(c, 1).exists;
}

INLINE void save_state(const Softmax *softmax, const float *sums, float *to) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        to[32 * i] = sums[i];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        to[32 * (SUMS + side)] = softmax->row_max[side];
        to[32 * (SUMS + 2 + side)] = softmax->row_sum[side];
    }
}

/* No product is fused, so it does not matter which of the two states is the one in registers. A
 * state that has seen no key leaves the other as it is. */
INLINE void fold_state(const Consumer *c, Softmax *softmax, float *sums, const float *from) {
    float own[2], other[2], scale_log2 = c->params->attention.scale_log2;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float other_max = __ldcg(from + 32 * (SUMS + side));
        float row_max = fmaxf(softmax->row_max[side], other_max);
        own[side] = shrink_factor(softmax->row_max[side], row_max, scale_log2);
        other[side] = shrink_factor(other_max, row_max, scale_log2);
        softmax->row_max[side] = row_max;
        softmax->row_sum[side] = __fmul_rn(softmax->row_sum[side], own[side]) +
                                 __fmul_rn(__ldcg(from + 32 * (SUMS + 2 + side)), other[side]);
    }
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] = __fmul_rn(sums[i], own[side_of(i)]) +
                  __fmul_rn(__ldcg(from + 32 * i), other[side_of(i)]);
}

/* Before each block's step of the softmax. That always takes the true maxima, since whether a
 * maximum may lag behind depends on the warp's other rows. */
INLINE void enter_fixed_split(const Consumer *c, FixedSplit *split, Softmax *softmax, float *sums) {
    softmax->needs_rescale = true;
    if (__builtin_expect(c->column < split->end, true))
        return;
    if (split->end > 0) {
        if (has_rows(c)) {
            if (split->has_earlier)
                fold_state(c, softmax, sums, aside_of(c));
            save_state(softmax, sums, aside_of(c));
        }
        __syncwarp();
        clear_sums(sums);
        *softmax = softmax_start();
        split->has_earlier = true;
    }
    split->end = first_key_of_fixed_split(fixed_split_of(c->column) + 1);
}

/* The warp's place among the FixedPartials, for one of the tile's pieces. */
INLINE uint32_t element_of_piece(const Consumer *c, int piece) {
    return (c->task->partial + (piece - c->task->piece) * GROUPS) * WARPS_IN_SLOT + c->row / 16;
}

INLINE float *state_of_piece(const Consumer *c, int piece) {
    return c->params->extras->fixed.states +
           element_of_piece(c, piece) * ASIDE_FLOATS(16, 2 * SUMS) + lane_index();
}

INLINE bool arrives_last(const Consumer *c) {
    uint32_t earlier = 0;
    __threadfence();
    __syncwarp();
    if (lane_index() == 0)
        earlier = atomicAdd(c->params->extras->fixed.arrivals + element_of_piece(c, 0), 1);
    bool is_last = uniform(earlier) == c->task->pieces - 1;
    __threadfence();
    return is_last;
}

/* At a task's end. Returns whether the warp now has its rows' whole state. */
INLINE bool fold_fixed_splits(const Consumer *c, const FixedSplit *split, Softmax *softmax,
                              float *sums) {
    const bool is_own = has_rows(c);
    if (split->has_earlier && is_own)
        fold_state(c, softmax, sums, aside_of(c));
    __syncwarp();
    if (!leaves_partial(c->task))
        return true;
    if (!any_lane(is_own))
        return false;
    if (is_own)
        save_state(softmax, sums, state_of_piece(c, c->task->piece));
    if (!arrives_last(c))
        return false;
    clear_sums(sums);
    *softmax = softmax_start();
    ROLLED_FOR (int piece = 0; piece < c->task->pieces && is_own; piece++)
        fold_state(c, softmax, sums, state_of_piece(c, piece));
    __syncwarp();
    return true;
}

/* The producer sends off nothing of a split tile, since it cannot know which piece ends last. */
INLINE void write_folded_rows(const Consumer *c, const Finished *own, const float normalizer[2]) {
    write_rows(&c->params->extras->fixed.out, c->params->attention.outputs_fp32[0].data, own->dim,
               own->rows, 0, own->sums, VALUE_DIM, normalizer);
}

#endif
