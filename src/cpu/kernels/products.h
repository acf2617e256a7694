/* The matrix products of both passes. A product is cut into patches whose sums fill the
 * registers: up to PATCH_ROWS rows (keys, or columns of V) by up to TILE_VECTORS vectors. */
#ifndef CATTN_CPU_KERNELS_PRODUCTS_H
#define CATTN_CPU_KERNELS_PRODUCTS_H

#include "cpu/kernels/prefetch.h"

#include <math.h>

enum { PATCH_ROWS = 6 };
typedef Vector Patch[PATCH_ROWS][TILE_VECTORS];

/* Calls function(rows, vectors, ...) with both sizes as constants. `rows` is 6, 4 or 2. */
#define WITH_ROWS(function, rows, ...)                                                             \
    ((rows) == 6   ? function(6, __VA_ARGS__)                                                      \
     : (rows) == 4 ? function(4, __VA_ARGS__)                                                      \
                   : function(2, __VA_ARGS__))
#define AT_MOST_TILE(vectors) ((vectors) < TILE_VECTORS ? (vectors) : TILE_VECTORS)
#define WITH_PATCH_SIZE(function, rows, vectors, ...)                                              \
    ((vectors) == TILE_VECTORS ? WITH_ROWS(function, rows, TILE_VECTORS, __VA_ARGS__)              \
     : TILE_VECTORS > 3 && (vectors) == 3                                                          \
         ? WITH_ROWS(function, rows, AT_MOST_TILE(3), __VA_ARGS__)                                 \
     : TILE_VECTORS > 2 && (vectors) == 2 ? WITH_ROWS(function, rows, 2, __VA_ARGS__)              \
                                          : WITH_ROWS(function, rows, 1, __VA_ARGS__))

/* Two rows are too few sums to hide the latency of a multiply-add, so 8 is cut into 4 and 4. */
VECTOR_INLINE int32_t next_patch_rows(int32_t rows_left) {
    return rows_left == 8 ? 4 : min32(rows_left, PATCH_ROWS);
}

VECTOR_INLINE void clear_patch(int rows, int vectors, Patch sums) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = splat(0);
    }
}

/* sums[r][v] += a[r * a_stride] * b[v], for the vectors from `first` on. */
VECTOR_INLINE void add_outer_product(int rows, int first, int vectors, Patch sums, const Word *a,
                                     int64_t a_stride, const Word *b) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        Vector element = splat(a[r * a_stride]);
        UNROLL
        for (int64_t v = 0; v < vectors; v++)
            if (v >= first)
                sums[r][v] = multiply_add_words(element, load(b + v * LANES), sums[r][v]);
    }
}

/* sums = a b, where a is [rows][words] and b is [words][vectors]. */
VECTOR_INLINE void multiply_patch(int rows, int vectors, Patch sums, const Word *a,
                                  int64_t a_stride, const Word *b, int64_t b_stride, int64_t words,
                                  Upcoming *upcoming) {
    uintptr_t stretch = take_stretch(upcoming, words);
    clear_patch(rows, vectors, sums);
    UNROLL_PRODUCT
    for (int64_t word = 0; word < words; word++) {
        prefetch_stretch(stretch, word);
        add_outer_product(rows, 0, vectors, sums, a + word, a_stride, b + word * b_stride);
    }
}

VECTOR_INLINE void store_patch(int rows, int vectors, float *to, int64_t stride, Patch sums,
                               bool add) {
    UNROLL
    for (int r = 0; r < rows; r++, to += stride) {
        UNROLL
        for (int64_t v = 0; v < vectors; v++)
            store(to + v * LANES, add ? load(to + v * LANES) + sums[r][v] : sums[r][v]);
    }
}

/* A patch's worth of a step's keys. The tile's first `done` vectors see none of them. */
typedef struct Stair {
    int32_t offset, rows, done;
} Stair;

/* Goes down the step's staircase, from a Stair of zeros. False at its foot. */
VECTOR_INLINE bool next_stair(Stair *stair, const Step *step, int32_t vectors) {
    stair->offset += stair->rows;
    while (step->keys[stair->done] <= stair->offset)
        if (++stair->done == vectors)
            return false;
    stair->rows = next_patch_rows(step->keys[stair->done] - stair->offset);
    prefetch_some(step->upcoming);
    return true;
}

/* In a block that is packed along, the row of the step's key at `offset`. */
VECTOR_INLINE const Word *row_of_step(const Panel *block, const Step *step, int64_t offset) {
    return block->words + (step->first_key - step->block.begin + offset) * block->stride;
}

/* The step's keys from `offset` on, against the tile's rows from `lane` on. */
VECTOR_INLINE void score_patch(int rows, int vectors, QueryTile *tile, const Step *step,
                               const Panel *keys, int64_t offset, int64_t lane) {
    Patch sums;
    multiply_patch(rows, vectors, sums, row_of_step(keys, step, offset), keys->stride,
                   tile->queries + lane, TILE_ROWS, keys->width, step->upcoming);

    int32_t key = step->first_key + (int32_t)offset;
    bool masked = key < tile->seen.all.begin || key + rows > tile->seen.all.end;
    float *scores = step->scores + offset * TILE_ROWS;
    UNROLL
    for (int v = 0; v < vectors; v++, lane += LANES) {
        if (__builtin_expect(masked, 0)) {
            Integers begin = (Integers)load(tile->begin + lane);
            Integers end = (Integers)load(tile->end + lane);
            UNROLL
            for (int r = 0; r < rows; r++)
                sums[r][v] = select_in_range(key + r, begin, end, sums[r][v], splat(-INFINITY));
        }
        Vector largest = load(tile->next_max + lane);
        UNROLL
        for (int64_t r = 0; r < rows; r++) {
            largest = maximum(sums[r][v], largest); /* a NaN reaches the row by its weight */
            store(scores + r * TILE_ROWS + lane, sums[r][v]);
        }
        store(tile->next_max + lane, largest);
    }
}

