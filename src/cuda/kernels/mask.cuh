/* Hides the pairs of a block in which the query does not see the key. */
#ifndef CATTN_CUDA_KERNELS_MASK_CUH
#define CATTN_CUDA_KERNELS_MASK_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/variant.cuh"

/* Puts `hidden` into what lies outside each side's columns, counted from this lane's first.
 * Elements are replaced, not added to, so a NaN in a hidden key goes no further. */
INLINE void hide_outside(float *block, float hidden, const int begin[2], const int end[2]) {
    if (any_lane(begin[1] > 0)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            block[i] = column_of(i) < begin[side_of(i)] ? hidden : block[i];
    }
    if (any_lane(min(end[0], end[1]) <= column_of(WARP_COLUMNS / 2 - 1))) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            block[i] = column_of(i) >= end[side_of(i)] ? hidden : block[i];
    }
}

/* For block [16, WARP_COLUMNS], whose corner is at (row, column). All but its first `rows` are
 * hidden too. */
INLINE void mask_block(float *block, float hidden, const Visibility *rules, Grid grid, int row,
                       int column, int rows) {
    int begin[2], end[2];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Range seen = visible_columns(PART, rules, grid, row + row_of_side(side));
        begin[side] = seen.begin - column - lane_column();
        end[side] = row_of_side(side) < rows ? seen.end - column - lane_column() : 0;
    }
    hide_outside(block, hidden, begin, end);
}

#endif
