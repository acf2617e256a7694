/* A block of a cache that page boxes do not fit, on Hopper. Warps copy it with cp.async, into the
 * layout that TMA would give it. A lane looks up one row, and eight lanes copy a row of a box. */
#ifndef CATTN_CUDA_KERNELS_LOAD_LOOSE_ROWS_CUH
#define CATTN_CUDA_KERNELS_LOAD_LOOSE_ROWS_CUH

#include "cuda/abi/cache.h"
#include "cuda/kernels/racecheck.cuh"
#include "cuda/kernels/swizzle.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

#define LOOSE_AT_ONCE 16 /* rows */

/* A key that is not `wanted` gets a page of -1. */
INLINE Slot find_loose_row(const Pages *pages, int sequence, Span keys, int key, Range wanted) {
    if (key < wanted.begin || key >= wanted.end)
        return Slot{-1};
    return find_slot(pages, pages->table ? sequence : keys.batch, keys.start + key);
}

/* Starts to load so many `rows` of a block from `first_row` on, which its first lanes have found.
 * Zeros stand for a page that does not exist, and for columns past the `width`. */
INLINE void load_loose_rows(uint32_t tile, int first_row, int rows, int columns, const View *view,
                            const Pages *pages, Slot slot, int head, int width) {
    const char *found = view_row(view, (uint32_t)slot.page, (uint32_t)slot.row, head);
    int own_row = lane_index() / 8, own_column = lane_index() % 8 * PIECE_COLUMNS;
    uint32_t existing = __ballot_sync(ALL_LANES, page_exists(pages, slot.page)) >> own_row;
    tile += first_row * BOX_ROW_BYTES;
    ROLLED_FOR (int first = 0; first < rows; first += LOOSE_AT_ONCE, existing >>= LOOSE_AT_ONCE) {
        const char *from[LOOSE_AT_ONCE / 4];
        UNROLLED_FOR (int row = 0; row < LOOSE_AT_ONCE; row += 4)
            from[row / 4] =
                (const char *)__shfl_sync(ALL_LANES, (uint64_t)found, first + row + own_row) +
                2 * own_column;
        UNROLLED_FOR (int row = 0; row < LOOSE_AT_ONCE; row += 4)
            UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS)
                copy_piece_async(tile + element_offset(TILE_COLUMNS, first + row - row % 8, column,
                                                       row % 8 + own_row, own_column),
                                 from[row / 4] + 2 * column,
                                 column < width - own_column ? existing & 1 << row : 0);
    }
}

/* Each lane arrives once its copies have landed. Whoever hands them to wgmma needs a proxy fence.
 */
INLINE void announce_copies(uint32_t barrier) {
    if (FOR_RACECHECK) {
        await_own_copies();
        barrier_arrive(barrier);
    } else {
        arrive_after_copies(barrier);
    }
}

#endif
