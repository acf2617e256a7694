/* The gradient of the bias, which is dscore = weight * (dout.v - delta).
 *
 * The other kernels of the backward pass keep a sum for each query or key. This one keeps a tile of
 * dbias, and goes in steps through all that the tile is broadcast over. That costs two more
 * products, but needs no atomics, and adds up in a fixed order. Eight warps take 16 rows each. */
#ifndef CATTN_CUDA_KERNELS_DBIAS_CUH
#define CATTN_CUDA_KERNELS_DBIAS_CUH

#define PART BACKWARD_DQ /* rows are queries */
#define TILE_ROWS DBIAS_TILE
#define TILE_COLUMNS 128

#include "cuda/kernels/gradients.cuh"
#include "cuda/kernels/score/mask_mod.cuh"
#include "cuda/kernels/score/score_mod.cuh"

static_assert(TILE_COLUMNS == DBIAS_TILE, "a product needs its size as a literal");
#define FLOATS (TILE_COLUMNS / 2) /* of a thread, in a tile */

/* Q and K, or dout and V, come in slices of one box each. So any head dimension fits. */
#define SLICE_BYTES TILE_BYTES(DBIAS_TILE, BOX_COLUMNS)

INLINE int slices_of(const DbiasParams *params, int which) {
    return CEIL_DIV(params->input_dims[which], BOX_ROW_BYTES / ELEMENT_BYTES);
}

enum { SEQUENCE_AXIS, QUERY_AXIS, HEAD_AXIS, KEY_AXIS };

INLINE bool is_broadcast(const DbiasParams *params, int axis) {
    return params->shape[axis] == 1;
}

/* A tile's place along the output's first axis, which holds one split after another. */
INLINE uint32_t place_of_tile(const DbiasParams *params, uint32_t tile) {
    return tile / (params->tiles / params->shape[SEQUENCE_AXIS]);
}

/* Tiles go head by head, so that those in flight share their queries and keys in the cache. */
INLINE void find_corner(const DbiasParams *params, uint32_t tile, int32_t corner[4]) {
    uint32_t down = CEIL_DIV(params->shape[QUERY_AXIS], DBIAS_TILE);
    uint32_t across = CEIL_DIV(params->shape[KEY_AXIS], DBIAS_TILE);
    corner[KEY_AXIS] = tile % across * DBIAS_TILE;
    corner[QUERY_AXIS] = tile / across % down * DBIAS_TILE;
    corner[HEAD_AXIS] = tile / across / down % params->shape[HEAD_AXIS];
    corner[SEQUENCE_AXIS] = place_of_tile(params, tile) % params->shape[SEQUENCE_AXIS];
}

INLINE Range steps_of_split(const DbiasParams *params, uint32_t split) {
    uint32_t steps = params->steps[0] * params->steps[1] * params->steps[2] * params->steps[3];
    uint32_t share = CEIL_DIV(steps, params->splits);
    return Range{(int32_t)min(steps, split * share), (int32_t)min(steps, (split + 1) * share)};
}

typedef struct Step {
    BlockInfo info;
    Span queries, keys;
    bool meets_edge; /* of what the rules of visibility allow */
} Step;

/* A tile of dbias has one step for each sequence, head, tile of queries and tile of
 * keys that it is broadcast over. False if the step adds nothing. */
INLINE bool find_step(const DbiasParams *params, const int32_t corner[4], uint32_t index,
                      Step *step) {
    int32_t at[4];
    UNROLLED_FOR (int axis = 3; axis >= 0; axis--) {
        int32_t unit = axis == QUERY_AXIS || axis == KEY_AXIS ? DBIAS_TILE : 1;
        at[axis] = corner[axis] + index % params->steps[axis] * unit;
        index /= params->steps[axis];
    }
    step->queries = sequence_span(&params->queries, at[SEQUENCE_AXIS]);
    step->keys = sequence_span(&params->keys, at[SEQUENCE_AXIS]);
    Grid grid = grid_of(PART, &params->rules, step->queries.length, step->keys.length);
    int32_t row = at[QUERY_AXIS], column = at[KEY_AXIS];
    int32_t rows = min32(step->queries.length - row, DBIAS_TILE);
    if (rows <= 0)
        return false;
    TileKeys seen = keys_of_tile(&params->rules, grid.origin + row, rows, grid.columns);
    if (max32(column, seen.some.begin) >= min32(column + DBIAS_TILE, seen.some.end))
        return false;
    step->meets_edge =
        rows < DBIAS_TILE || column < seen.all.begin || column + DBIAS_TILE > seen.all.end;

    BlockInfo *info = &step->info;
    info->site = Site{at[SEQUENCE_AXIS], at[HEAD_AXIS], row, step->queries.length, grid};
    info->column = column;
    info->block_kinds =
        classify_block(&params->modifiers, &info->site, Groups{GROUP_ROWS, 1}, column);
    complete_block_info(&params->modifiers, info);
    return info->block_kinds != ALL_HIDDEN;
}

/* What a warp, which starts at `row` of the tile, loads in the shadow of a step's first product. */
typedef struct Fetched {
    uint32_t block_kind;
    RowStats row_stats;
    Bits bits;
} Fetched;

INLINE void fetch_for_step(Fetched *fetched, const DbiasParams *params, const Step *step, int row) {
    const Site *site = &step->info.site;
    fetched->block_kind = uniform(kind_of_group(step->info.block_kinds, row / GROUP_ROWS));
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        int query = site->row + row + row_of_side(side);
        const char *own = view_row(&params->row_stats, step->queries.batch,
                                   step->queries.start + query, site->head);
        fetch_row_stats(&fetched->row_stats, side, &params->row_stats,
                        query < site->rows ? own : NULL);
    }
    fetch_bits_early(&fetched->bits,
                     WarpBlock{&params->modifiers, &step->info, fetched->block_kind, row});
}

/* From q.k. */
INLINE void find_weights(float *block, Fetched *fetched, const DbiasParams *params,
                         const Step *step, int row, uint32_t loaded_bias) {
    const Site *site = &step->info.site;
    const WarpBlock warp = {&params->modifiers, &step->info, fetched->block_kind, row, loaded_bias};
    score_mod(block, warp, Gradient{});
    if (has_large_lse(&fetched->row_stats))
        subtract_large_lse(
            block, LastFactor{1, (float)M_LOG2E, 1}, &fetched->row_stats, &params->row_stats,
            Place{step->queries.batch, step->queries.start + site->row + row, site->head});
    scores_to_weights(block, (float)M_LOG2E, &fetched->row_stats);
    mask_mod(block, 0, warp, &fetched->bits,
             Edge{(bool)uniform(step->meets_edge),
                  &params->rules,
                  site->grid,
                  {own_row_of(warp, 0).index, own_row_of(warp, 1).index},
                  step->info.column,
                  site->rows - site->row - row});
}

INLINE void add_dscores(float *sums, const float *weights, float *dweights, const Fetched *fetched,
                        const DbiasParams *params, const Step *step, int row) {
    uint32_t kept[KEPT_WORDS];
    subtract_delta(dweights, kept, &fetched->row_stats, &params->modifiers, &step->info, row);
    UNROLLED_FOR (int i = 0; i < FLOATS; i++)
        sums[i] = fmaf(weights[i], dweights[i], sums[i]);
}

#endif
