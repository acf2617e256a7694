/* The loaders, which start a block's copies into shared memory: one box of a dense tensor, or the
 * page boxes or loose rows of a paged one. What comes along with a block is loaded here too. */
#ifndef CATTN_CUDA_KERNELS_SM90_LOADERS_CUH
#define CATTN_CUDA_KERNELS_SM90_LOADERS_CUH

#include "cuda/kernels/load/loose_rows.cuh"
#include "cuda/kernels/load/page_boxes.cuh"
#include "cuda/kernels/sm90/shared.cuh"

static_assert(!IS_PAGED || 32 * SMALLEST_PAGE_BOX % TILE_COLUMNS == 0,
              "the page boxes that the lanes look up together must make whole blocks");

/* Those of the lane's own rows of a block, which are 32 apart. */
typedef struct LoosePages {
    int of_row[CEIL_DIV(TILE_COLUMNS, 32)];
} LoosePages;

#define LOOKS_AHEAD (GROUPS == 2 || !IS_MODIFIED) /* or the producers lack the registers */

typedef struct Loader {
    Rows block; /* of a dense tensor; for a paged one, only the head is set */
    union {
        PageBox page_box; /* the lane's own */
        LoosePages ahead; /* of the block that follows */
    };
    int column; /* the block's first */
} Loader;

INLINE Loader start_loader(const Tile *tile, int head) {
    return Loader{{tile->columns.batch, 0, head}, {{{}, -1}}, -2 * LARGEST_TILE};
}

INLINE LoosePages find_loose_pages(const Sm90Params *params, const Tile *tile, int column) {
    LoosePages pages;
    UNROLLED_FOR (int row = 0; row < TILE_COLUMNS; row += 32)
        pages.of_row[row / 32] =
            find_loose_row(&params->extras->paged.pages, tile->sequence, tile->columns,
                           column + row + lane_index(), tile->seen)
                .page;
    return pages;
}

/* Columns only rise. The lanes look up 32 page boxes at a time, which may serve for several blocks.
 */
INLINE void seek(const Sm90Params *params, const Tile *tile, Loader *loader, int column) {
    if (!IS_PAGED) {
        loader->block.token = tile->columns.start + column;
        loader->block.count = min32(tile->seen.end - column, TILE_COLUMNS);
        return;
    }
    const PagedLoader *paged = &params->extras->paged;
    int step = column - loader->column;
    loader->column = column;
    if (has_loose_rows(params)) {
        if (step != TILE_COLUMNS || !LOOKS_AHEAD)
            loader->ahead = find_loose_pages(params, tile, column);
        return;
    }
    loader->page_box.offset -= step;
    if (!any_lane(loader->page_box.offset >= 0))
        loader->page_box = find_page_box(&paged->pages, paged->box_rows, lane_index(),
                                         tile->sequence, tile->columns, column, tile->seen);
}

/* TMA counts 16-bit columns, so an FP8 row has half as many. */
#define LANDING_COLUMNS(which) (STORED_DIM(which) >> IS_DEQUANTIZED(which))

INLINE int landing_width(const Sm90Params *params, int which) {
    return params->attention.input_dims[which] >> IS_DEQUANTIZED(which);
}

/* Loads return in order. So the next block's pages are asked for first, or their look-up would wait
 * for this block's rows. */
INLINE void load_loosely(const Sm90Params *params, const Tile *tile, Loader *loader, int which,
                         uint32_t to, Ring ring, uint32_t step) {
    const PagedLoader *paged = &params->extras->paged;
    LoosePages pages = loader->ahead;
    if (LOOKS_AHEAD && (STREAMERS == 2 || which == 1))
        loader->ahead = find_loose_pages(params, tile, loader->column + TILE_COLUMNS);
    await_free(ring, step);
    ROLLED_FOR (int row = 0; row < TILE_COLUMNS; row += 32) {
        int key = tile->columns.start + loader->column + row + lane_index();
        load_loose_rows(to, row, 32, LANDING_COLUMNS(which), &paged->loose[which], &paged->pages,
                        Slot{pages.of_row[0], row_in_page(&paged->pages, key)}, loader->block.head,
                        landing_width(params, which));
        UNROLLED_FOR (int i = 1; i < TILE_COLUMNS / 32; i++)
            pages.of_row[i - 1] = pages.of_row[i];
    }
    announce_copies(full_barrier(ring, step));
}

