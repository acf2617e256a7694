/* A block of a paged cache, which one warp loads in slabs (see abi/cache.h), each lane one. */
#ifndef CATTN_CUDA_KERNELS_SM90_SLABS_CUH
#define CATTN_CUDA_KERNELS_SM90_SLABS_CUH

#include "cuda/kernels/sm90/rows.cuh"
#include "cuda/kernels/variant.cuh"

static_assert(FEATURES != PAGED || TILE_COLUMNS % LARGEST_SLAB == 0, "a block is whole slabs");

/* Its rows from `skipped` up to `count` are wanted, and only one of its ends may be cut. */
typedef struct Slab {
    Slot slot;
    int skipped, count;
} Slab;

/* How far before the first `wanted` key the blocks must begin, if no slab is to cross a page's end
 * or to be cut at both of its own. */
INLINE int rows_before(Span keys, Range wanted, int slab_rows) {
    int before = (keys.start + wanted.begin) & (slab_rows - 1);
    return before + wanted.end - wanted.begin > slab_rows ? before : 0;
}

/* This lane's, of the block at `column`. A page that does not exist gives zeros. */
INLINE Slab find_slab(const Pages *pages, int slab_rows, int sequence, Span keys, int column,
                      Range wanted) {
    int first = column + lane_index() * slab_rows;
    if (first >= min32(column + TILE_COLUMNS, wanted.end))
        return Slab{};
    Slot slot = find_slot(pages, pages->table ? sequence : keys.batch, keys.start + first);
    return Slab{slot, max32(wanted.begin - first, 0),
                page_exists(pages, slot.page) ? min32(wanted.end - first, slab_rows) : 0};
}

/* Like load_rows, but by all lanes. A box whose first row is left out reads the map's first
 * address, as an empty one does. So it comes from the map `late`, which starts where the tensor
 * does. There, counting more rows than a slab has moves the edge from the slab's end to its start.
 */
INLINE void load_slabs(uint32_t tile, int columns, const TensorMap *map, const TensorMap *late,
                       Slab slab, int slab_rows, int head, int width, const TensorMap *blank,
                       uint32_t barrier) {
    if (lane_index() == 0)
        barrier_arrive_expecting(barrier, TILE_BYTES(TILE_COLUMNS, columns));
    __syncwarp();
    Rows rows = {slab.slot.page, slab.slot.row, head, slab.count};
    tile += lane_index() * slab_rows * BOX_ROW_BYTES;
    if (slab.skipped > 0 && slab.count > 0) {
        rows.token -= slab_rows;
        rows.count += slab.skipped;
        load_boxes(tile, TILE_COLUMNS, slab_rows, columns, late, rows, width, blank, barrier);
    } else if (lane_index() * slab_rows < TILE_COLUMNS) {
        load_boxes(tile, TILE_COLUMNS, slab_rows, columns, map, rows, width, blank, barrier);
    }
    __syncwarp();
}

#endif
