/* The JVP, element by element, on a warp's block [16, WARP_COLUMNS]. With t for a tangent, and with
 * weights P that are not yet divided by their row's sum,
 *
 *     tS = scale * (tq.k + q.tk) + tbias         H = P * tS
 *     tlse = sum(H) / sum(P)                     tout = sum(P tv + H v) / sum(P) - tlse * out
 *
 * All of these sums are linear in P, so the online softmax rescales them along with the output.
 *
 * What all of a row's tS have in common cancels in tout, but would be rounded with H first. So each
 * row takes a centre from its first keys, and H is of tS less that. */
#ifndef CATTN_CUDA_KERNELS_TANGENTS_CUH
#define CATTN_CUDA_KERNELS_TANGENTS_CUH

#include "cuda/kernels/results.cuh"
#include "cuda/kernels/score/dropout.cuh"
#include "cuda/kernels/score/score_mod.cuh"

static_assert(QK_DIM == VALUE_DIM, "all tensors have rows of one size here");

enum { PRIMAL, TANGENT }; /* of the resident tensors, and of the outputs */

/* A lane's share of sum(H) follows the outputs' sums, in the first element of each side. */
#define SUM_OF_H_AT SUMS_AT(OUTPUTS)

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
    if (is_masked || has(block.modifiers, HAS_BIAS)) {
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

/* Before a step of the softmax. A row that has seen no key, or only such as a large bias hides,
 * takes the mean tS of the keys that will weigh. Its sums are about to shrink to 0. */
INLINE void find_centres(Jvp *state, const float *scores, const float *tangents, float factor,
                         float scale_log2) {
    const float beyond_floats = 150, weighing = 8; /* powers of two, of a weight */
    const float *row_max = state->softmax.row_max;
    if (__builtin_expect(!any_lane(fminf(row_max[0], row_max[1]) * scale_log2 < -beyond_floats),
                         true))
        return;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float largest = -INFINITY, sum = 0, count = 0;
        UNROLLED_FOR (int i = 2 * side; i < WARP_COLUMNS / 2; i += 4)
            largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
        largest = quad_max(largest);
        const float least = largest - weighing * fast_reciprocal(scale_log2);
        UNROLLED_FOR (int i = 2 * side; i < WARP_COLUMNS / 2; i += i % 2 ? 3 : 1)
            if (scores[i] >= least)
                sum += tangents[i], count++;
        float mean = quad_sum(sum) * fast_reciprocal(quad_sum(count)) * factor;
        if ((largest - row_max[side]) * scale_log2 > beyond_floats)
            state->centres[side] = mean;
    }
}

/* The softmax takes the true maxima. So no block is done again, which frees the scores' registers,
 * and no weight is above 1, which keeps H within the range of tS.
 *
 * The last term of tout cancels much of the one before it, so both must have the same rounding: P
 * and H count as the products will see them. */
INLINE void find_factors(Factors *f, Jvp *state, float *scores, const float *tangents, float factor,
                         float scale_log2, WarpBlock block, float *sums) {
    find_centres(state, scores, tangents, factor, scale_log2);
    state->softmax.needs_rescale = true;
    softmax_step(&state->softmax, scores, true, scale_log2, f->weights, sums);
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
        const float centre = state->centres[side_of(i)];
        float2 pair = get_weights(f->weights, i);
        put_weights(f->weighed, i, pair.x * fmaf(tangents[i], factor, -centre),
                    pair.y * fmaf(tangents[i + 1], factor, -centre));
        pair = get_weights(f->weighed, i);
        sums[SUM_OF_H_AT + i % 4] += pair.x + pair.y;
    }
    if (has(block.modifiers, HAS_DROPOUT))
        drop_factors(f, block);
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
