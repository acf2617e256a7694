/* The matrix products of both passes. */
#ifndef CATTN_CPU_KERNELS_PRODUCTS_H
#define CATTN_CPU_KERNELS_PRODUCTS_H

#include "cpu/kernels/patches.h"

#include <math.h>

/* The step's keys, counted from its first, that vector v sees but not the vector before it among
 * `run`. Together these stairs make the staircase. */
VECTOR_INLINE Range stair_of(const Step *step, Range run, int32_t v) {
    return (Range){v == run.begin ? 0 : step->keys[v - 1], step->keys[v]};
}

/* The step's rows of a block that is packed along, times something transposed. */
VECTOR_INLINE Product block_times(const Panel *block, const Step *step, const Word *transposed) {
    return (Product){.a = block->words +
                          (int64_t)(step->first_key - step->block.begin) * block->stride,
                     .a_stride = block->stride,
                     .is_along = true,
                     .b = transposed,
                     .b_stride = TILE_ROWS,
                     .words = block->width,
                     .upcoming = step->upcoming};
}

/* ---- K Q^T ----------------------------------------------------------------------------------- */

/* The step's keys from `offset` on, against the tile's rows from `lane` on. */
VECTOR_INLINE void score_patch(int rows, int vectors, int64_t offset, Product product,
                               QueryTile *tile, const Step *step, int64_t lane) {
    Patch sums;
    multiply_patch(rows, vectors, sums, product, offset);

    int32_t key = step->first_key + (int32_t)offset;
    if (__builtin_expect(key < tile->seen.all.begin || key + rows > tile->seen.all.end, 0)) {
        UNROLL
        for (int64_t v = 0; v < vectors; v++) {
            Integers begin = (Integers)load(tile->begin + lane + v * LANES);
            Integers end = (Integers)load(tile->end + lane + v * LANES);
            UNROLL
            for (int r = 0; r < rows; r++)
                sums[r][v] = select_in_range(key + r, begin, end, sums[r][v], splat(-INFINITY));
        }
    }
    store_patch(rows, vectors, step->scores + offset * TILE_ROWS + lane, TILE_ROWS, sums, false);
    UNROLL
    for (int64_t v = 0; v < vectors; v++) {
        Vector largest = load(tile->next_max + lane + v * LANES);
        UNROLL
        for (int r = 0; r < rows; r++)
            largest = maximum(sums[r][v], largest); /* a NaN reaches the row by its weight */
        store(tile->next_max + lane + v * LANES, largest);
    }
}

static void score(QueryTile *tile, const Step *step, const Panel *keys) {
    memcpy(tile->next_max, tile->row_max, TILE_ROWS * sizeof(float));
    for (Range run = {0}; next_vectors(&run, tile->vectors);) {
        for (int32_t v = run.begin; v < run.end; v++) {
            int64_t lane = (int64_t)v * LANES;
            Product product = block_times(keys, step, tile->queries + lane);
            FOR_EACH_PATCH(score_patch, run.end - v, stair_of(step, run, v), product, tile, step,
                           lane);
        }
    }
}

/* ---- V^T P ----------------------------------------------------------------------------------- */

/* The output's columns from `column` on, for the tile's rows from `lane` on. A step's sum starts
 * from zero and joins the output at the end, which loses far less over a long row than one running
 * sum does. */
VECTOR_INLINE void accumulate_patch(int rows, int vectors, int64_t column, Product product,
                                    QueryTile *tile, const Step *step, int64_t lane) {
    Patch sums;
    multiply_patch(rows, vectors, sums, product, column);

    /* Down the staircase: one vector after another runs out of keys. */
    const int32_t *keys = step->keys + lane / LANES;
    if (__builtin_expect(keys[0] < keys[vectors - 1], 0)) {
        int64_t word = product.words;
        product.a += column;
        UNROLL
        for (int first = 1; first < vectors; first++)
            for (; word < keys[first] / WORD_ELEMENTS; word++)
                add_term(rows, first, vectors, sums, product, word);
    }

    float *output = tile->output + column * TILE_ROWS + lane;
    if (tile->has_output) {
        UNROLL
        for (int64_t v = 0; v < vectors; v++) {
            Vector rescale = load(tile->rescale + lane + v * LANES);
            UNROLL
            for (int64_t r = 0; r < rows; r++)
                sums[r][v] =
                    multiply_add(load(output + r * TILE_ROWS + v * LANES), rescale, sums[r][v]);
        }
    }
    store_patch(rows, vectors, output, TILE_ROWS, sums, false);
}

