/* Rows of 16-bit elements in shared memory, and their way to and from global memory. */
#ifndef CATTN_CUDA_KERNELS_LOAD_TMA_ROWS_CUH
#define CATTN_CUDA_KERNELS_LOAD_TMA_ROWS_CUH

#include "cuda/kernels/swizzle.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/warp.cuh"

/* tensor[batch, token : token + count, head, column :], as the first `count` rows of a tile. */
typedef struct Rows {
    int32_t batch, token, head, count, column;
} Rows;

/* TMA clips at the edge of a tensor, but a tile must stop at the end of its sequence:
 * what follows may be NaN, or another sequence's output. So the maps give tokens two dimensions of
 * the same stride, the first as long as a tile, and start one tile early (see host/tensor_map.c).
 * Moving `count` from one coordinate to the other leaves the address as it is, and puts the edge of
 * the first dimension just after the last row that is wanted. */
INLINE Corner corner_of(Rows rows, int tokens, int column) {
    Corner corner = {{rows.column + column, tokens - rows.count, rows.token + rows.count, rows.head,
                      rows.batch}};
    return corner;
}

/* A map's box has so many `tokens`, of one head or of several. It is given `rows` of a tile, and
 * leaves the last of those alone if it has fewer. */
typedef struct BoxShape {
    int tokens, rows;
} BoxShape;

INLINE bool has_box(Rows rows, int column, int width) {
    return rows.count > 0 && (column == 0 || column < width);
}

/* Fills some rows of a tile, with zeros past the tokens and the `width` that exist. Loading a box
 * with nothing in it reads the map's first address, which lies before the tensor. So such a box is
 * taken from the map `blank`, whose first address is sound. */
INLINE void load_boxes(uint32_t first_row, int tile_rows, BoxShape shape, int columns,
                       const TensorMap *map, Rows rows, int width, const TensorMap *blank,
                       uint32_t barrier) {
    UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS) {
        uint32_t box = first_row + TILE_BYTES(tile_rows, column);
        if (has_box(rows, column, width)) {
            tma_load(box, map, corner_of(rows, shape.tokens, column), barrier);
            continue;
        }
#pragma unroll 1
        for (int row = 0; row < shape.rows; row += BLANK_ROWS(TILE_COLUMNS))
            tma_load(box + row * BOX_ROW_BYTES, blank, Corner{{BOX_COLUMNS}}, barrier);
    }
}

/* Fills a whole tile, and arrives on `barrier`. */
INLINE void load_rows(uint32_t tile, int tile_rows, int columns, const TensorMap *map, Rows rows,
                      int width, const TensorMap *blank, uint32_t barrier) {
    barrier_arrive_expecting(barrier, TILE_BYTES(tile_rows, columns));
    load_boxes(tile, tile_rows, BoxShape{tile_rows, tile_rows}, columns, map, rows, width, blank,
               barrier);
}

/* The same for GROUP_ROWS, from a map whose box has so many `tokens` of so many `heads`. Unused
 * rows get zeros, since what a row holds has a say in the branches of its warp's softmax. */
INLINE void load_packed_rows(uint32_t tile, int tokens, int heads, int columns,
                             const TensorMap *map, Rows rows, int width, const TensorMap *blank,
                             uint32_t barrier) {
    int bytes = TILE_BYTES(GROUP_ROWS, columns), used = TILE_BYTES(tokens * heads, BOX_COLUMNS);
    if (tokens * heads < GROUP_ROWS) {
        ROLLED_FOR (int column = 0; column < columns && has_box(rows, column, width);
                    column += BOX_COLUMNS) {
            ROLLED_FOR (int at = used; at < GROUP_ROWS * BOX_ROW_BYTES; at += 16, bytes -= 16)
                store_piece(tile + TILE_BYTES(GROUP_ROWS, column) + at, uint4{});
        }
        fence_async_proxy();
    }
    barrier_arrive_expecting(barrier, bytes);
    load_boxes(tile, GROUP_ROWS, BoxShape{tokens, GROUP_ROWS}, columns, map, rows, width, blank,
               barrier);
}

/* An empty box would take 100 microseconds, where nothing is mapped at the map's first address. */
INLINE void prefetch_rows(int tokens, int columns, const TensorMap *map, Rows rows, int width) {
    UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS)
        if (column == 0 || column < width)
            tma_prefetch(map, corner_of(rows, tokens, column));
}

/* From a tile of GROUP_ROWS, which is in use until tma_await_stores. */
INLINE void store_rows(uint32_t tile, int tokens, int columns, const TensorMap *map, Rows rows,
                       int width) {
    UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS)
        if (column == 0 || column < width)
            tma_store(tile + TILE_BYTES(GROUP_ROWS, column), map, corner_of(rows, tokens, column));
}

#endif
