/* The JVP, element by element, on a warp's block [16, WARP_COLUMNS]. With t for a tangent, and with
 * weights P that are not yet divided by their row's sum,
 *
 *     tS = scale * (tq.k + q.tk) + tbias         H = P * tS
 *     tlse = sum(H) / sum(P)                     tout = sum(P tv + H v) / sum(P) - tlse * out
 *
 * All of these sums are linear in P, so the online softmax rescales them along with the output. */
#ifndef CATTN_CUDA_KERNELS_TANGENTS_CUH
#define CATTN_CUDA_KERNELS_TANGENTS_CUH

#include "cuda/kernels/results.cuh"
#include "cuda/kernels/score/dropout.cuh"
#include "cuda/kernels/score/score_mod.cuh"

static_assert(QK_DIM == VALUE_DIM, "all tensors have rows of one size here");

enum { PRIMAL, TANGENT }; /* of the resident tensors, and of the outputs */

/* A lane's share of sum(H) is in the last four of its sums, which are laid out like the others. */
#define SUM_OF_H_AT (SUMS - 4)

/* From tq.k + q.tk, once score_mod has put its derivative in, and the scores are final. A hidden
 * pair's may be NaN, which its weight of 0 would not cancel. */
INLINE void complete_score_tangents(float *tangents, const float *scores, bool is_masked,
                                    const JvpParams *jvp, WarpBlock block) {
    if (PROVIDES(HAS_BIAS) && jvp->bias.view.data) {
        add_bias_in_place(tangents, jvp->scale, block, &jvp->bias);
    } else {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            tangents[i] *= jvp->scale;
    }
    if (is_masked || has(block.modifiers, HAS_BIAS)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            tangents[i] = scores[i] == -INFINITY ? 0 : tangents[i];
    }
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

/* The softmax takes the true maxima. So no block is done again, which frees the scores' registers,
 * and no weight is above 1, which keeps H within the range of tS.
 *
 * The last term of tout cancels most of the one before it, so both must have the same rounding: P
 * and H count as the products will see them. */
INLINE void find_factors(Factors *f, Softmax *softmax, float *scores, const float *tangents,
                         float scale_log2, WarpBlock block, float *sums) {
    softmax->needs_rescale = true;
    softmax_step(softmax, scores, true, scale_log2, f->weights, sums);
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
        float2 pair = get_weights(f->weights, i);
        put_weights(f->weighed, i, pair.x * tangents[i], pair.y * tangents[i + 1]);
        pair = get_weights(f->weighed, i);
        sums[SUM_OF_H_AT + i % 4] += pair.x;
        sums[SUM_OF_H_AT + i % 4 + 1] += pair.y;
    }
    if (has(block.modifiers, HAS_DROPOUT))
        drop_factors(f, block);
}

/* Writes tlse, and subtracts its term. The sums of both outputs then need the same normalizer. */
INLINE void finish_tangents(const AttentionParams *params, const JvpParams *jvp,
                            const Softmax *softmax, const Finished *own, float *sums) {
    float sinks[2], normalizer[2], tlse[2];
    Lse lse[2];
    UNROLLED_FOR (int side = 0; side < 2; side++)
        sinks[side] = sink_of(&params->epilogue, own->rows[side].place.head);
    softmax_finish(softmax, params->scale, sinks, normalizer, lse);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const RowPlace row = own->rows[side];
        const float *shares = sums + SUM_OF_H_AT + 2 * side;
        tlse[side] = quad_sum(shares[0] + shares[1]) * normalizer[side];
        if (jvp->sinks.view.data && sinks[side] != -INFINITY)
            tlse[side] += __expf(sinks[side] - lse[side].value - lse[side].remainder) *
                          number_of_head(&jvp->sinks, 0, row.place.head);
        if (jvp->lse.data && row.exists && lane_column() == 0 && own->first == 0)
            *(float *)view_place(&jvp->lse, row.place) = tlse[side];
    }
    UNROLLED_FOR (int i = 0; i < SUMS_OF(PRIMAL); i++)
        sums[SUMS_AT(TANGENT) + i] = fmaf(-tlse[side_of(i)], sums[i], sums[SUMS_AT(TANGENT) + i]);
}

#endif
