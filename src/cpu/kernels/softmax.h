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

/* Enough independent chains of multiply-adds to hide their latency. */
enum { KEYS_AT_ONCE = PATCH_SUMS / 3 };

/* Replaces each x <= 0 with 2^x. */
VECTOR_INLINE void raise_two(int count, Vector x[]) {
    Vector f[KEYS_AT_ONCE], y[KEYS_AT_ONCE];
    UNROLL
    for (int i = 0; i < count; i++) {
        f[i] = fraction(x[i]);
        y[i] = splat(exp2_terms[0]);
    }
    UNROLL
    for (size_t term = 1; term < sizeof exp2_terms / sizeof *exp2_terms; term++) {
        UNROLL
        for (int i = 0; i < count; i++)
            y[i] = multiply_add(y[i], f[i], splat(exp2_terms[term]));
    }
    UNROLL
    for (int i = 0; i < count; i++)
        x[i] = times_power_of_two(y[i], x[i]);
}

/* Puts one vector's weights for `count` keys where `accumulate` reads them. That overwrites no
 * score of a later key. */
VECTOR_INLINE void store_across(int count, float *scores, int64_t key, const Vector x[]) {
    Word *weights = scores + key * (TILE_ROWS / WORD_ELEMENTS);
    UNROLL
    for (int64_t i = 0; i < count; i += WORD_ELEMENTS)
        store(weights + i / WORD_ELEMENTS * TILE_ROWS, words_across(x + i));
}

/* Turns one vector's scores for `count` keys into weights, in place, and adds them to `sum`.
 * Subtracting before scaling is exact near the maximum, however large the scores are.
 *
 * They are added pair by pair, so the hidden keys that a step begins or ends with change no bit. */
VECTOR_INLINE Vector weigh_keys(int count, float *scores, int64_t key, Vector finite_max,
                                float to_exponent, Vector sum) {
    Vector x[KEYS_AT_ONCE];
    UNROLL
    for (int i = 0; i < count; i++)
        x[i] = (load(scores + (key + i) * TILE_ROWS) - finite_max) * to_exponent;
    raise_two(count, x);
    store_across(count, scores, key, x);
    UNROLL
    for (int i = 0; i < count; i += KEY_STEP)
        sum += x[i] + x[i + 1];
    return sum;
}

static void softmax(QueryTile *tile, const Step *step, float to_exponent) {
    for (int64_t v = 0; v < tile->vectors; v++) {
        int64_t lane = v * LANES, keys = step->keys[v];
        float *scores = step->scores + lane;

        /* A row that has seen only -infinity must not subtract it from itself. */
        Vector row_max = load(tile->next_max + lane);
        Vector finite_max = maximum(row_max, splat(-FLT_MAX));

        Vector sum = splat(0);
        int64_t key = 0;
        for (; key + KEYS_AT_ONCE <= keys; key += KEYS_AT_ONCE)
            sum = weigh_keys(KEYS_AT_ONCE, scores, key, finite_max, to_exponent, sum);
        for (; key < keys; key += KEY_STEP)
            sum = weigh_keys(KEY_STEP, scores, key, finite_max, to_exponent, sum);

        Vector rescale = (load(tile->row_max + lane) - finite_max) * to_exponent;
        raise_two(1, &rescale);
        store(tile->rescale + lane, rescale);
        store(tile->row_sum + lane, multiply_add(load(tile->row_sum + lane), rescale, sum));
        store(tile->row_max + lane, row_max);
    }
}

static bool has_finite_sum(const float *from, int64_t vectors, int64_t stride) {
    enum { CHAINS = 4 };
    Vector sums[CHAINS] = {0};
    int64_t i = 0;
    for (; i + CHAINS <= vectors; i += CHAINS) {
        UNROLL
        for (int chain = 0; chain < CHAINS; chain++)
            sums[chain] += load(from + (i + chain) * stride);
    }
    for (; i < vectors; i++)
        sums[0] += load(from + i * stride);
    return !is_any(((sums[0] + sums[1]) + (sums[2] + sums[3])) * 0 != 0);
}

#endif
