/* The JVP, element by element, on a warp's block [16, WARP_COLUMNS]. With t for a tangent, and with
 * weights P that are not yet divided by their row's sum,
 *
 *     tS = scale * (tq.k + q.tk) + tbias         H = P * tS
 *     tlse = sum(H) / sum(P)                     tout = sum(P tv + H v) / sum(P) - tlse * out
 *
 * All of these sums are linear in P, so the online softmax rescales them along with the output.
 *
 * What all of a row's tS have in common cancels in tout, but would be rounded with H first. So H
 * is of tS less a centre: the row's mean tS, which is taken anew as its weights grow. */
#ifndef CATTN_CUDA_KERNELS_TANGENTS_CUH
#define CATTN_CUDA_KERNELS_TANGENTS_CUH

#include "cuda/kernels/results.cuh"
#include "cuda/kernels/score/dropout.cuh"
#include "cuda/kernels/score/score_mod.cuh"

static_assert(QK_DIM == VALUE_DIM, "all tensors have rows of one size here");

enum { PRIMAL, TANGENT }; /* of the resident tensors, and of the outputs */

/* A lane's share of sum(H) follows the outputs' sums, in the first element of each side. The
 * second is its share of the weights that the centre was taken from. */
#define SUM_OF_H_AT SUMS_AT(OUTPUTS)
#define CENTRED_AT (SUM_OF_H_AT + 1)

/* While a row's weights have grown no more than this, its centre is within the spread of its tS. */
#define MOST_GROWTH 4

/* A lane's share of the state of its two rows, beside their sums. */
typedef struct Jvp {
    Softmax softmax;
    float centres[2];
} Jvp;

INLINE void start_jvp(Jvp *state) {
    state->centres[0] = state->centres[1] = 0;
    state->softmax = softmax_start();
}

/* From tq.k + q.tk, once score_mod has put its derivative in, and the scores are final. Returns the
 * factor that tS still lacks. A hidden pair's may be NaN, which its weight of 0 would not cancel.
 */
INLINE float complete_score_tangents(float *tangents, const float *scores, bool is_masked,
                                     const JvpParams *jvp, WarpBlock block) {
    const bool has_bias = PROVIDES(HAS_BIAS) && jvp->bias.view.data;
    if (has_bias)
        add_bias_in_place(tangents, jvp->scale, block, &jvp->bias);
    if (is_masked || has(block.modifiers, HAS_BIAS | HAS_SCORE_MOD)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            tangents[i] = scores[i] == -INFINITY ? 0 : tangents[i];
    }
    return has_bias ? 1 : jvp->scale;
}

/* The left operands of the sums: P and H. */
typedef struct Factors {
    uint32_t weights[WEIGHT_WORDS], weighed[WEIGHT_WORDS];
} Factors;

INLINE void drop_factors(Factors *f, WarpBlock block) {
    Draw draw = draw_words(block.modifiers, block.info, block.row);
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
        bool is_kept = keeps(&draw, i);
        drop_unless(is_kept, f->weights, i);
        drop_unless(is_kept, f->weighed, i);
    }
}

/* To the mean tS of all of a row's keys so far, those of this block included. The sums are of the
 * earlier ones, and follow exactly. */
INLINE void move_centre(Jvp *state, int side, const float *weights, const float *tangents,
                        float factor, float *sums) {
    const float earlier = state->softmax.row_sum[side], before = state->centres[side];
    float weight = earlier, sum = 0;
    UNROLLED_FOR (int i = 2 * side; i < WARP_COLUMNS / 2; i += 4) {
        weight += weights[i] + weights[i + 1];
        sum = fmaf(weights[i + 1], tangents[i + 1], fmaf(weights[i], tangents[i], sum));
    }
    sums[CENTRED_AT + 2 * side] = weight;
    sum = quad_sum(fmaf(sum, factor, fmaf(earlier, before, sums[SUM_OF_H_AT + 2 * side])));
    weight = quad_sum(weight);
    state->centres[side] = weight > 0 ? sum * fast_reciprocal(weight) : before;
    const float step = state->centres[side] - before;
    sums[SUM_OF_H_AT + 2 * side] -= step * earlier;
    UNROLLED_FOR (int i = 0; i < SUMS_OF(PRIMAL); i++)
        if (side_of(i) == side)
            sums[SUMS_AT(TANGENT) + i] -= step * sums[i];
}

/* The softmax takes the true maxima. So no block is done again, and the weights can take the place
 * of the scores; and no weight is above 1, which keeps H within the range of tS. */
