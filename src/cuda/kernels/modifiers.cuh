/* The modifiers of scores, on a warp's block [16, WARP_COLUMNS], which starts at `row` of its tile.
 * Each takes the `factor` that the scores have yet to be multiplied by, which saves a pass. */
#ifndef CATTN_CUDA_KERNELS_MODIFIERS_CUH
#define CATTN_CUDA_KERNELS_MODIFIERS_CUH

#include "cuda/kernels/note.cuh"
#include "cuda/kernels/swizzle.cuh"

#include <math.h>

/* The instruction for tanh has too few bits for the LSE, and would share its unit with exp2, which
 * is the busiest. Up to this size a polynomial serves, minimax to a relative error of 2e-7. */
#define SMALL_FOR_TANH 0.625F

INLINE float tanh_of_small(float x) {
    float square = x * x;
    float sum = fmaf(0.0151952035F, square, -0.0519477932F);
    sum = fmaf(sum, square, 0.133081729F);
    sum = fmaf(sum, square, -0.333323411F);
    return fmaf(sum, square, 1) * x;
}

INLINE float tanh_of_any(float x) {
    float large = fmaf(-2, fast_reciprocal(1 + fast_exp2(x * (float)(2 * M_LOG2E))), 1);
    return fabsf(x) > SMALL_FOR_TANH ? large : tanh_of_small(x);
}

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

INLINE float with_alibi(float score, float factor, float slope, float distance) {
    return fmaf(score, factor, -slope * fabsf(distance));
}

/* What the scores have yet to be multiplied by, after take_tanh if there is a soft cap. */
INLINE float first_factor(const Modifiers *modifiers) {
    return has(modifiers, HAS_SOFTCAP) ? modifiers->softcap : modifiers->scale;
}

INLINE void add_alibi(float *scores, float factor, const Note *note, int row) {
    int origin = ROWS_ARE_KEYS(PART) ? -note->site.grid.origin : note->site.grid.origin;
    float distance = note->site.row + row + row_of_side(0) - note->column - lane_column() + origin;
    float slope = note->slope;
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
        scores[i] =
            with_alibi(scores[i], factor, slope, distance + (8 * side_of(i) - column_of(i)));
}

INLINE void add_bias_of_dtype(float *scores, float factor, const View *bias, bool is_fp32,
                              const Note *note, int row) {
    int64_t row_stride = ROWS_ARE_KEYS(PART) ? bias->dim_stride : bias->token_stride;
    int64_t column_stride = ROWS_ARE_KEYS(PART) ? bias->token_stride : bias->dim_stride;
    int first = note->column + lane_column(), columns = note->site.grid.columns - first;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const char *from = view_row(bias, note->site.sequence, 0, note->site.head) +
                           row_in_sequence(note, row, side) * row_stride + first * column_stride;
        UNROLLED_FOR (int pair = 2 * side; pair < WARP_COLUMNS / 2; pair += 4) {
            UNROLLED_FOR (int i = pair; i < pair + 2; i++) {
                float term = column_of(i) < columns ? load_number(from, is_fp32) : 0;
                scores[i] = fmaf(scores[i], factor, term);
                from += (column_of(i == pair ? i + 1 : pair + 4) - column_of(i)) * column_stride;
            }
        }
    }
}

/* Straight from global memory, so with any strides and either dtype. */
INLINE void add_bias(float *scores, float factor, const Numbers *bias, const Note *note, int row) {
    if (bias->is_fp32 || DTYPE_IS_FP32)
        add_bias_of_dtype(scores, factor, &bias->view, true, note, row);
    else
        add_bias_of_dtype(scores, factor, &bias->view, false, note, row);
}

/* With HAS_MAPPED_BIAS, one group's block of the bias lies in shared memory as [queries, keys]. */
#define BIAS_QUERIES (ROWS_ARE_KEYS(PART) ? WARP_COLUMNS : GROUP_ROWS)
#define BIAS_KEYS (ROWS_ARE_KEYS(PART) ? GROUP_ROWS : WARP_COLUMNS)
#define BIAS_BYTES TILE_BYTES(BIAS_QUERIES, BIAS_KEYS)

INLINE void add_loaded_bias(float *scores, float factor, uint32_t bias, int row_in_group) {
    UNROLLED_FOR (int column = 0; column < WARP_COLUMNS; column += 16) {
        uint32_t pairs[4];
        if (ROWS_ARE_KEYS(PART))
            load_matrix_transposed(pairs,
                                   bias + mirrored_offset(BIAS_QUERIES, column, row_in_group));
        else
            load_matrix(pairs, bias + matrix_offset(BIAS_QUERIES, row_in_group, column));
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            int i = column / 2 + 2 * pair;
            float2 terms = unpack_pair(pairs[pair]);
            scores[i] = fmaf(scores[i], factor, terms.x);
            scores[i + 1] = fmaf(scores[i + 1], factor, terms.y);
        }
    }
}

/* Follows take_tanh, if there is a soft cap. With ALiBi or a bias this leaves the scores
 * themselves. Without, it leaves them short of their last factor, which the softmax applies for
 * free. */
INLINE void add_to_scores(float *scores, const Modifiers *modifiers, const Note *note,
                          uint32_t verdict, int row, uint32_t loaded_bias) {
    float factor = first_factor(modifiers);
    if (has(modifiers, HAS_ALIBI)) {
        add_alibi(scores, factor, note, row);
        factor = 1;
    }
    if (verdict & MUST_READ(OF_BIAS)) {
        if (has(modifiers, HAS_MAPPED_BIAS))
            add_loaded_bias(scores, factor, loaded_bias, row % GROUP_ROWS);
        else
            add_bias(scores, factor, &modifiers->bias, note, row);
    } else if (has(modifiers, HAS_BIAS)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] *= factor;
    }
}

#endif