static void accumulate(QueryTile *tile, const Step *step, const Panel *values) {
    int64_t first_word = (step->first_key - step->block.begin) / WORD_ELEMENTS;
    Range columns = {0, ROUND_UP(values->width, 2)};
    for (Range run = {0}; next_vectors(&run, tile->vectors);) {
        int64_t lane = (int64_t)run.begin * LANES;
        Product product = {.a = values->words + first_word * values->stride,
                           .a_stride = values->stride,
                           .b = step->scores + lane,
                           .b_stride = TILE_ROWS,
                           .words = step->keys[run.begin] / WORD_ELEMENTS,
                           .upcoming = step->upcoming};
        FOR_EACH_PATCH(accumulate_patch, run.end - run.begin, columns, product, tile, step, lane);
    }
    tile->has_output = true;
}

/* ---- V dout^T, K tQ^T and tK Q^T ------------------------------------------------------------- */

VECTOR_INLINE void dot_patch(int rows, int vectors, int64_t offset, Product product, float *dots) {
    Patch sums;
    multiply_patch(rows, vectors, sums, product, offset);
    store_patch(rows, vectors, dots + offset * TILE_ROWS, TILE_ROWS, sums, false);
}

static void dot_keys(float *dots, const QueryTile *tile, const Step *step, const Panel *block,
                     const Word *transposed) {
    for (Range run = {0}; next_vectors(&run, tile->vectors);) {
        for (int32_t v = run.begin; v < run.end; v++) {
            int64_t lane = (int64_t)v * LANES;
            Product product = block_times(block, step, transposed + lane);
            FOR_EACH_PATCH(dot_patch, run.end - v, stair_of(step, run, v), product, dots + lane);
        }
    }
}

static void differentiate_weights(const GradientTile *tile, const GradientStep *step,
                                  const Panel *values) {
    dot_keys(step->dweights, &tile->base, &step->base, values, tile->douts);
}

/* ---- dS Q and P dout ------------------------------------------------------------------------- */

VECTOR_INLINE void key_patch(int rows, int vectors, int64_t offset, Product product, float *to,
                             int64_t stride) {
    Patch sums;
    prefetch_patch(rows, vectors, to + offset * stride, stride);
    multiply_patch(rows, vectors, sums, product, offset);
    store_patch(rows, vectors, to + offset * stride, stride, sums, true);
}

/* Here the sum runs over the tile's rows, and the head dimension runs along the lanes. */
static void add_to_keys(const Panel *sums, const GradientTile *tile, const Step *step,
                        const Word *factors, const Panel *rows) {
    Range whole_tile = {0, tile->base.vectors};
    int64_t words = CEIL_DIV(tile->base.rows, WORD_ELEMENTS), stride = sums->stride;
    for (Range run = {0}; next_vectors(&run, CEIL_DIV(sums->width, LANES));) {
        int64_t column = (int64_t)run.begin * LANES;
        for (int32_t v = 0; v < whole_tile.end; v++) {
            int64_t word = (int64_t)v * LANES / WORD_ELEMENTS;
            Product product = {.a = factors + word,
                               .a_stride = TILE_ROWS / WORD_ELEMENTS,
                               .is_along = true,
                               .b = rows->words + word * rows->stride + column,
                               .b_stride = rows->stride,
                               .words = words - word,
                               .upcoming = step->upcoming};
            FOR_EACH_PATCH(key_patch, run.end - run.begin, stair_of(step, whole_tile, v), product,
                           sums->words + column, stride);
        }
    }
}

#endif
