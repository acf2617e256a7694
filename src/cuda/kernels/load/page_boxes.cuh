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

/* Like load_rows, but by the lanes whose page boxes are in the block. A page that does not exist
 * gives zeros. A box whose first row is left out reads the map's first address, as an empty one
 * does. So it comes from the map `late`, which starts where the tensor does. There, counting more
 * rows than a page box has moves the edge from the page box's end to its start.
 */
INLINE void load_page_boxes(uint32_t tile, int columns, const TensorMap *map, const TensorMap *late,
                            const Pages *pages, PageBox page_box, int box_rows, int head, int width,
                            const TensorMap *blank, uint32_t barrier) {
    if (page_box.offset == 0)
        barrier_arrive_expecting(barrier, TILE_BYTES(TILE_COLUMNS, columns));
    Rows rows = {page_box.slot.page, page_box.slot.row, head,
                 page_exists(pages, page_box.slot.page) ? page_box.count : 0};
    tile += page_box.offset * BOX_ROW_BYTES;
    bool is_own = (uint32_t)page_box.offset < TILE_COLUMNS;
    bool is_late = page_box.skipped > 0 && rows.count > 0;
    bool is_usual = rows.count > 0 && !is_late && width > columns - BOX_COLUMNS;
    if (is_own && is_usual) /* with nothing left to test, since this warp is short of time */
        load_boxes(tile, TILE_COLUMNS, BoxShape{box_rows, box_rows}, columns, map, rows, columns,
                   blank, barrier);
    if (any_lane(is_own && !is_usual)) {
        rows.token -= is_late ? box_rows : 0;
        rows.count += is_late ? page_box.skipped : 0;
        if (is_own && !is_usual)
            load_boxes(tile, TILE_COLUMNS, BoxShape{box_rows, box_rows}, columns,
                       is_late ? late : map, rows, width, blank, barrier);
    }
    __syncwarp();
}

#endif
