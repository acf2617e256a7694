/* The products of products.h, in patches of up to two by two of AMX's squares.
 *
 * A square always sums 16 words, so every operand must be padded with zeros to a multiple of that:
 * even a weight of 0 would not hide a NaN. Packing does it for the caller's rows, and steps are
 * whole multiples of 32 keys. Here it is done where a patch's two vectors see different keys. */
#ifndef CATTN_CPU_KERNELS_AMX_PRODUCTS_H
#define CATTN_CPU_KERNELS_AMX_PRODUCTS_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/prefetch.h"

#include <math.h>

#define FOR_PRODUCTS                                                                               \
    .pack_values = pack_values, .enter = configure_squares, .leave = release_squares

enum {
    PATCH_SQUARES = 2,
    PATCH_SIDE = PATCH_SQUARES * LANES,
    FACTOR_WORDS = TILE_ROWS / WORD_ELEMENTS /* for each key, in P and dS */
};
_Static_assert(BLOCK_KEYS % PATCH_SIDE == 0 && BACKWARD_BLOCK_KEYS % PATCH_SIDE == 0,
               "a block must be whole patches");

/* The keys that the patch from vector `v` on needs: those of its last vector. */
VECTOR_INLINE int32_t keys_of_patch(const QueryTile *tile, const Step *step, int32_t v) {
    return step->keys[min32(v + PATCH_SQUARES, tile->vectors) - 1];
}

/* Follows every four products of squares, so that a step asks for about one tile. The first cache
 * has no room for that. */
VECTOR_INLINE void prefetch_ahead(Upcoming *upcoming) {
    enum { LINES = 8, TO_SECOND_CACHE = 2 };
    prefetch_some(upcoming);
    UNROLL
    for (int i = 0; i < LINES; i++, upcoming->tile += CACHE_LINE)
        __builtin_prefetch((const void *)upcoming->tile, 0, TO_SECOND_CACHE);
}

/* ---- Products that sum along the head dimension ---------------------------------------------- */

/* to[key][row] = block's key . tile's row, for one patch. Both are [..][TILE_ROWS]. */
VECTOR_INLINE void multiply_keys(float *to, const QueryTile *tile, const Step *step,
                                 const Panel *block, const Word *transposed, int64_t offset,
                                 int64_t v) {
    PatchShape shape = {true, v + 1 < tile->vectors};
    const Word *keys =
        block->words + (step->first_key - step->block.begin + offset) * block->stride;
    clear_patch();
    for (int64_t word = 0; word < block->width; word += LANES) {
        add_to_patch(shape, keys + word, block->stride, (int64_t)LANES * block->stride,
                     transposed + word * TILE_ROWS + v * LANES, TILE_ROWS);
        prefetch_ahead(step->upcoming);
    }
    store_patch(shape, to + offset * TILE_ROWS + v * LANES, TILE_ROWS);
}

/* Hides what one vector does not see of a patch's keys, and takes the maximum of the rest. */
VECTOR_INLINE void finish_scores(QueryTile *tile, const Step *step, int64_t offset, int64_t lane) {
    enum { CHAINS = 4 };
    int32_t key = step->first_key + (int32_t)offset;
    float *scores = step->scores + offset * TILE_ROWS + lane;
    if (key < tile->seen.all.begin || key + PATCH_SIDE > tile->seen.all.end) {
        Integers begin = (Integers)load(tile->begin + lane), end = (Integers)load(tile->end + lane);
        for (int32_t i = 0; i < PATCH_SIDE; i++) {
            float *at = scores + (int64_t)i * TILE_ROWS;
            store(at, select_in_range(key + i, begin, end, load(at), splat(-INFINITY)));
        }
    }
    Vector largest[CHAINS];
    UNROLL
    for (int i = 0; i < CHAINS; i++)
        largest[i] = load(tile->next_max + lane);
    UNROLL
    for (int64_t first = 0; first < PATCH_SIDE; first += CHAINS) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) /* a NaN reaches the row by its weight */
            largest[i] = maximum(load(scores + (first + i) * TILE_ROWS), largest[i]);
    }
    store(tile->next_max + lane,
          maximum(maximum(largest[0], largest[1]), maximum(largest[2], largest[3])));
}

static void score(QueryTile *tile, const Step *step, const Panel *keys) {
    memcpy(tile->next_max, tile->row_max, TILE_ROWS * sizeof(float));
    for (int32_t offset = 0; offset < step->keys[tile->vectors - 1]; offset += PATCH_SIDE) {
        for (int32_t v = 0; v < tile->vectors; v += PATCH_SQUARES) {
            if (offset >= keys_of_patch(tile, step, v))
                continue;
            multiply_keys(step->scores, tile, step, keys, tile->queries, offset, v);
            for (int64_t i = v; i < min32(v + PATCH_SQUARES, tile->vectors); i++)
                finish_scores(tile, step, offset, i * LANES);
        }
    }
}

/* Clears what `add_to_keys` will read of P and dS but `differentiate_scores` will not write. */
VECTOR_INLINE void pad_factors(const QueryTile *tile, const GradientStep *step) {
    for (int32_t v = 0; v < ROUND_UP(tile->vectors, PATCH_SQUARES); v++) {
        int64_t end = keys_of_patch(tile, &step->base, v - v % PATCH_SQUARES);
        for (int64_t key = v < tile->vectors ? step->base.keys[v] : 0; key < end; key++) {
            store_along(step->weights, key * TILE_ROWS + (int64_t)v * LANES, splat(0));
            store_along(step->dscores, key * TILE_ROWS + (int64_t)v * LANES, splat(0));
        }
    }
}

