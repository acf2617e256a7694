/* Rows of 16-bit elements in shared memory, and their way to and from global memory. */
#ifndef CATTN_CUDA_KERNELS_LOAD_TMA_ROWS_CUH
#define CATTN_CUDA_KERNELS_LOAD_TMA_ROWS_CUH

#include "cuda/kernels/swizzle.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/tma.cuh"

/* tensor[batch, token : token + count, head, column :], as the first `count` rows of a tile. */
typedef struct Rows {
    int32_t batch, token, head, count, column;
} Rows;

/* TMA clips at the edge of a tensor, but a tile must stop at the end of its sequence:
 * what follows may be NaN, or another sequence's output. So the maps give tokens two dimensions of
 * the same stride, the first as long as a tile, and start one tile early (see host/tensor_map.c).
 * Moving `count` from one coordinate to the other leaves the address as it is, and puts the edge of
 * the first dimension just after the last row that is wanted. */
INLINE Corner corner_of(Rows rows, int tile_rows, int column) {
    Corner corner = {{rows.column + column, tile_rows - rows.count, rows.token + rows.count,
                      rows.head, rows.batch}};
    return corner;
}

/* Fills `height` rows of a tile, with zeros past the rows and the `width` that exist. Loading a box
 * with nothing in it reads the map's first address, which lies before the tensor. So such a box is
 * taken from the map `blank`, whose first address is sound. */
INLINE void load_boxes(uint32_t first_row, int tile_rows, int height, int columns,
                       const TensorMap *map, Rows rows, int width, const TensorMap *blank,
                       uint32_t barrier) {
    UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS) {
        uint32_t box = first_row + TILE_BYTES(tile_rows, column);
        if (rows.count > 0 && (column == 0 || column < width)) {
            tma_load(box, map, corner_of(rows, height, column), barrier);
            continue;
        }
#pragma unroll 1
        for (int row = 0; row < height; row += BLANK_ROWS)
            tma_load(box + row * BOX_ROW_BYTES, blank, Corner{{BOX_COLUMNS}}, barrier);
    }
}

/* Fills a whole tile, and arrives on `barrier`. */
INLINE void load_rows(uint32_t tile, int tile_rows, int columns, const TensorMap *map, Rows rows,
                      int width, const TensorMap *blank, uint32_t barrier) {
    barrier_arrive_expecting(barrier, TILE_BYTES(tile_rows, columns));
    load_boxes(tile, tile_rows, tile_rows, columns, map, rows, width, blank, barrier);
}

INLINE void prefetch_rows(int tile_rows, int columns, const TensorMap *map, Rows rows) {
    UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS)
        tma_prefetch(map, corner_of(rows, tile_rows, column));
}

/* The tile is in use until tma_await_stores. */
INLINE void store_rows(uint32_t tile, int tile_rows, int columns, const TensorMap *map, Rows rows) {
    UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS)
        tma_store(tile + TILE_BYTES(tile_rows, column), map, corner_of(rows, tile_rows, column));
}

#endif
