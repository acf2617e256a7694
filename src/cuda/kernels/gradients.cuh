/* The backward pass, element by element, on a warp's block [16, WARP_COLUMNS]. For each query and
 * key that it visits,
 *
 *     weight = exp(score - lse)         dscore = weight * (dout.v - delta)
 *     dV += weight * dout               dK += dscore * q               dQ += dscore * k
 *
 * and dQ and dK are scaled at the end. Swapping queries with keys, and dout with V, turns the sum
 * for dQ into that for dK. So the same code serves every backward PART in abi/params.h; with keys
 * as rows, its tiles are the transposes of the forward's.
 */
#ifndef CATTN_CUDA_KERNELS_GRADIENTS_CUH
#define CATTN_CUDA_KERNELS_GRADIENTS_CUH

#include "cuda/kernels/row_stats.cuh"
#include "cuda/kernels/score/dropout.cuh"

enum { FOR_SCORES, FOR_DWEIGHTS }; /* the first and the second tensor of a pair */

#define SUMS_DSCORES (PART != BACKWARD_DV)                             /* for dQ or dK */
#define SUMS_WEIGHTS (PART == BACKWARD_DV || OUTPUTS == 2 || IS_SHORT) /* for dV */

#define KEPT_WORDS CEIL_DIV(WARP_COLUMNS / 2, 32) /* by dropout; a bit for each element */

/* A kernel that has the registers fetches what it needs of so many columns before it waits for
 * their product. */
#ifndef EARLY_COLUMNS
#define EARLY_COLUMNS 0
#endif

/* LSE_LOG2 and DELTA of a block's queries. */
typedef struct RowStats {
    float of_rows[2][2];                /* [which][side], if the rows are queries */
    const float *of_columns;            /* [which][TILE_COLUMNS] in shared memory, if not */
    float early[EARLY_COLUMNS / 4 + 1]; /* of those, the one that is needed next */
} RowStats;

/* `query` is that side's in `view`, or NULL if there is none. */
INLINE void fetch_row_stats(RowStats *row_stats, int side, const View *view, const void *query) {
    UNROLLED_FOR (int which = 0; which < 2; which++)
        row_stats->of_rows[which][side] =
            query ? *(const float *)((const char *)query + which * view->dim_stride) : 0;
}

INLINE float2 read_row_stats(const RowStats *row_stats, int which, int i) {
    return *(const float2 *)(row_stats->of_columns + which * TILE_COLUMNS + lane_column() +
                             column_of(i));
}

INLINE void fetch_early(RowStats *row_stats, int which) {
    UNROLLED_FOR (int i = 0; i < EARLY_COLUMNS / 2; i += 4) {
        float2 pair = read_row_stats(row_stats, which, i);
        row_stats->early[i / 2] = pair.x, row_stats->early[i / 2 + 1] = pair.y;
    }
}

/* For elements i and i + 1. */
INLINE float2 row_stats_pair(const RowStats *row_stats, int which, int i) {
    if (i < EARLY_COLUMNS / 2)
        return make_float2(row_stats->early[i / 4 * 2], row_stats->early[i / 4 * 2 + 1]);
    if (ROWS_ARE_KEYS(PART))
        return read_row_stats(row_stats, which, i);
    return make_float2(row_stats->of_rows[which][side_of(i)],
                       row_stats->of_rows[which][side_of(i)]);
}

/* For any of the warp's queries. The mark is the least of all integers. */
INLINE bool has_large_lse(const RowStats *row_stats) {
    if (!ROWS_ARE_KEYS(PART))
        return any_lane(marks_large_lse(row_stats->of_rows[LSE_LOG2][0]) ||
                        marks_large_lse(row_stats->of_rows[LSE_LOG2][1]));
    uint4 four = ((const uint4 *)row_stats->of_columns)[min32(lane_index(), WARP_COLUMNS / 4 - 1)];
    return any_lane(min32(min32(four.x, four.y), min32(four.z, four.w)) == MARK_OF_LARGE_LSE);
}

