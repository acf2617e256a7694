/* The steps that only the backward pass has. */
#ifndef CATTN_CPU_KERNELS_GRADIENTS_H
#define CATTN_CPU_KERNELS_GRADIENTS_H

#include "cpu/kernels/modifiers.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/softmax.h"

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

/* One vector of rows against `count` keys. */
VECTOR_INLINE void differentiate_keys(int count, const GradientTile *tile, GradientStep step,
                                      Changes changes, int64_t key, int64_t lane,
                                      float to_exponent) {
    Vector level = load(tile->level + lane), remainder = load(tile->remainder + lane);
    Vector delta = load(tile->delta + lane), x[KEYS_AT_ONCE];
    UNROLL
    for (int i = 0; i < count; i++) {
        Vector score = load(step.base.scores + (key + i) * TILE_ROWS + lane);
        /* A weight is at most 1, though the rounding of a huge LSE could say otherwise. */
        x[i] = minimum(splat(0), multiply_add(score - level, splat(to_exponent), remainder));
    }
    raise_two(count, x);
    UNROLL
    for (int i = 0; i < count; i++) {
        int64_t at = (key + i) * TILE_ROWS + lane;
        Vector weight = x[i], dweight = load(step.dweights + at), kept_weight = weight;
        if (changes.key_words) {
            Integers kept = are_kept(&tile->base, changes, lane, at);
            dweight = choose(kept, dweight * changes.factor, splat(0));
            kept_weight = choose(kept, weight, splat(0));
        }
        x[i] = weight * (dweight - delta);
        if (changes.dbias) /* a hidden pair gives 0, even in a row of NaN */
            store(changes.dbias + at,
                  choose(load(step.base.scores + at) == -INFINITY, splat(0), x[i]));
        if (changes.dcaps)
            x[i] *= load(changes.dcaps + at);
        store_along(step.weights, at, kept_weight);
        if (WORD_ELEMENTS > 1)
            store_along(step.dscores, at, x[i]);
    }
    store_across(count, step.base.scores + lane, key, x);
}

/* The step and the changes are copies, which stores cannot alias. */
VECTOR_INLINE void differentiate_vectors(const GradientTile *tile, GradientStep step,
                                         Changes changes, float to_exponent) {
    for (int64_t v = 0; v < tile->base.vectors; v++) {
        int64_t key = 0, keys = step.base.keys[v];
        for (; key + KEYS_AT_ONCE <= keys; key += KEYS_AT_ONCE)
            differentiate_keys(KEYS_AT_ONCE, tile, step, changes, key, v * LANES, to_exponent);
        for (; key < keys; key += KEY_STEP)
            differentiate_keys(KEY_STEP, tile, step, changes, key, v * LANES, to_exponent);
    }
}

static void differentiate_scores(const GradientTile *tile, const GradientStep *step,
                                 float to_exponent, const Changes *changes) {
    if (changes && (changes->key_words || changes->dbias || changes->dcaps))
        differentiate_vectors(tile, *step, *changes, to_exponent);
    else
        differentiate_vectors(tile, *step, (Changes){0}, to_exponent);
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
