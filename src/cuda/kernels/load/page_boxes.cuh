/* A block of a paged cache, which is loaded in page boxes (see abi/cache.h), each by one lane. */
#ifndef CATTN_CUDA_KERNELS_LOAD_PAGE_BOXES_CUH
#define CATTN_CUDA_KERNELS_LOAD_PAGE_BOXES_CUH

#include "cuda/kernels/load/tma_rows.cuh"
#include "cuda/kernels/variant.cuh"

static_assert(!IS_PAGED || TILE_COLUMNS % LARGEST_PAGE_BOX == 0, "a block is whole page boxes");

/* Its rows from `skipped` up to `count` are wanted, and only one of its ends may be cut. */
typedef struct PageBox {
    Slot slot;
    int offset, skipped, count; /* offset: of its first row, from the block's */
} PageBox;

/* How far before the first `wanted` key the blocks must begin, if no page box is to cross a page's
 * end or to be cut at both of its own. */
INLINE int rows_before(const Pages *pages, int box_rows, Span keys, Range wanted) {
    int before = pages->table ? (keys.start + wanted.begin) & (box_rows - 1) : 0;
    return before + wanted.end - wanted.begin > box_rows ? before : 0;
}

/* The index-th from `column` on. The page is not looked at yet, so this need not wait for the
 * table. */
INLINE PageBox find_page_box(const Pages *pages, int box_rows, int index, int sequence, Span keys,
                             int column, Range wanted) {
    int offset = index * box_rows, first = column + offset;
    PageBox page_box = {
        {-1}, offset, max32(wanted.begin - first, 0), min32(wanted.end - first, box_rows)};
    if (page_box.skipped < page_box.count)
        page_box.slot = find_slot(pages, pages->table ? sequence : keys.batch, keys.start + first);
    return page_box;
}

/* The warp gives zeros to these lanes' page boxes, each from its own `first` column on. That is
 * many times as fast as loading a box with nothing in it. */
INLINE void clear_page_boxes(uint32_t lanes, uint32_t own_rows, int first, int columns,
                             int box_rows) {
    ROLLED_FOR (; lanes; lanes &= lanes - 1) {
        uint32_t rows = __shfl_sync(ALL_LANES, own_rows, __ffs(lanes) - 1);
        ROLLED_FOR (int column = __shfl_sync(ALL_LANES, first, __ffs(lanes) - 1); column < columns;
                    column += BOX_COLUMNS)
            ROLLED_FOR (int at = 16 * lane_index(); at < box_rows * BOX_ROW_BYTES; at += 16 * 32)
                store_piece(rows + TILE_BYTES(TILE_COLUMNS, column) + at, uint4{});
    }
    fence_async_proxy();
    __syncwarp();
}

INLINE void load_page_box(uint32_t own_rows, int columns, const TensorMap *map, Rows rows,
                          int box_rows, int width, uint32_t barrier) {
    UNROLLED_FOR (int column = 0; column < columns; column += BOX_COLUMNS)
        if (column == 0 || column < width)
            tma_load(own_rows + TILE_BYTES(TILE_COLUMNS, column), map,
                     corner_of(rows, box_rows, column), barrier);
}

/* Like load_rows, but by the lanes whose page boxes are in the block, and the warp arrives for
 * those. A page that does not exist gives zeros. A box whose first row is left out reads the map's
 * first address. So it comes from the map `late`, which starts where the tensor does. There,
 * counting more rows than a page box has moves the edge from the page box's end to its start. */
INLINE void load_page_boxes(uint32_t tile, int columns, const TensorMap *map, const TensorMap *late,
                            const Pages *pages, PageBox page_box, int box_rows, int head, int width,
                            uint32_t barrier) {
    const bool is_own = (uint32_t)page_box.offset < TILE_COLUMNS;
    const bool is_loaded = is_own && page_exists(pages, page_box.slot.page);
    const int loaded_columns = is_loaded ? ROUND_UP(width, BOX_COLUMNS) : 0;
    tile += page_box.offset * BOX_ROW_BYTES;
    uint32_t to_clear = __ballot_sync(ALL_LANES, is_own && loaded_columns < columns);
    if (to_clear)
        clear_page_boxes(to_clear, tile, loaded_columns, columns, box_rows);
    int loads = __popc(__ballot_sync(ALL_LANES, is_loaded));
    if (lane_index() == 0)
        barrier_arrive_expecting(barrier, loads * TILE_BYTES(box_rows, width));

    Rows rows = {page_box.slot.page, page_box.slot.row, head, page_box.count};
    if (is_loaded &&
        page_box.skipped == 0) /* with little to test, since this warp is short of time */
        load_page_box(tile, columns, map, rows, box_rows, width, barrier);
    if (any_lane(is_loaded && page_box.skipped > 0)) {
        rows.token -= box_rows;
        rows.count += page_box.skipped;
        if (is_loaded && page_box.skipped > 0)
            load_page_box(tile, columns, late, rows, box_rows, width, barrier);
    }
    __syncwarp();
}

#endif
