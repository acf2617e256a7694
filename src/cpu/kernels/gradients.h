/* What the backward pass does between its products. */
#ifndef CATTN_CPU_KERNELS_GRADIENTS_H
#define CATTN_CPU_KERNELS_GRADIENTS_H

#include "cpu/kernels/modifiers.h"
#include "cpu/kernels/softmax.h"

/* One vector of rows against `count` keys. */
VECTOR_INLINE void differentiate_keys(int count, const GradientTile *tile, GradientStep step,
                                      Changes changes, int64_t key, int64_t lane,
                                      float to_exponent) {
    Vector lse = load(tile->lse + lane), remainder = load(tile->lse_remainder + lane);
    Vector delta = load(tile->delta + lane), x[KEYS_AT_ONCE];
    UNROLL
    for (int i = 0; i < count; i++) {
        Vector score = load(step.base.scores + (key + i) * TILE_ROWS + lane);
        /* A weight is at most 1, though a remainder that is lost could say otherwise. */
        x[i] = minimum(splat(0), multiply_add(score - lse, splat(to_exponent), remainder));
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

#endif
