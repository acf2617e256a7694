/* What forward mode does between its products. */
#ifndef CATTN_CPU_KERNELS_TANGENTS_H
#define CATTN_CPU_KERNELS_TANGENTS_H

#include "cpu/kernels/modifiers.h"

/* The inverse of words_across, for one element of each word. */
VECTOR_INLINE Vector unpack_across(Vector words, int index) {
    if (WORD_ELEMENTS == 1)
        return words;
    return (Vector)(index ? (Bits)words & 0xffff0000 : (Bits)words << 16);
}

/* tS, for the square whose first element lies at `at`. */
VECTOR_INLINE void find_score_tangents(Square tangents, TangentStep step, int64_t at, int32_t lane,
                                       int32_t offset) {
    UNROLL
    for (int i = 0; i < LANES; i++)
        tangents[i] = splat(0);
    for (int32_t term = 0; term < step.terms; term++) {
        UNROLL
        for (int i = 0; i < LANES; i++)
            tangents[i] += load(step.dots[term] + at + i * TILE_ROWS) * step.scale;
    }
    if (step.dcaps) {
        UNROLL
        for (int i = 0; i < LANES; i++)
            tangents[i] *= load(step.dcaps + at + i * TILE_ROWS);
    }
    if (step.bias)
        add_bias(tangents, step.bias, lane, offset);
}

/* Gives the sum of H as the product will read it, since the two cancel in the output's tangent. */
VECTOR_INLINE Vector weigh_vector(const Step *base, TangentStep step, int32_t lane, Vector centre,
                                  bool stores) {
    int32_t keys = base->keys[lane / LANES];
    Vector sum = splat(0);
    for (int32_t offset = 0; offset < keys; offset += LANES) {
        Square tangents;
        find_score_tangents(tangents, step, (int64_t)offset * TILE_ROWS + lane, lane, offset);
        UNROLL
        for (int i = 0; i < LANES; i += WORD_ELEMENTS) {
            if (offset + i >= keys)
                continue;
            int64_t at = (int64_t)(offset + i) / WORD_ELEMENTS * TILE_ROWS + lane;
            Vector weights = load(base->scores + at), x[WORD_ELEMENTS];
            UNROLL
            for (int e = 0; e < WORD_ELEMENTS; e++) { /* a hidden pair's tangent may be NaN */
                Vector weight = unpack_across(weights, e);
                x[e] = choose(weight == 0, splat(0), weight * (tangents[i + e] - centre));
            }
            Vector words = words_across(x);
            if (stores)
                store(step.dots[0] + at, words);
            UNROLL
            for (int e = 0; e < WORD_ELEMENTS; e++)
                sum += unpack_across(words, e);
        }
    }
    return sum;
}

/* A row whose earlier keys now weigh nothing, or that had none, takes its mean tS in this step. */
VECTOR_INLINE Vector find_centres(const QueryTile *tangent, const Step *base, TangentStep step,
                                  int32_t lane) {
    Vector centres = tangent->has_output ? load(step.centres + lane) : splat(0);
    Vector rescale = tangent->has_output ? load(tangent->rescale + lane) : splat(0);
    Vector row_sum = load(step.row_sum + lane);
    Integers starts = (rescale == 0) & (row_sum > 0);
    if (is_any(starts))
        centres =
            choose(starts, weigh_vector(base, step, lane, splat(0), false) / row_sum, centres);
    store(step.centres + lane, centres);
    return centres;
}

static void weigh_tangents(QueryTile *tangent, const Step *base, const TangentStep *step) {
    for (int32_t lane = 0; lane < tangent->vectors * LANES; lane += LANES) {
        Vector sum =
            weigh_vector(base, *step, lane, find_centres(tangent, base, *step, lane), true);
        if (tangent->has_output)
            sum = multiply_add(load(tangent->row_sum + lane), load(tangent->rescale + lane), sum);
        store(tangent->row_sum + lane, sum);
    }
}

#endif