static void score(QueryTile *tile, const Step *step, const Panel *keys) {
    memcpy(tile->next_max, tile->row_max, TILE_ROWS * sizeof(float));
    for (Stair stair = {0}; next_stair(&stair, step, tile->vectors);)
        WITH_PATCH_SIZE(score_patch, stair.rows, tile->vectors - stair.done, tile, step, keys,
                        stair.offset, (int64_t)stair.done * LANES);
}

/* The output's columns from `column` on. A step's sum starts from zero and joins the output at the
 * end, which loses far less over a long row than one running sum does. */
VECTOR_INLINE void accumulate_patch(int rows, int vectors, QueryTile *tile, const Step *step,
                                    const Panel *block, int64_t column) {
    int64_t stride = block->stride, word = 0;
    const Word *values =
        block->words + (step->first_key - step->block.begin) / WORD_ELEMENTS * stride + column;
    uintptr_t stretch = take_stretch(step->upcoming, step->keys[vectors - 1] / WORD_ELEMENTS);
    Patch sums;
    clear_patch(rows, vectors, sums);
    /* Down the staircase: one vector after another runs out of keys. */
    UNROLL
    for (int first = 0; first < vectors; first++) {
        int64_t words = step->keys[first] / WORD_ELEMENTS;
        UNROLL_PRODUCT
        for (; word < words; word++) {
            prefetch_stretch(stretch, word);
            add_outer_product(rows, first, vectors, sums, values + word * stride, 1,
                              step->scores + word * TILE_ROWS);
        }
    }

    float *output = tile->output + column * TILE_ROWS;
    bool has_output = tile->has_output;
    UNROLL
    for (int64_t v = 0; v < vectors; v++) {
        Vector rescale = load(tile->rescale + v * LANES);
        if (has_output) {
            UNROLL
            for (int64_t r = 0; r < rows; r++)
                sums[r][v] =
                    multiply_add(load(output + r * TILE_ROWS + v * LANES), rescale, sums[r][v]);
        }
        UNROLL
        for (int64_t r = 0; r < rows; r++)
            store(output + r * TILE_ROWS + v * LANES, sums[r][v]);
    }
}

static void accumulate(QueryTile *tile, const Step *step, const Panel *values) {
    int32_t columns = ROUND_UP(values->width, 2);
    for (int32_t column = 0, rows; column < columns; column += rows) {
        rows = next_patch_rows(columns - column);
        prefetch_some(step->upcoming);
        WITH_PATCH_SIZE(accumulate_patch, rows, tile->vectors, tile, step, values, column);
    }
    tile->has_output = true;
}

VECTOR_INLINE void dweight_patch(int rows, int vectors, const GradientTile *tile,
                                 const GradientStep *step, const Panel *values, int64_t offset,
                                 int64_t lane) {
    Patch sums;
    multiply_patch(rows, vectors, sums, row_of_step(values, &step->base, offset), values->stride,
                   tile->douts + lane, TILE_ROWS, values->width, step->base.upcoming);
    store_patch(rows, vectors, step->dweights + offset * TILE_ROWS + lane, TILE_ROWS, sums, false);
}

static void differentiate_weights(const GradientTile *tile, const GradientStep *step,
                                  const Panel *values) {
    int32_t vectors = tile->base.vectors;
    for (Stair stair = {0}; next_stair(&stair, &step->base, vectors);)
        WITH_PATCH_SIZE(dweight_patch, stair.rows, vectors - stair.done, tile, step, values,
                        stair.offset, (int64_t)stair.done * LANES);
}

/* Here the sum runs over the tile's rows, and the head dimension runs along the lanes. */
VECTOR_INLINE void key_patch(int rows, int vectors, float *to, int64_t stride, const Word *factors,
                             const Word *from, int64_t from_stride, int64_t words,
                             Upcoming *upcoming) {
    Patch sums;
    multiply_patch(rows, vectors, sums, factors, TILE_ROWS / WORD_ELEMENTS, from, from_stride,
                   words, upcoming);
    store_patch(rows, vectors, to, stride, sums, true);
}

static void add_to_keys(const Panel *sums, const GradientTile *tile, const Step *step,
                        const Word *factors, const Panel *rows) {
    int64_t words = CEIL_DIV(tile->base.rows, WORD_ELEMENTS);
    for (int32_t column = 0; column < sums->width; column += TILE_ROWS) {
        int32_t vectors = min32(CEIL_DIV(sums->width - column, LANES), TILE_VECTORS);
        for (Stair stair = {0}; next_stair(&stair, step, tile->base.vectors);) {
            int64_t key = stair.offset, word = (int64_t)stair.done * LANES / WORD_ELEMENTS;
            WITH_PATCH_SIZE(key_patch, stair.rows, vectors,
                            sums->words + key * sums->stride + column, sums->stride,
                            factors + key * (TILE_ROWS / WORD_ELEMENTS) + word,
                            rows->words + word * rows->stride + column, rows->stride, words - word,
                            step->upcoming);
        }
    }
}

#endif
