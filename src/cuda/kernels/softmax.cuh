/* The online softmax, on one warp's 16 rows.
 *
 * A weight is exp(score - row_max), and the output is divided by row_sum, so any row_max gives the
 * same result: it only has to keep the weights in range. The textbook takes the running maximum,
 * which costs a pass over each block of scores and a rescaling of the output. Here row_max may lag
 * behind that. A row takes it from its first block and then tries to keep it. The sum of a block's
 * weights, which is needed anyway, shows when that was wrong; the block is then done again from its
 * scores, with the true maximum. While maxima keep moving, needs_rescale makes the warp look first.
 */
#ifndef CATTN_CUDA_KERNELS_SOFTMAX_CUH
#define CATTN_CUDA_KERNELS_SOFTMAX_CUH

#include "base/remainders.h"
#include "cuda/kernels/partials.cuh"
#include "cuda/kernels/sums.cuh"
#include "cuda/kernels/weights.cuh"

#include <math.h>

/* Twice what a lane's share of a row adds up to if no weight is above 1. The limit is this low for
 * accuracy, not range: a key that dominates its row should weigh exactly 1, which needs no
 * rounding. */
#define SUM_LIMIT (WARP_COLUMNS / 2.0F)

/* score * scale - row_max * scale is one instruction, but the second product is rounded. Beyond
 * this size, in powers of two of the weight, that error matters, and near 1e10 it overflows.
 * fp32 has the time to subtract first, always, and so gets a weight of exactly 1. */
#define FUSED_LIMIT 1024.0F

typedef struct Softmax {
    float row_max[2];   /* an unscaled score; -infinity until the row has seen a key */
    float shift[2];     /* what the exponent gets besides score * scale_log2; in fp32, the score */
    float row_sum[2];   /* of this lane's weights; the quad's lanes are added up at the end */
    bool needs_rescale; /* the same in all lanes */
    float own_scale_log2[2]; /* if FOLDS_SCALES, where each row has its own */
} Softmax;

INLINE float scale_of_side(const Softmax *softmax, int side, float scale_log2) {
    return FOLDS_SCALES ? softmax->own_scale_log2[side] : scale_log2;
}

INLINE float natural_scale_of_side(const Softmax *softmax, int side, float scale) {
    return FOLDS_SCALES ? softmax->own_scale_log2[side] * (float)M_LN2 : scale;
}

INLINE Softmax softmax_start(void) {
    Softmax softmax = {{-INFINITY, -INFINITY}, {0, 0}, {0, 0}, true};
    return softmax;
}

/* row_max is the largest score before it is scaled, so the scale must be above 0. */
INLINE void apply_sign(float *scores, float sign) {
    if (sign != 1) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] *= sign;
    }
}

/* What weights that were taken against the row_max `before` must be multiplied by `now`. */
INLINE float shrink_factor(float before, float now, float scale_log2) {
    return before == -INFINITY ? 1 : fast_exp2((before - now) * scale_log2);
}

INLINE void shrink_output(float *output, const float shrink[2]) {
    if (any_lane(shrink[0] != 1 || shrink[1] != 1)) {
        UNROLLED_FOR (int i = 0; i < SUMS; i++)
            output[i] *= shrink[side_of(i)];
    }
}

/* Raises each row's row_max to its largest score, and shrinks the sum and the output to match.
 * Returns whether the next block should be looked at too. */
INLINE bool raise_row_max(Softmax *softmax, float *scores, float *output, float scale_log2) {
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLLED_FOR (int i = 4; i < WARP_COLUMNS / 2; i++)
        largest[i % 4] = fmaxf(largest[i % 4], scores[i]);

    float shrink[2], unfused[2];
    bool unsettled = false;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float before = softmax->row_max[side], scale = scale_of_side(softmax, side, scale_log2);
        float now = fmaxf(before, quad_max(fmaxf(largest[2 * side], largest[2 * side + 1])));
        bool fused = DTYPE_IS_FP32 ? now != -INFINITY : fabsf(now * scale) <= FUSED_LIMIT;
        shrink[side] = shrink_factor(before, now, scale);
        unfused[side] = fused || now == -INFINITY ? 0 : now;
        unsettled |= !fused || shrink[side] < 0.5F;
        softmax->row_max[side] = now;
        softmax->shift[side] = fused ? -now * (DTYPE_IS_FP32 ? 1 : scale) : 0;
        softmax->row_sum[side] *= shrink[side];
    }
    if (any_lane(unfused[0] != 0 || unfused[1] != 0)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] -= unfused[side_of(i)];
    }
    shrink_output(output, shrink);
    return any_lane(unsettled);
}

INLINE float weight_of(float score, float shift, float scale_log2) {
    return fast_exp2(DTYPE_IS_FP32 ? (score + shift) * scale_log2 : fmaf(score, scale_log2, shift));
}

