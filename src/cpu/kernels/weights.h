/* The weights themselves, from the scores and a finished LSE. */
#ifndef CATTN_CPU_KERNELS_WEIGHTS_H
#define CATTN_CPU_KERNELS_WEIGHTS_H

#include "cpu/kernels/modifiers.h"

typedef double Doubles __attribute__((vector_size(2 * sizeof(Vector))));

/* A large LSE is of scores that were rounded once, as rounded_score does it. */
VECTOR_INLINE Vector true_scores(Vector unscaled, double scale, bool has_large_lse) {
    if (!has_large_lse)
        return unscaled * (float)scale;
    return __builtin_convertvector(__builtin_convertvector(unscaled, Doubles) * scale, Vector);
}

VECTOR_INLINE void find_weights_of_keys(const WeightTile *tile, float *scores, int64_t lane,
                                        double scale) {
    Vector lse = load(tile->lse + lane), remainder = load(tile->lse_remainder + lane);
    Vector x[KEY_STEP];
    UNROLL
    for (int i = 0; i < KEY_STEP; i++) {
        Vector score = true_scores(load(scores + i * TILE_ROWS), scale, tile->has_large_lse);
        /* A weight is at most 1, though a remainder that is lost could say otherwise. */
        x[i] = minimum(splat(0), ((score - lse) - remainder) * (float)LOG2_E);
        x[i] = choose((score == -INFINITY) | (lse == -INFINITY), splat(-INFINITY), x[i]);
    }
    raise_two(KEY_STEP, x);
    UNROLL
    for (int i = 0; i < KEY_STEP; i++)
        store(scores + i * TILE_ROWS, x[i]);
}

static void find_weights(const WeightTile *tile, const Step *step, double scale) {
    for (int64_t v = 0; v < tile->base.vectors; v++)
        for (int64_t key = 0; key < step->keys[v]; key += KEY_STEP)
            find_weights_of_keys(tile, step->scores + key * TILE_ROWS + v * LANES, v * LANES,
                                 scale);
}

static void sum_over_rows(float *sums, const QueryTile *tile, const Step *step) {
    for (int32_t offset = 0; offset < step->keys[tile->vectors - 1]; offset += LANES) {
        Square square = {0};
        for (int64_t v = 0; v < tile->vectors; v++) {
            UNROLL
            for (int i = 0; i < LANES; i++)
                if (offset + i < step->keys[v])
                    square[i] += load(step->scores + (int64_t)(offset + i) * TILE_ROWS + v * LANES);
        }
        store(sums + offset, sum_each(square));
    }
}

#endif
