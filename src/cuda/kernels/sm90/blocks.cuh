/* The iterator over the blocks of columns that a tile streams for one head: all that its rows see,
 * or with a mask those that are not hidden. It is run by a whole warp. */
#ifndef CATTN_CUDA_KERNELS_SM90_BLOCKS_CUH
#define CATTN_CUDA_KERNELS_SM90_BLOCKS_CUH

#include "cuda/kernels/sm90/block_scan.cuh"

typedef struct Blocks {
    int left;   /* blocks after the current one */
    int column; /* the current one's first */

    /* If IS_MODIFIED, the lanes classify 32 blocks at a time, from this column on. */
    int first_classified;
    uint32_t own_kinds, lanes_left;
} Blocks;

/* It stands before the first block. */
INLINE Blocks start_blocks(const Sm90Params *params, const Tile *tile, Streamer *own, int repeat) {
    if (IS_MODIFIED) {
        __syncwarp();
        if (lane_index() == 0) {
            own->next_info.site = own->site;
            own->next_info.site.head += repeat;
            complete_block_info(modifiers_of(params), &own->next_info);
        }
        __syncwarp();
    }
    int first = tile->first_column;
    return Blocks{tile->blocks, first - TILE_COLUMNS, first - 32 * TILE_COLUMNS};
}

/* Also puts the block's place and kind into the streamer's next_info. */
INLINE void pass_hidden_blocks(const Sm90Params *params, const Tile *tile, Streamer *own,
                               Blocks *blocks) {
    while (!blocks->lanes_left) {
        blocks->first_classified += 32 * TILE_COLUMNS;
        blocks->own_kinds =
            classify_blocks(params, &own->site, blocks->first_classified, tile->seen.end);
        blocks->lanes_left = __ballot_sync(ALL_LANES, blocks->own_kinds != ALL_HIDDEN);
    }
    int lane = __ffs(blocks->lanes_left) - 1;
    blocks->lanes_left &= blocks->lanes_left - 1;
    blocks->column = blocks->first_classified + lane * TILE_COLUMNS;
    if (lane_index() == lane) {
        own->next_info.column = blocks->column;
        own->next_info.block_kinds = blocks->own_kinds;
    }
    __syncwarp();
}

INLINE void next_block(const Sm90Params *params, const Tile *tile, Streamer *own, Blocks *blocks) {
    blocks->left--;
    if (IS_MODIFIED)
        pass_hidden_blocks(params, tile, own, blocks);
    else
        blocks->column += TILE_COLUMNS;
}

#endif