static void dot_keys(float *dots, const QueryTile *tile, const Step *step, const Panel *block,
                     const Word *transposed) {
    for (int32_t offset = 0; offset < step->keys[tile->vectors - 1]; offset += PATCH_SIDE)
        for (int32_t v = 0; v < tile->vectors; v += PATCH_SQUARES)
            if (offset < keys_of_patch(tile, step, v))
                multiply_keys(dots, tile, step, block, transposed, offset, v);
}

static void differentiate_weights(const GradientTile *tile, const GradientStep *step,
                                  const Panel *values) {
    dot_keys(step->dweights, &tile->base, &step->base, values, tile->douts);
    pad_factors(&tile->base, step);
}

/* ---- The product that sums along the keys ---------------------------------------------------- */

/* The summed axis must run along the rows of a left operand, so each square is transposed where it
 * lies. */
static void pack_values(const Panel *to, const Rows *rows) {
    pack_across(to, rows);
    for (int64_t word = 0; word * WORD_ELEMENTS < rows->count; word += LANES) {
        for (int64_t column = 0; column < to->width; column += LANES) {
            Word *corner = to->words + word * to->stride + column;
            Vector square[LANES];
            UNROLL
            for (int64_t i = 0; i < LANES; i++)
                square[i] = load(corner + i * to->stride);
            store_transposed(corner, to->stride, square);
        }
    }
}

/* As in products.h, a step's sum starts from zero and joins the output at the end. */
VECTOR_INLINE void accumulate_patch(QueryTile *tile, const Step *step, const Panel *block,
                                    int64_t column, int32_t v) {
    PatchShape shape = {column + LANES < block->width, v + 1 < tile->vectors};
    int64_t stride = block->stride, lane = (int64_t)v * LANES;
    const Word *values =
        block->words + (step->first_key - step->block.begin) / WORD_ELEMENTS * stride + column;
    clear_patch();
    for (int64_t word = 0; word * WORD_ELEMENTS < keys_of_patch(tile, step, v); word += LANES) {
        add_to_patch(shape, values + word * stride, stride, LANES,
                     step->scores + word * TILE_ROWS + lane, TILE_ROWS);
        prefetch_ahead(step->upcoming);
    }

    float *output = tile->output + column * TILE_ROWS + lane;
    if (!tile->has_output) {
        store_patch(shape, output, TILE_ROWS);
        return;
    }
    _Alignas(CACHE_LINE) float sums[PATCH_SIDE][PATCH_SIDE];
    store_patch(shape, sums[0], PATCH_SIDE);
    for (int64_t i = 0; i < (shape.is_wide ? PATCH_SIDE : LANES); i += LANES) {
        Vector rescale = load(tile->rescale + lane + i);
        for (int64_t first = 0; first < (shape.is_tall ? PATCH_SIDE : LANES); first += LANES) {
            UNROLL
            for (int r = 0; r < LANES; r++) {
                float *at = output + (first + r) * TILE_ROWS + i;
                store(at, multiply_add(load(at), rescale, load(sums[first + r] + i)));
            }
        }
    }
}

static void accumulate(QueryTile *tile, const Step *step, const Panel *values) {
    for (int32_t v = 0; v < tile->vectors; v += PATCH_SQUARES)
        for (int64_t key = step->keys[v]; key < keys_of_patch(tile, step, v); key += WORD_ELEMENTS)
            store(step->scores + key / WORD_ELEMENTS * TILE_ROWS + (int64_t)v * LANES, splat(0));
    for (int32_t column = 0; column < values->width; column += PATCH_SIDE)
        for (int32_t v = 0; v < tile->vectors; v += PATCH_SQUARES)
            accumulate_patch(tile, step, values, column, v);
    tile->has_output = true;
}

/* ---- The products that sum along the tile's rows --------------------------------------------- */

static void add_to_keys(const Panel *sums, const GradientTile *tile, const Step *step,
                        const Word *factors, const Panel *rows) {
    _Static_assert(FACTOR_WORDS == 2 * LANES, "the registers must hold a tile's rows");
    const QueryTile *base = &tile->base;
    bool has_second_half = base->vectors > PATCH_SQUARES;
    for (int64_t column = 0; column < sums->width; column += PATCH_SIDE) {
        PatchShape shape = {false, column + LANES < sums->width};
        hold_right(shape, 0, rows->words + column, rows->stride);
        if (has_second_half)
            hold_right(shape, 1, rows->words + column, rows->stride);
        for (int64_t key = 0; key < step->keys[base->vectors - 1]; key += LANES) {
            float *patch = sums->words + key * sums->stride + column;
            load_patch(shape, patch, sums->stride);
            if (key < keys_of_patch(base, step, 0))
                add_times_held(shape, 0, factors + key * FACTOR_WORDS, FACTOR_WORDS);
            if (has_second_half)
                add_times_held(shape, 1, factors + key * FACTOR_WORDS, FACTOR_WORDS);
            store_patch(shape, patch, sums->stride);
            prefetch_ahead(step->upcoming);
        }
    }
}

#endif
