/* What a warp does with its rows of a tile, in either pass.
 *
 * The sums of a wide head do not fit in one warp's registers. Then PARTNERS warps have the same
 * rows, each with a share of the head dimension. They add up their partial dots, all turn those
 * into the same weights, and each goes on with its own share of the sums. */
#ifndef CATTN_CUDA_KERNELS_SM80_WARP_CUH
#define CATTN_CUDA_KERNELS_SM80_WARP_CUH

#include "cuda/kernels/racecheck.cuh"
#include "cuda/kernels/score/dropout.cuh"
#include "cuda/kernels/score/mask_mod.cuh"
#include "cuda/kernels/score/score_mod.cuh"
#include "cuda/kernels/sm80/products.cuh"
#include "cuda/kernels/sm80/shared.cuh"
#include "cuda/kernels/storage/fp8_rows.cuh"

#define HELD_WORDS (STRIPS * UNITS(OWN_DIM) / 4)

typedef struct Warp {
    const Sm80Params *params;
    Shared *shared;
    int index, partner, row; /* row: its first, in the tile */
    const Tile *tile;
    Range seen, unmasked; /* the columns that any of its rows sees, and that all of them do */
    BlockInfo info;       /* of the current block */
    int stage;            /* of the current block */
    int summed;           /* blocks of this tile so far */
    uint32_t held[2][HELD_WORDS];
} Warp;

INLINE const Modifiers *modifiers_of(const Warp *w) {
    return &w->params->modifiers;
}

#define CAN_SERVE PROVIDES(SERVING)

INLINE const Cache *cache_of(const Warp *w) {
    return &w->params->cache;
}

/* Whether the problem needs the paged loader, which a plain contiguous cache does not. */
INLINE bool is_serving(const Warp *w) {
    return has(modifiers_of(w), SERVING);
}

/* UNQUANTIZED unless is_serving: FP8 keys that are not a cache have been dequantised by now. */
INLINE Storage served_as(const Warp *w) {
    return CAN_SERVE ? storage_of(cache_of(w)) : UNQUANTIZED;
}

INLINE const Packing *packing_of(const Warp *w) {
    return &w->params->attention.schedule.packing;
}

INLINE int streamed_head(const Warp *w) {
    return w->info.site.head / (ROWS_ARE_KEYS(PART) ? 1 : w->params->attention.schedule.sharers);
}

INLINE int row_of_strip(const Warp *w, int strip) {
    return w->row + 16 * strip;
}

INLINE uint32_t boxes_of(const Warp *w) {
    return shared_address(w->shared->boxes);
}

INLINE int share_of_dim(const Warp *w) {
    return DIM_SHARES > 1 ? w->partner : 0;
}

INLINE int column_in_block(const Warp *w) {
    return SHARES_DSCORES ? w->partner * WARP_COLUMNS : 0;
}

/* Of the warp's share of the current block. */
INLINE uint32_t block_address(const Warp *w, int which) {
    return boxes_of(w) + STREAMED_AT(w->stage, which) + column_in_block(w) * BOX_ROW_BYTES +
           share_of_dim(w) * TILE_BYTES(TILE_COLUMNS, UNITS(OWN_DIM));
}

INLINE RowPlace place_in_tile(const Warp *w, int row) {
    const Tile *tile = w->tile;
    return place_of(
        packing_of(w), Place{tile->rows.batch, tile->rows.start + tile->row, tile->head},
        Range{-tile->row, tile->rows.length - tile->row}, offset_of_row(packing_of(w), row));
}

/* One of this lane's rows, for the strip at `row` of the tile. */
INLINE RowPlace own_place(const Warp *w, int row, int side) {
    return place_in_tile(w, row + row_of_side(side));
}

INLINE void load_resident(Warp *w, int which) {
    const AttentionParams *params = &w->params->attention;
    const View *view = &w->params->resident[which];
    int width = resident_dim(params, which) * ELEMENT_BYTES;
    int head = w->tile->head / (ROWS_ARE_KEYS(PART) ? params->schedule.group_splits : 1);
    const int count = IS_HELD(which) ? 2 * STRIPS : TILE_ROWS / rows_at_once(TILE_ROWS);
    UNROLLED_FOR (int i = 0; i < count; i++) {
        const int row = i * rows_at_once(TILE_ROWS), byte = own_byte(TILE_ROWS);
        RowPlace own = IS_HELD(which) ? own_place(w, row_of_strip(w, i / 2), i % 2)
                                      : place_in_tile(w, row + own_piece(TILE_ROWS).row);
        if (ROWS_ARE_KEYS(PART))
            own.place.head = head;
        const char *from = view_place(view, own.place);
        if (IS_HELD(which))
            hold_row(w->held[which] + i / 2 * HELD_WORDS / STRIPS, i % 2, UNITS(OWN_DIM), from,
                     own.exists ? width : 0, share_of_dim(w) * UNITS(OWN_DIM));
        else if (is_loader())
            load_row(boxes_of(w) + RESIDENT_AT(which), TILE_ROWS, ROW_UNITS, row, from + byte,
                     width - byte, own.exists, false);
    }
}

/* Whether the current block is only for the tile's other warps. */
INLINE bool is_idle(const Warp *w) {
    if (FOR_RACECHECK && DIM_SHARES > 1)
        return false;
    return w->info.column >= w->seen.end || w->info.column + WARP_COLUMNS <= w->seen.begin;
}

/* dots [strip][16, WARP_COLUMNS] += resident[which] block^T, over the warp's share. */
INLINE void add_resident_dots(const Warp *w, float dots[STRIPS][WARP_COLUMNS / 2], int which,
                              uint32_t block) {
    uint32_t rows = boxes_of(w) + RESIDENT_AT(which) + w->row * BOX_ROW_BYTES +
                    share_of_dim(w) * TILE_BYTES(TILE_ROWS, UNITS(OWN_DIM));
    add_dots(dots, rows, IS_HELD(which) ? w->held[which] : NULL, block, 0, OWN_DIM);
}

/* dots = resident[which] streamed[which]^T, likewise. */
INLINE void find_dots(const Warp *w, float dots[STRIPS][WARP_COLUMNS / 2], int which) {
    EACH_STRIP UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) dots[strip][i] = 0;
    add_resident_dots(w, dots, which, block_address(w, which));
}

/* All WARP_DOTS of a block. */
INLINE void complete_dots(const Warp *w, float *dots) {
    if (DIM_SHARES > 1)
        add_partners(dots, WARP_DOTS, w->shared->dots, w->index);
}

INLINE WarpBlock block_of_strip(const Warp *w, int strip) {
    return WarpBlock{modifiers_of(w),        &w->info, w->info.block_kinds,
                     row_of_strip(w, strip), 0,        packing_of(w)};
}

INLINE bool needs_mask(const Warp *w) {
    return needs_mask_mod(w->info.block_kinds, reaches_outside(w->unmasked, w->info.column));
}

INLINE void mask(const Warp *w, int strip, float *block, float hidden) {
    const Site *site = &w->info.site;
    int row = site->row + row_of_strip(w, strip), column = w->info.column;
    const WarpBlock own = block_of_strip(w, strip);
    mask_mod(block, hidden, own, NULL,
             Edge{reaches_outside(w->unmasked, column),
                  &w->params->attention.schedule.rules,
                  site->grid,
                  {own_row_of(own, 0).index, own_row_of(own, 1).index},
                  column,
                  SHARES_DSCORES ? site->rows - row : 16});
}

#endif
