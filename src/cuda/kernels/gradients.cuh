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

#include "cuda/kernels/score/dropout.cuh"

enum { FOR_SCORES, FOR_DWEIGHTS }; /* the first and the second tensor of a pair */

#define SUMS_DSCORES (PART != BACKWARD_DV)                 /* for dQ or dK */
#define SUMS_WEIGHTS (PART == BACKWARD_DV || OUTPUTS == 2) /* for dV */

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
