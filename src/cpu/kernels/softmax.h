/* The online softmax: weights are taken against the largest score so far, and what has been summed
 * against an earlier maximum is rescaled. */
#ifndef CATTN_CPU_KERNELS_SOFTMAX_H
#define CATTN_CPU_KERNELS_SOFTMAX_H

#include "cpu/kernels/words.h"

#include <float.h>

/* 2^f on [0, 1], highest power first: minimax in relative error, and exactly 1 at 0, so that an
 * unchanged maximum rescales nothing. The errors are 9e-8 and 3e-6. Weights that are rounded to
 * bf16 could do with less, but the LSE could not. */
#if WORD_ELEMENTS == 1
static const float exp2_terms[] = {0.0018671304F, 0.00901702978F, 0.0557999127F,
                                   0.240164444F,  0.693151295F,   1};
#else
static const float exp2_terms[] = {0.0134266876F, 0.052242469F, 0.241280213F, 0.693044841F, 1};
#endif

/* For x <= 0. */
VECTOR_INLINE Vector power_of_two(Vector x) {
    Vector f = fraction(x), y = splat(exp2_terms[0]);
    UNROLL
    for (size_t i = 1; i < sizeof exp2_terms / sizeof *exp2_terms; i++)
        y = multiply_add(y, f, splat(exp2_terms[i]));
    return times_power_of_two(y, x);
}

static void softmax(QueryTile *tile, const Step *step, float to_exponent) {
    for (int64_t v = 0; v < tile->vectors; v++) {
        int64_t lane = v * LANES, keys = step->keys[v];
        float *scores = step->scores + lane;

        /* A row that has seen only -infinity must not subtract it from itself. */
        Vector row_max = load(tile->next_max + lane);
        Vector base = maximum(row_max, splat(-FLT_MAX));

        /* Subtracting first is exact near the maximum, however large the scores are. */
        Vector sum = splat(0);
        for (int64_t key = 0; key < keys; key += KEY_STEP) {
            Vector weights[KEY_STEP];
            UNROLL
            for (int i = 0; i < KEY_STEP; i++)
                weights[i] =
                    power_of_two((load(scores + (key + i) * TILE_ROWS) - base) * to_exponent);
            sum += weights[0] + weights[1];
            UNROLL
            for (int i = 0; i < KEY_STEP; i += WORD_ELEMENTS)
                store(scores + (key + i) / WORD_ELEMENTS * TILE_ROWS, words_across(weights + i));
        }

        Vector rescale = power_of_two((load(tile->row_max + lane) - base) * to_exponent);
        store(tile->rescale + lane, rescale);
        store(tile->row_sum + lane, multiply_add(load(tile->row_sum + lane), rescale, sum));
        store(tile->row_max + lane, row_max);
    }
}

#endif