/* Leaves those queries' scores so that scores_to_weights has nothing more to subtract. `place`
 * is that of the warp's first query. It is rare, so it reads global memory, and loops over a copy
 * in local memory: unrolled, it would take registers from the loop around it. */
INLINE void subtract_large_lse(float *block, LastFactor factor, const RowStats *row_stats,
                               const View *all, Place place) {
    place.token += ROWS_ARE_KEYS(PART) ? lane_column() : row_of_side(0);
    const float *lses = row_stat(all, place, LARGE_LSE);
    const float *remainders = row_stat(all, place, LSE_REMAINDER);
    const float(*of_rows)[2] = row_stats->of_rows;
    float copy[WARP_COLUMNS / 2];
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
        copy[i] = block[i];
    ROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
        int query = ROWS_ARE_KEYS(PART) ? column_of(i) : 8 * side_of(i);
        float lse_log2 = ROWS_ARE_KEYS(PART) ? row_stats->of_columns[lane_column() + query]
                         : side_of(i)        ? of_rows[LSE_LOG2][1]
                                             : of_rows[LSE_LOG2][0];
        if (marks_large_lse(lse_log2))
            copy[i] = less_large_lse(copy[i], factor.scale, lses[query], remainders[query]) *
                      factor.inverse;
    }
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
        block[i] = copy[i];
}

INLINE void scores_to_weights(float *block, float scale_log2, const RowStats *row_stats) {
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
        float2 lse = row_stats_pair(row_stats, LSE_LOG2, i);
        block[i] = fast_exp2(fmaf(block[i], scale_log2, -lse.x));
        block[i + 1] = fast_exp2(fmaf(block[i + 1], scale_log2, -lse.y));
    }
}

/* dscore = weight * (dP - delta), where dP = dout.v. A dropped weight still has a dscore, through
 * the softmax's denominator. */
INLINE void subtract_delta(float *block, uint32_t kept[KEPT_WORDS], const RowStats *row_stats,
                           const Modifiers *modifiers, const BlockInfo *info, int row) {
    UNROLLED_FOR (int word = 0; word < KEPT_WORDS; word++)
        kept[word] = 0;
    if (has(modifiers, HAS_DROPOUT)) {
        Draw draw = draw_words(modifiers, info, row);
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
            if (keeps(&draw, i))
                kept[i / 32] |= 1U << i % 32;
            else
                block[i] = 0;
        }
    }
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
        float2 delta = row_stats_pair(row_stats, DELTA, i);
        block[i] = fmaf(block[i], dropout_factor(modifiers), -delta.x);
        block[i + 1] = fmaf(block[i + 1], dropout_factor(modifiers), -delta.y);
    }
}

/* A dscore can overflow fp16 though dQ and dK do not. Where helpers/dscore_scale.cu sees that
 * danger, the dscores are scaled down before they are rounded, and their sums up at the end. */
INLINE void scale_dscores(float *dp_minus_delta, float dscore_scale) {
    if (DTYPE_IS_FP16 && dscore_scale != 1) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            dp_minus_delta[i] *= dscore_scale;
    }
}

/* What the sums for dQ or dK are multiplied by at the end. */
INLINE float scale_of_sums(const AttentionParams *params, float dscore_scale) {
    float scale = params->backward.gradient_scale;
    return DTYPE_IS_FP16 ? without_dscore_scale(scale, dscore_scale) : scale;
}

/* The left operands of the sums. */
typedef struct Factors {
    uint32_t weights[WEIGHT_WORDS], dscores[WEIGHT_WORDS];
} Factors;

INLINE void find_factors(Factors *factors, const float *weights, const float *dp_minus_delta) {
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2) {
        if (SUMS_DSCORES)
            put_weights(factors->dscores, i, weights[i] * dp_minus_delta[i],
                        weights[i + 1] * dp_minus_delta[i + 1]);
        if (SUMS_WEIGHTS)
            put_weights(factors->weights, i, weights[i], weights[i + 1]);
    }
}

INLINE void drop_again(uint32_t *weights, const uint32_t kept[KEPT_WORDS]) {
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
        drop_unless(kept[i / 32] & 1U << i % 32, weights, i);
}

#endif
