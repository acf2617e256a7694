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

typedef struct Weighed {
    Vector sum, weight; /* of H and of P, as the products will read them */
} Weighed;

/* Without `stores` it only finds the sums. */
VECTOR_INLINE Weighed weigh_vector(const Step *base, TangentStep step, int32_t lane, Vector centre,
                                   bool stores) {
    int32_t keys = base->keys[lane / LANES];
    Weighed weighed = {splat(0), splat(0)};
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
                weighed.weight += weight;
            }
            Vector words = words_across(x);
            if (stores)
                store(step.dots[0] + at, words);
            UNROLL
            for (int e = 0; e < WORD_ELEMENTS; e++)
                weighed.sum += stores ? unpack_across(words, e) : x[e];
        }
    }
    return weighed;
}

/* While a row's weights have grown no more than this, its centre is within the spread of its tS. */
#define MOST_GROWTH 4

/* Moves the centres of the `grown` rows to their mean tS, this step's keys included. The tangent's
 * sums are of the earlier keys, and follow exactly. Both outputs have yet to be rescaled. */
VECTOR_INLINE void move_centres(TangentTile *tangent, const QueryTile *tile, const Step *base,
                                TangentStep step, int32_t lane, Integers grown) {
    Vector before = load(tangent->centre + lane), earlier = load(tangent->earlier_sum + lane);
    Vector sum = load(tangent->base.row_sum + lane);
    Weighed own = weigh_vector(base, step, lane, splat(0), false);
    Vector mean = (own.sum + multiply_add(earlier, before, sum)) / (own.weight + earlier);
    Vector moved = choose(grown, mean, before) - before;
    store(tangent->centre + lane, choose(grown, mean, before));
    store(tangent->centred_sum + lane,
          choose(grown, load(tile->row_sum + lane), load(tangent->centred_sum + lane)));
    store(tangent->base.row_sum + lane, sum - moved * earlier);
    for (int64_t column = 0; tile->has_output && column < step.value_dim; column++) {
        float *to = tangent->base.output + column * TILE_ROWS + lane;
        store(to, load(to) - moved * load(tile->output + column * TILE_ROWS + lane));
    }
}

static void weigh_tangents(TangentTile *tangent, const QueryTile *tile, const Step *base,
                           const TangentStep *step) {
    float *rescaled[] = {tangent->base.row_sum, tangent->centred_sum, tangent->earlier_sum};
    for (int32_t lane = 0; lane < tile->vectors * LANES; lane += LANES) {
        for (int i = 0; i < 3; i++)
            store(rescaled[i] + lane, tile->has_output
                                          ? load(rescaled[i] + lane) * load(tile->rescale + lane)
                                          : splat(0));
        if (!tile->has_output)
            store(tangent->centre + lane, splat(0));
        Vector row_sum = load(tile->row_sum + lane);
        Integers grown = row_sum > load(tangent->centred_sum + lane) * MOST_GROWTH;
        if (is_any(grown))
            move_centres(tangent, tile, base, *step, lane, grown);
        Weighed weighed = weigh_vector(base, *step, lane, load(tangent->centre + lane), true);
        store(tangent->base.row_sum + lane, load(tangent->base.row_sum + lane) + weighed.sum);
        store(tangent->earlier_sum + lane, row_sum);
    }
}

#endif
