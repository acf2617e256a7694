/* Which blocks of a tile a mask leaves. A warp looks at 32 of them at a time: once ahead of time,
 * to count them, and again as it streams them. So no list is kept, however long the row. */
#ifndef CATTN_CUDA_KERNELS_SM90_BLOCK_SCAN_CUH
#define CATTN_CUDA_KERNELS_SM90_BLOCK_SCAN_CUH

#include "cuda/kernels/sm90/shared.cuh"

/* Each lane gives the block kinds on one of the 32 blocks from column `first` on. */
INLINE uint32_t classify_blocks(const Sm90Params *params, const Site *site, int first, int end) {
    int column = first + lane_index() * TILE_COLUMNS;
    const Groups groups = {tokens_of_group(params), repeats_of(&params->attention.schedule),
                           packed_heads(packing_of(params)) > 1};
    return column < end ? classify_block(modifiers_of(params), site, groups, column) : ALL_HIDDEN;
}

/* The columns that the rules of visibility let a group's rows see. */
INLINE Range columns_of_group(const Sm90Params *params, const Site *site, int group) {
    const Visibility *rules = &params->attention.schedule.rules;
    int first = clamp32(site->row + group * tokens_of_group(params), 0, site->rows - 1);
    int last = min32(first + tokens_of_group(params), site->rows) - 1;
    return Range{visible_columns(PART, rules, site->grid, first).begin,
                 visible_columns(PART, rules, site->grid, last).end};
}

/* Takes in the 32 blocks from column `first` on. */
INLINE void scan_blocks(const Sm90Params *params, BlockScan *scan, int first) {
    Tile *tile = &scan->tile;
    uint32_t block_kinds = classify_blocks(params, &scan->site, first, tile->seen.end);
    uint32_t live = __ballot_sync(ALL_LANES, block_kinds != ALL_HIDDEN);
    if (!live)
        return;
    int column = first + lane_index() * TILE_COLUMNS;
    int index = tile->blocks + __popc(live & (1U << lane_index()) - 1);
    ROLLED_FOR (int group = 0; group < GROUPS; group++) {
        Range seen = scan->columns[group];
        if (kind_of_group(block_kinds, group) != BOX_IS_HIDDEN && column < seen.end &&
            column + TILE_COLUMNS > seen.begin) {
            atomicMin(&tile->runs[group].begin, index);
            atomicMax(&tile->runs[group].end, index + 1);
        }
    }
    __syncwarp();
    if (lane_index() == __ffs(live) - 1) {
        tile->blocks = index + __popc(live);
        if (index == 0)
            tile->first_column = column;
    }
    __syncwarp();
}

/* Counts a sparse tile's blocks, finds each group's run of them, and where the first is.
 * They begin on multiples of their size, where the cells do. */
INLINE void scan_tile(const Sm90Params *params, BlockScan *scan) {
    Tile *tile = &scan->tile;
    if (lane_index() == 0) {
        scan->site = site_of(&params->attention.schedule, tile);
        find_blocks(tile, aligned_origin(tile));
        tile->blocks = 0;
    }
    __syncwarp();
    int begin = tile->seen.begin;
    if (lane_index() < GROUPS) {
        scan->columns[lane_index()] = columns_of_group(params, &scan->site, lane_index());
        tile->runs[lane_index()] = Range{INT32_MAX, 0};
    }
    __syncwarp();
    if (begin >= tile->seen.end)
        return;
    ROLLED_FOR (int first = begin - begin % TILE_COLUMNS; first < tile->seen.end;
                first += 32 * TILE_COLUMNS)
        scan_blocks(params, scan, first);
}

#endif
