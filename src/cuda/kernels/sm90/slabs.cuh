/* A block of a paged cache, which is loaded in slabs (see abi/cache.h), each by one lane. */
#ifndef CATTN_CUDA_KERNELS_SM90_SLABS_CUH
#define CATTN_CUDA_KERNELS_SM90_SLABS_CUH

#include "cuda/kernels/sm90/rows.cuh"
#include "cuda/kernels/variant.cuh"

static_assert(!IS_PAGED || TILE_COLUMNS % LARGEST_SLAB == 0, "a block is whole slabs");

/* Its rows from `skipped` up to `count` are wanted, and only one of its ends may be cut. */
typedef struct Slab {
    Slot slot;
    int offset, skipped, count; /* offset: of its first row, from the block's */
} Slab;

/* How far before the first `wanted` key the blocks must begin, if no slab is to cross a page's end
 * or to be cut at both of its own. */
INLINE int rows_before(Span keys, Range wanted, int slab_rows) {
    int before = (keys.start + wanted.begin) & (slab_rows - 1);
    return before + wanted.end - wanted.begin > slab_rows ? before : 0;
}

/* The index-th from `column` on. The page is not looked at yet, so this need not wait for the
 * table. */
INLINE Slab find_slab(const Pages *pages, int slab_rows, int index, int sequence, Span keys,
                      int column, Range wanted) {
    int offset = index * slab_rows, first = column + offset;
    Slab slab = {
        {-1}, offset, max32(wanted.begin - first, 0), min32(wanted.end - first, slab_rows)};
    if (first < wanted.end)
        slab.slot = find_slot(pages, pages->table ? sequence : keys.batch, keys.start + first);
    return slab;
}

/* Like load_rows, but by the lanes whose slabs are in the block. A page that does not exist gives
 * zeros. A box whose first row is left out reads the map's first address, as an empty one does. So
 * it comes from the map `late`, which starts where the tensor does. There, counting more rows than
 * a slab has moves the edge from the slab's end to its start.
 */
INLINE void load_slabs(uint32_t tile, int columns, const TensorMap *map, const TensorMap *late,
                       const Pages *pages, Slab slab, int slab_rows, int head, int width,
                       const TensorMap *blank, uint32_t barrier) {
    if (slab.offset == 0)
        barrier_arrive_expecting(barrier, TILE_BYTES(TILE_COLUMNS, columns));
    Rows rows = {slab.slot.page, slab.slot.row, head,
                 page_exists(pages, slab.slot.page) ? slab.count : 0};
    tile += slab.offset * BOX_ROW_BYTES;
    bool is_own = (uint32_t)slab.offset<TILE_COLUMNS, is_late = slab.skipped> 0 && rows.count > 0;
    bool is_usual = rows.count > 0 && !is_late && width > columns - BOX_COLUMNS;
    if (is_own && is_usual) /* with nothing left to test, since this warp is short of time */
        load_boxes(tile, TILE_COLUMNS, slab_rows, columns, map, rows, columns, blank, barrier);
    if (any_lane(is_own && !is_usual)) {
        rows.token -= is_late ? slab_rows : 0;
        rows.count += is_late ? slab.skipped : 0;
        if (is_own && !is_usual)
            load_boxes(tile, TILE_COLUMNS, slab_rows, columns, is_late ? late : map, rows, width,
                       blank, barrier);
    }
    __syncwarp();
}

#endif
