/* Which blocks of a tile a mask leaves. A warp looks at 32 of them at a time: once ahead of time,
 * to count them, and again as it streams them. So no list is kept, however long the row. */
#ifndef CATTN_CUDA_KERNELS_SM90_SURVEY_CUH
#define CATTN_CUDA_KERNELS_SM90_SURVEY_CUH

#include "cuda/kernels/sm90/shared.cuh"

INLINE int blocks_between(int begin, int end) {
    return CEIL_DIV((uint32_t)(end - begin), TILE_COLUMNS);
}

/* How many blocks are streamed for each head. */
INLINE int blocks_of(const AttentionParams *params, const Tile *tile) {
    return is_sparse(params) ? tile->blocks : blocks_between(tile->seen.begin, tile->seen.end);
}

/* With the first of the tile's query heads. */
INLINE Site site_of(const Work *work, const Tile *tile) {
    return Site{tile->sequence, tile->head * repeats_of(work), tile->row, tile->rows.length,
                grid_of(PART, &work->rules, tile->rows.length, tile->columns.length)};
}

/* Each lane gives the verdicts on one of the 32 blocks from column `first` on. */
INLINE uint32_t judge_blocks(const AttentionParams *params, const Site *site, int first, int end) {
    int column = first + lane_index() * TILE_COLUMNS;
    return column < end ? judge_block(modifiers_of(params), site, repeats_of(&params->work), column)
                        : ALL_HIDDEN;
}

/* Counts a sparse tile's blocks, and moves its start up to the first. They begin on multiples of
 * their size, where the cells do. */
INLINE void survey_tile(const AttentionParams *params, Tile *tile, Site *site) {
    int begin = tile->seen.begin, end = tile->seen.end, blocks = 0;
    if (lane_index() == 0)
        *site = site_of(&params->work, tile);
    __syncwarp();
    ROLLED_FOR (int first = begin < end ? begin - begin % TILE_COLUMNS : end; first < end;
                first += 32 * TILE_COLUMNS) {
        uint32_t verdicts = judge_blocks(params, site, first, end);
        uint32_t lanes = __ballot_sync(ALL_LANES, verdicts != ALL_HIDDEN);
        if (blocks == 0 && lanes && lane_index() == 0)
            tile->seen.begin = first + (__ffs(lanes) - 1) * TILE_COLUMNS;
        blocks += __popc(lanes);
    }
    if (lane_index() == 0)
        tile->blocks = blocks;
}

#endif
