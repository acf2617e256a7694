/* The way through the blocks of one streamed head. It runs a block ahead of the arithmetic, so that
 * loads start early. Every warp works it out for itself, with the same result. */
#ifndef CATTN_CUDA_KERNELS_SM80_WALK_CUH
#define CATTN_CUDA_KERNELS_SM80_WALK_CUH

#include "cuda/kernels/sm80/warp.cuh"

typedef struct Walk {
    const char *firsts[2]; /* this thread's first pieces of the streamed head */
    int column;            /* of the next block; there is none if that is not before `end` */
    int end;
    uint32_t block_kind;
    Slot slot; /* in a cache, from the load of a block's keys to that of its values */

    /* With cells, the lanes classify 32 blocks at a time. */
    int first_classified;
    uint32_t own_kind, lanes_left;
} Walk;

INLINE bool has_next(const Walk *walk) {
    return walk->column < walk->end;
}

INLINE uint32_t classify_block_of_tile(const Warp *w, int column, int end) {
    const Site *site = &w->info.site;
    Range rows = {max32(site->row, 0),
                  min32(site->row + tokens_in(packing_of(w), TILE_ROWS), site->rows)};
    Range columns = {column, min32(column + TILE_COLUMNS, end)};
    Box box = {site->sequence,
               {site->head, site->head + packed_heads(packing_of(w))},
               ROWS_ARE_KEYS(PART) ? columns : rows,
               ROWS_ARE_KEYS(PART) ? rows : columns};
    uint32_t kind = column < end ? classify_box(modifiers_of(w)->cells, box) : BOX_IS_HIDDEN;
    if (!CALLS(modifiers_of(w), HAS_MASK_MOD) || kind == BOX_IS_HIDDEN)
        return kind;
    const Cells cells = cells_of_mask_function(site->sequence);
    int own = kind_of_box(&cells, box);
    return own == HIDDEN ? BOX_IS_HIDDEN : own == FULL ? kind : kind | MUST_CALL;
}

/* Passes over hidden blocks. */
INLINE void advance(const Warp *w, Walk *walk) {
    if (!has(modifiers_of(w), HAS_CELLS)) {
        walk->column += TILE_COLUMNS;
        return;
    }
    while (!walk->lanes_left) {
        walk->column = walk->first_classified += 32 * TILE_COLUMNS;
        if (!has_next(walk))
            return;
        walk->own_kind =
            classify_block_of_tile(w, walk->column + lane_index() * TILE_COLUMNS, walk->end);
        walk->lanes_left = __ballot_sync(ALL_LANES, walk->own_kind != BOX_IS_HIDDEN);
    }
    int lane = __ffs(walk->lanes_left) - 1;
    walk->lanes_left &= walk->lanes_left - 1;
    walk->column = walk->first_classified + lane * TILE_COLUMNS;
    walk->block_kind = __shfl_sync(ALL_LANES, walk->own_kind, lane);
}

/* With cells, blocks begin on multiples of their size, as the cells do. So they do where a row's
 * bits must not depend on the tile that it is in. */
INLINE int origin_of(const Warp *w, Range seen) {
    bool is_aligned = is_serving(w) || has(modifiers_of(w), HAS_CELLS);
    return seen.begin - (is_aligned ? seen.begin % TILE_COLUMNS : 0);
}

/* This thread's, in the streamed head of a dense tensor. */
INLINE const char *first_piece(const Warp *w, const View *view) {
    return own_part(rows_of(view, w->tile->columns, streamed_head(w), 0, 0, 0), TILE_COLUMNS).first;
}

INLINE Walk start_walk(const Warp *w) {
    Range seen = w->tile->seen;
    int first = w->tile->first_column;
    Walk walk = {{}, first - TILE_COLUMNS, seen.begin < seen.end ? seen.end : 0};
    UNROLLED_FOR (int which = 0; which < 2; which++)
        walk.firsts[which] = first_piece(w, &w->params->streamed[which]);
    walk.first_classified = first - 32 * TILE_COLUMNS;
    advance(w, &walk);
    return walk;
}

/* Makes the next block the current one. */
INLINE void enter_block(Warp *w, const Walk *walk) {
    w->info.column = walk->column + column_in_block(w);
    w->info.block_kinds = walk->block_kind;
}

/* The part of a dense block that this thread loads, from its first piece of the block on. */
INLINE void load_dense_block(uint32_t to, const char *first, int64_t stride, int count, int dim) {
    Rows rows = own_part(Rows{NULL, stride, Range{0, count}, dim * ELEMENT_BYTES}, TILE_COLUMNS);
    rows.first = first;
    if (count >= TILE_COLUMNS && dim == QK_DIM)
        load_rows(to, TILE_COLUMNS, ROW_UNITS, rows, true);
    else
        load_rows(to, TILE_COLUMNS, ROW_UNITS, rows, false);
}

/* Starts to load one tensor of the next block. */
INLINE void load_block(const Warp *w, Walk *walk, int which, int stage) {
    int64_t stride = w->params->streamed[which].token_stride;
    int count = walk->end - walk->column, dim = w->params->attention.input_dims[which];
    uint32_t to = boxes_of(w) + STREAMED_AT(stage, which);
    if (is_serving(w) && which == KEYS)
        walk->slot = look_up_rows(cache_of(w), w->tile->sequence, w->tile->columns, walk->column,
                                  w->tile->seen);
    if (is_serving(w)) {
        load_cached(to, cache_of(w), served_as(w), &w->params->streamed[which], streamed_head(w),
                    dim, walk->slot, false);
        load_block_scales(w->shared->floats[stage][which], cache_of(w), served_as(w), which,
                          streamed_head(w), walk->slot);
    } else {
        load_dense_block(to, walk->firsts[which] + (uint32_t)walk->column * stride, stride, count,
                         dim);
    }
}

#endif
