/* The rule of base/dropout.h, for a warp's block of weights. Each lane draws the words of its own
 * two rows, and of every 32nd column for the whole warp. */
#ifndef CATTN_CUDA_KERNELS_SCORE_DROPOUT_CUH
#define CATTN_CUDA_KERNELS_SCORE_DROPOUT_CUH

#include "cuda/kernels/score/block_info.cuh"
#include "cuda/kernels/weights.cuh"

typedef struct Draw {
    uint32_t rows[2], columns[CEIL_DIV(WARP_COLUMNS, 32)];
    uint32_t neighbours[2]; /* the words of the two columns that this lane was last asked about */
    uint32_t threshold;
} Draw;

/* For a warp that starts at `row` of the tile. */
INLINE Draw draw_words(const Modifiers *modifiers, const BlockInfo *info, int row) {
    uint64_t of_rows = info->dropout_sources[ROWS_ARE_KEYS(PART) ? OF_KEYS : OF_QUERIES];
    uint64_t of_columns = info->dropout_sources[ROWS_ARE_KEYS(PART) ? OF_QUERIES : OF_KEYS];
    Draw draw;
    UNROLLED_FOR (int side = 0; side < 2; side++)
        draw.rows[side] = dropout_word(of_rows, info->site.row + row + row_of_side(side));
    UNROLLED_FOR (int column = 0; column < WARP_COLUMNS; column += 32)
        draw.columns[column / 32] = dropout_word(of_columns, info->column + column + lane_index());
    draw.threshold = modifiers->dropout.threshold;
    return draw;
}

/* Whether element i is kept. The whole warp asks about each element, in order. */
INLINE bool keeps(Draw *draw, int i) {
    if (side_of(i) == 0)
        draw->neighbours[i % 2] = __shfl_sync(ALL_LANES, draw->columns[column_of(i) / 32],
                                              column_of(i) % 32 + lane_column());
    return is_kept(draw->rows[side_of(i)], draw->neighbours[i % 2], draw->threshold);
}

INLINE void drop_weights(uint32_t *weights, const Modifiers *modifiers, const BlockInfo *info,
                         int row) {
    Draw draw = draw_words(modifiers, info, row);
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
        drop_unless(keeps(&draw, i), weights, i);
}

#endif