/* Leaves the scores as they are, in case they are needed again. */
INLINE void exponentiate(const Softmax *softmax, const float *scores, float scale_log2,
                         uint32_t *weights, float added[2]) {
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
        int side = side_of(i);
        float scale = scale_of_side(softmax, side, scale_log2);
        float low = weight_of(scores[i], softmax->shift[side], scale);
        float high = weight_of(scores[i + 1], softmax->shift[side], scale);
        put_weights(weights, i, low, high);
        added[side] = i < 4 ? low + high : added[side] + (low + high);
    }
}

/* Turns scores [16, WARP_COLUMNS] into weights, and rescales the output if need be. A
 * maximum from a `masked` block may rest on a few keys only, so it is not trusted. Returns whether
 * it looked for the maximum, which it does in any block with a key that dominates its row. */
INLINE bool softmax_step(Softmax *softmax, float *scores, bool masked, float scale_log2,
                         uint32_t *weights, float *output) {
    float added[2];
    bool look;
    for (;;) {
        look = softmax->needs_rescale;
        if (look)
            softmax->needs_rescale = raise_row_max(softmax, scores, output, scale_log2) || masked;
        exponentiate(softmax, scores, scale_log2, weights, added);
        if (look || !any_lane(fmaxf(added[0], added[1]) > SUM_LIMIT))
            break;
        softmax->needs_rescale = true;
    }
    softmax->row_sum[0] += added[0];
    softmax->row_sum[1] += added[1];
    return look;
}

/* An output that is set aside takes its row_max along, and shrinks when it comes back. */
INLINE void softmax_set_aside(const Softmax *softmax, float *output, float *aside) {
    set_sums_aside(output, aside);
    UNROLLED_FOR (int side = 0; side < 2; side++)
        aside[32 * (SUMS + side)] = softmax->row_max[side];
}

INLINE void softmax_add_back(const Softmax *softmax, float *output, const float *aside,
                             float scale_log2) {
    float shrink[2];
    UNROLLED_FOR (int side = 0; side < 2; side++)
        shrink[side] = shrink_factor(aside[32 * (SUMS + side)], softmax->row_max[side],
                                     scale_of_side(softmax, side, scale_log2));
    add_sums_back(output, aside, shrink[0], shrink[1]);
}

/* What `score` lacks of row_max * factor: see base/remainders.h. */
INLINE float lost_in_rounding(float row_max, float factor, float score) {
    return has_exact_scores(score) ? fmaf(row_max, factor, -score) : 0;
}

/* Gives each row's factor for the output, and its LSE: 0 and the sink if it saw no key. A sink is
 * one more step of the softmax, with one score and no value. No sink is one of -infinity. */
INLINE void softmax_finish(const Softmax *softmax, float scale, const float sinks[2],
                           float normalizer[2], Lse lse[2]) {
    float sum[2], score[2], lost[2];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float row_max = softmax->row_max[side],
              factor = natural_scale_of_side(softmax, side, scale);
        sum[side] = quad_sum(softmax->row_sum[side]);
        score[side] = __fmul_rn(row_max, factor);
        lost[side] = lost_in_rounding(row_max, factor, score[side]);
        normalizer[side] = sum[side] == 0 ? 0 : fast_reciprocal(sum[side]);
        float log_sum = __logf(sum[side]);
        lse[side] = lse_of(fmaf(row_max, factor, log_sum), score[side], log_sum + lost[side]);
    }
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float sink = sinks[side];
        if (sink == -INFINITY)
            continue;
        float largest = fmaxf(score[side], sink),
              shrink = __expf(score[side] - largest + lost[side]);
        float total = fmaf(sum[side], shrink, __expf(sink - largest)), log_sum = __logf(total);
        normalizer[side] = shrink * fast_reciprocal(total);
        lse[side] = lse_of(largest + log_sum, largest, log_sum);
    }
}

/* With split-KV, in place of softmax_finish: leaves one of the lane's rows for helpers/combine.cu.
 * The warp has the output's columns from `first` on. */
INLINE void softmax_leave_partial(const Softmax *softmax, float scale, const float *output,
                                  int side, const Partials *partials, int partial, Query query,
                                  int first) {
    float weight = quad_sum(softmax->row_sum[side]);
    if (!query.exists)
        return;
    float *row =
        partials->rows +
        offset_of_partial(partials, partial, query.token * partials->heads_in_tile + query.head);
    float row_max = softmax->row_max[side], factor = natural_scale_of_side(softmax, side, scale);
    float score = __fmul_rn(row_max, factor), lost = lost_in_rounding(row_max, factor, score);
    float growth = is_large_lse(score) ? __expf(lost) : 1;
    if (first == 0)
        *(float2 *)(row + lane_column()) = {score, weight * growth};
    write_fp32_row(row + PREFACE + first, INT16_MAX, output, 2 * SUMS, side, growth);
}

#endif
