/* Where a tile's elements lie in shared memory; abi/layout.h has its boxes. The swizzle permutes
 * the 16-byte pieces of each row by the row's number, so that a column is spread over all banks. */
#ifndef CATTN_CUDA_KERNELS_SWIZZLE_CUH
#define CATTN_CUDA_KERNELS_SWIZZLE_CUH

#include "cuda/abi/layout.h"
#include "cuda/kernels/fragment.cuh"

/* Where a column starts in row 0 of a tile, before the swizzle: what a wgmma descriptor wants. */
INLINE uint32_t column_offset(int tile_rows, int column) {
    return column / BOX_COLUMNS * tile_rows * BOX_ROW_BYTES + column % BOX_COLUMNS * 2;
}

/* Of element (row + own_row, column + own_column). The lane's own terms are kept apart from those
 * that are known when compiling, so that a whole tile takes only a few address registers. `row` is
 * a multiple of 8, and the two columns have no bit in common. */
INLINE uint32_t element_offset(int tile_rows, uint32_t row, uint32_t column, uint32_t own_row,
                               uint32_t own_column) {
    uint32_t own = own_row * BOX_ROW_BYTES + (own_column * 2 ^ own_row % 8 * 16);
    return (column / BOX_COLUMNS * tile_rows + row) * BOX_ROW_BYTES +
           (own ^ column % BOX_COLUMNS * 2);
}

/* Where this lane points to move the 16 x 16 matrix at (row, column). */
INLINE uint32_t matrix_offset(int tile_rows, int row, int column) {
    return element_offset(tile_rows, row, column, lane_index() % 16, lane_index() / 16 * 8);
}

/* The same with two of its quarters exchanged, as in its transpose. */
INLINE uint32_t mirrored_offset(int tile_rows, int row, int column) {
    int lane = lane_index();
    return element_offset(tile_rows, row, column, lane / 16 * 8 + lane % 8, lane & 8);
}

#endif