INLINE void find_factors(Factors *f, Jvp *state, float *scores, const float *tangents, float factor,
                         float scale_log2, WarpBlock block, float *sums) {
    Softmax *softmax = &state->softmax;
    float *weights = scores, added[2];
    raise_row_max(softmax, scores, sums, scale_log2);
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
        const int side = side_of(i);
        weights[i] =
            weight_of(scores[i], softmax->shift[side], scale_of_side(softmax, side, scale_log2));
        added[side] = i == 2 * side ? weights[i] : added[side] + weights[i];
    }
    bool has_grown = false;
    UNROLLED_FOR (int side = 0; side < 2; side++)
        has_grown |=
            softmax->row_sum[side] + added[side] > MOST_GROWTH * sums[CENTRED_AT + 2 * side];
    if (__builtin_expect(any_lane(has_grown), false))
        UNROLLED_FOR (int side = 0; side < 2; side++)
            move_centre(state, side, weights, tangents, factor, sums);
    softmax->row_sum[0] += added[0], softmax->row_sum[1] += added[1];
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
        const float centre = state->centres[side_of(i)];
        const float low = weights[i] * fmaf(tangents[i], factor, -centre);
        const float high = weights[i + 1] * fmaf(tangents[i + 1], factor, -centre);
        put_weights(f->weights, i, weights[i], weights[i + 1]);
        put_weights(f->weighed, i, low, high);
        sums[SUM_OF_H_AT + i % 4] += low + high;
    }
    if (has(block.modifiers, HAS_DROPOUT))
        drop_factors(f, block);
}

/* Only the outputs' sums are set aside, and they take their centres along. */
INLINE void set_jvp_aside(const Jvp *state, float *sums, float *aside) {
    UNROLLED_FOR (int i = 0; i < SUM_OF_H_AT; i++) {
        aside[32 * i] = sums[i];
        sums[i] = 0;
    }
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        aside[32 * (SUM_OF_H_AT + side)] = state->softmax.row_max[side];
        aside[32 * (SUM_OF_H_AT + 2 + side)] = state->centres[side];
    }
}

INLINE void add_jvp_back(const Jvp *state, float *sums, const volatile float *aside,
                         float scale_log2) {
    float shrink[2], step[2];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        shrink[side] = shrink_factor(aside[32 * (SUM_OF_H_AT + side)], state->softmax.row_max[side],
                                     scale_log2);
        step[side] = state->centres[side] - aside[32 * (SUM_OF_H_AT + 2 + side)];
    }
    UNROLLED_FOR (int i = 0; i < SUMS_OF(PRIMAL); i++) {
        const int side = side_of(i), twin = SUMS_AT(TANGENT) + i;
        const float output = aside[32 * i] * shrink[side];
        sums[i] += output;
        sums[twin] += aside[32 * twin] * shrink[side] - step[side] * output;
    }
}

/* Writes all that belongs to the rows but the two outputs, and gives the factor of both's sums. */
INLINE void finish_jvp(const AttentionParams *params, const JvpParams *jvp, const Jvp *state,
                       const Finished *own, float *sums, float normalizer[2]) {
    float sinks[2], off_centre[2]; /* off_centre: tlse less the centre */
    Lse lse[2];
    UNROLLED_FOR (int side = 0; side < 2; side++)
        sinks[side] = sink_of(&params->epilogue, own->rows[side].place.head);
    softmax_finish(&state->softmax, params->scale, sinks, normalizer, lse);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const RowPlace row = own->rows[side];
        const float centre = state->centres[side];
        off_centre[side] = quad_sum(sums[SUM_OF_H_AT + 2 * side]) * normalizer[side];
        if (sinks[side] != -INFINITY) {
            float tangent =
                jvp->sinks.view.data ? number_of_head(&jvp->sinks, 0, row.place.head) : 0;
            off_centre[side] +=
                __expf(sinks[side] - lse[side].value - lse[side].remainder) * (tangent - centre);
        }
        if (jvp->lse.data && row.exists && lane_column() == 0 && own->first == 0)
            *(float *)view_place(&jvp->lse, row.place) = off_centre[side] + centre;
    }
    UNROLLED_FOR (int i = 0; i < SUMS_OF(PRIMAL); i++)
        sums[SUMS_AT(TANGENT) + i] =
            fmaf(-off_centre[side_of(i)], sums[i], sums[SUMS_AT(TANGENT) + i]);
    finish_rows(&params->epilogue, &state->softmax, params->scale, own, false, normalizer);
}

#endif
