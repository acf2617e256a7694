/* The forward pass on any GPU: rows are queries, and columns are keys. This is one warp's
 * arithmetic; kernel.cuh has the frame around it. Compiled once for each variant and DTYPE. */
#include "cuda/kernels/sm80/outputs.cuh"
#include "cuda/kernels/sm80/walk.cuh"
#include "cuda/kernels/softmax.cuh"

enum { KEYS, VALUES };
static_assert(STAGES == 1, "the values load while the keys are read, and the other way round");

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float sums[STRIPS][SUMS];
    Softmax softmax[STRIPS];
} State;

INLINE void count_block(Warp *w, State *s);

INLINE void begin(const Warp *w, State *s) {
    EACH_STRIP {
        clear_sums(s->sums[strip]);
        s->softmax[strip] = softmax_start();
    }
}

/* From q.k. */
INLINE void find_weights(const Warp *w, State *s, int strip, float *scores, uint32_t *weights) {
    const AttentionParams *params = &w->params->attention;
    if (has(modifiers_of(w), HAS_SOFTCAP))
        take_tanh(scores, modifiers_of(w)->scale);
    add_terms(w, strip, scores);
    bool masked = needs_mask(w);
    if (masked) {
        apply_sign(scores, params->sign);
        mask(w, strip, scores, -INFINITY);
    }
    softmax_step(&s->softmax[strip], scores, masked, params->scale_log2, weights, s->sums[strip]);
    if (has(modifiers_of(w), HAS_DROPOUT))
        drop_weights(weights, modifiers_of(w), &w->note, row_of_strip(w, strip));
}

INLINE void add_values(const Warp *w, State *s, float scores[STRIPS][TILE_COLUMNS / 2]) {
    uint32_t weights[STRIPS][WEIGHT_WORDS];
    const uint32_t *lefts[STRIPS];
    float *sums[STRIPS];
    EACH_STRIP {
        find_weights(w, s, strip, scores[strip], weights[strip]);
        lefts[strip] = weights[strip];
        sums[strip] = s->sums[strip];
    }
    add_sums(sums, lefts, block_address(w, VALUES), OWN_DIM);
}

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void work(Warp *w, State *s, Walk *walk) {
    if (has_next(walk))
        load_block(w, walk, KEYS, 0);
    while (has_next(walk)) {
        float scores[STRIPS][TILE_COLUMNS / 2];
        count_block(w, s);
        enter_block(w, walk);
        await_loads();
        load_block(w, walk, VALUES, 0);
        advance(w, walk);
        if (!is_idle(w)) {
            find_dots(w, scores, KEYS);
            add_partners(w, scores[0]);
        }
        await_loads();
        if (has_next(walk))
            load_block(w, walk, KEYS, 0);
        if (!is_idle(w))
            add_values(w, s, scores);
    }
}

INLINE void set_aside(const Warp *w, State *s) {
    EACH_STRIP softmax_set_aside(&s->softmax[strip], s->sums[strip], aside_of(w, strip));
}

INLINE void add_back(const Warp *w, State *s) {
    EACH_STRIP softmax_add_back(&s->softmax[strip], s->sums[strip], aside_of(w, strip),
                                w->params->attention.scale_log2);
}

INLINE void finish(const Warp *w, const State *s) {
    const AttentionParams *params = &w->params->attention;
    float sink =
        params->sinks.view.data ? number_of_head(&params->sinks, 0, w->tile->head) : -INFINITY;
    EACH_STRIP {
        float normalizer[2], lse[2];
        softmax_finish(&s->softmax[strip], params->scale, sink, normalizer, lse);
        UNROLLED_FOR (int side = 0; side < 2; side++) {
            normalizer[side] *= dropout_factor(modifiers_of(w));
            float *to = (float *)own_row(w, &params->lse, row_of_strip(w, strip), side);
            if (params->lse.data && to && lane_column() == 0 && w->partner == 0)
                *to = lse[side];
        }
        write_output(w, 0, row_of_strip(w, strip), w->partner * OWN_DIM, s->sums[strip], OWN_DIM,
                     normalizer);
    }
}

#include "cuda/kernels/sm80/kernel.cuh"
