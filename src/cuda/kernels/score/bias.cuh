/* The ways to read a bias. Each leaves scores * factor + bias, on a warp's block. */
#ifndef CATTN_CUDA_KERNELS_SCORE_BIAS_CUH
#define CATTN_CUDA_KERNELS_SCORE_BIAS_CUH

#include "cuda/kernels/score/block_info.cuh"
#include "cuda/kernels/swizzle.cuh"

/* Only the load is conditional. With its conversion it would become a branch, in which each load
 * waits for the one before. */
INLINE void add_bias_of_width(float *scores, float factor, WarpBlock block, const Elements *bias,
                              bool is_fp32, bool is_usual) {
    const View *view = &bias->view;
    const BlockInfo *info = block.info;
    int64_t row_stride = ROWS_ARE_KEYS(PART) ? view->dim_stride : view->token_stride;
    int64_t column_stride = ROWS_ARE_KEYS(PART) ? view->token_stride
                            : is_usual          ? 2
                                                : view->dim_stride;
    int first = info->column + lane_column(), columns = info->site.grid.columns - first;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const char *from = view_row(view, info->site.sequence, 0, own_row_of(block, side).head) +
                           row_to_read(block, side) * row_stride + first * column_stride;
        UNROLLED_FOR (int pair = 2 * side; pair < WARP_COLUMNS / 2; pair += 4) {
            UNROLLED_FOR (int i = pair; i < pair + 2; i++) {
                uint32_t bits = column_of(i) >= columns ? 0
                                : is_fp32               ? *(const uint32_t *)from
                                                        : *(const uint16_t *)from;
                float term = is_fp32    ? __uint_as_float(bits)
                             : is_usual ? unpack_pair(bits).x
                                        : widen_16_bits(bias, bits);
                scores[i] = fmaf(scores[i], factor, term);
                from += (column_of(i == pair ? i + 1 : pair + 4) - column_of(i)) * column_stride;
            }
        }
    }
}

/* Straight from global memory, so with any strides and any dtype. The usual bias has DTYPE's 16
 * bits and contiguous rows, and knowing that halves the instructions. */
INLINE void add_bias_in_place(float *scores, float factor, WarpBlock block, const Elements *bias) {
    if (bias->dtype == IS_F32)
        add_bias_of_width(scores, factor, block, bias, true, false);
    else if (!DTYPE_IS_FP32 && !ROWS_ARE_KEYS(PART) && bias->view.dim_stride == 2 &&
             bias->dtype == (DTYPE_IS_FP16 ? IS_F16 : IS_BF16))
        add_bias_of_width(scores, factor, block, bias, false, true);
    else
        add_bias_of_width(scores, factor, block, bias, false, false);
}

/* With HAS_TMA_BIAS, one group's block of the bias lies in shared memory as [queries, keys]. */
#define BIAS_QUERIES (ROWS_ARE_KEYS(PART) ? WARP_COLUMNS : GROUP_ROWS)
#define BIAS_KEYS (ROWS_ARE_KEYS(PART) ? GROUP_ROWS : WARP_COLUMNS)
#define BIAS_BYTES TILE_BYTES(BIAS_QUERIES, (PROVIDES(HAS_WIDE_BIAS) ? 2 : 1) * BIAS_KEYS)

/* A float counts as two columns of a tile. */
INLINE const float *loaded_float(uint32_t bias, int query, int key, int own_query, int own_key) {
    return (const float *)__cvta_shared_to_generic(
        bias + element_offset(BIAS_QUERIES, query, 2 * key, own_query, 2 * own_key));
}

INLINE void add_wide_bias_to_keys(float *scores, float factor, uint32_t bias, int row_in_group) {
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
        scores[i] = fmaf(scores[i], factor,
                         *loaded_float(bias, i / 4 * 8, row_in_group + 8 * side_of(i),
                                       lane_column() + i % 2, row_of_side(0)));
}

/* Elements i and i + 8 are 16 keys apart. Odd rows read them in the other order, or they would
 * meet the even rows in the same banks. */
INLINE void add_wide_bias_to_queries(float *scores, float factor, uint32_t bias, int row_in_group) {
    const bool is_odd = row_of_side(0) % 2;
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += i % 8 == 6 ? 10 : 2) {
        float2 pairs[2];
        UNROLLED_FOR (int turn = 0; turn < 2; turn++)
            pairs[turn] = *(const float2 *)loaded_float(bias, row_in_group + 8 * side_of(i),
                                                        column_of(i + 8 * turn), row_of_side(0),
                                                        lane_column() + 16 * is_odd);
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            float2 terms = is_odd ? pairs[1 - half] : pairs[half];
            scores[i + 8 * half] = fmaf(scores[i + 8 * half], factor, terms.x);
            scores[i + 8 * half + 1] = fmaf(scores[i + 8 * half + 1], factor, terms.y);
        }
    }
}

INLINE void add_narrow_bias(float *scores, float factor, uint32_t bias, int row_in_group) {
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

INLINE void add_bias(float *scores, float factor, WarpBlock block) {
    const int row_in_group = block.row % GROUP_ROWS;
    if (has(block.modifiers, HAS_NARROW_BIAS))
        add_narrow_bias(scores, factor, block.loaded_bias, row_in_group);
    else if (has(block.modifiers, HAS_WIDE_BIAS) && ROWS_ARE_KEYS(PART))
        add_wide_bias_to_keys(scores, factor, block.loaded_bias, row_in_group);
    else if (has(block.modifiers, HAS_WIDE_BIAS))
        add_wide_bias_to_queries(scores, factor, block.loaded_bias, row_in_group);
    else
        add_bias_in_place(scores, factor, block, &block.modifiers->bias);
}

#endif