INLINE void load_tensor(const Sm90Params *params, const Tile *tile, Loader *loader, int which,
                        uint32_t to, Ring ring, uint32_t step) {
    if (has_loose_rows(params))
        return load_loosely(params, tile, loader, which, to, ring, step);
    const PagedLoader *paged = &params->extras->paged;
    const int columns = LANDING_COLUMNS(which), width = landing_width(params, which);
    uint32_t barrier = full_barrier(ring, step);
    if (!TRADES_BUFFERS) /* or load_block has waited */
        await_free(ring, step);
    if (IS_PAGED)
        load_page_boxes(to, columns, &params->streamed[which], &paged->late[which], &paged->pages,
                        loader->page_box, paged->box_rows, loader->block.head, width, barrier);
    else if (lane_index() == 0)
        load_rows(to, TILE_COLUMNS, columns, &params->streamed[which], loader->block, width,
                  &params->blank, barrier);
    if (IS_JVP && lane_index() == 0)
        load_rows(to + TANGENTS_AT, TILE_COLUMNS, columns,
                  &params->extras->streamed_tangents[which], loader->block, width, &params->blank,
                  barrier);
}

INLINE void load_row_stats(const View *row_stats, float *floats, Rows queries) {
    const char *first = view_row(row_stats, queries.batch, queries.token, queries.head);
    UNROLLED_FOR (int which = 0; which < 2; which++)
        UNROLLED_FOR (int base = 0; base < TILE_COLUMNS; base += 32) {
            int query = base + lane_index();
            if (query < TILE_COLUMNS)
                copy_float_async(shared_address(floats + which * TILE_COLUMNS + query),
                                 (const float *)(first + which * row_stats->dim_stride) + query,
                                 query < queries.count);
        }
}

INLINE void load_key_scales(const Sm90Params *params, float *floats, Rows keys) {
    const Fp8Scales *scales = &params->extras->scales;
    UNROLLED_FOR (int base = 0; base < TILE_COLUMNS; base += 32) {
        int key = base + lane_index(), block = (keys.token + key) >> scales->block_log2;
        if (key < TILE_COLUMNS && has_block_scales(params, &scales->k))
            copy_float_async(shared_address(floats + key),
                             view_row(&scales->k, keys.batch, block, keys.head), key < keys.count);
    }
}

/* The floats that go with a block's first tensor. */
INLINE void load_floats(const Sm90Params *params, Shared *shared, Rows block, uint32_t step,
                        uint32_t barrier) {
    if (ROWS_ARE_KEYS(PART))
        load_row_stats(&params->attention.backward.row_stats, shared->floats[step % STREAM_STAGES],
                       block);
    if (IS_FP8 && !DEQUANTIZES)
        load_key_scales(params, shared->floats[step % STREAM_STAGES], block);
    announce_copies(barrier);
}

/* By one lane, for each group whose block kind asks for it. They go with a block's second tensor.
 */
INLINE void load_biases(const Sm90Params *params, Shared *shared, const BlockInfo *info,
                        uint32_t step, uint32_t barrier) {
    const Site *site = &info->site;
    const TensorMap *map = &params->extras->bias;
    ROLLED_FOR (int group = 0; group < BIAS_LOADS; group++) {
        int row = site->row + group * tokens_of_group(params);
        uint32_t block_kind = kind_of_group(info->block_kinds, group);
        if (!has(modifiers_of(params), HAS_TMA_BIAS) || !(block_kind & MUST_READ(OF_BIAS)))
            barrier_arrive(barrier);
        else if (ROWS_ARE_KEYS(PART))
            load_bias(bias_address(shared, group, step), map, &params->blank, modifiers_of(params),
                      packing_of(params), site->sequence, site->head, info->column, row,
                      site->grid.columns, site->rows, barrier);
        else
            load_bias(bias_address(shared, group, step), map, &params->blank, modifiers_of(params),
                      packing_of(params), site->sequence, site->head, row, info->column, site->rows,
                      site->grid.columns, barrier);
    }
}

#endif
