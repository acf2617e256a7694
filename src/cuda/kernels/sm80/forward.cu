/* The forward pass on any GPU: rows are queries, and columns are keys. This is one warp's
 * arithmetic; kernel.cuh has the frame around it. Compiled once for each variant and DTYPE. */
#include "cuda/kernels/results.cuh"
#include "cuda/kernels/sm80/outputs.cuh"
#include "cuda/kernels/sm80/scores.cuh"

static_assert(STAGES == 1, "the values load while the keys are read, and the other way round");

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float sums[STRIPS][SUMS];
    Softmax softmax[STRIPS];
    float key_scale; /* of an FP8 cache */
} State;

INLINE void count_block(Warp *w, State *s, uint32_t column);

INLINE void begin(const Warp *w, State *s) {
    s->key_scale = cache_scale(w, KEYS);
    EACH_STRIP {
        clear_sums(s->sums[strip]);
        s->softmax[strip] = softmax_start();
    }
}

/* From q.k. Returns whether one of them may dominate its row. */
INLINE bool find_weights(const Warp *w, State *s, int strip, float *scores, uint32_t *weights) {
    const AttentionParams *params = &w->params->attention;
    bool masked = modify_and_mask(w, strip, scores, Gradient{});
    /* A warp that always rescales takes each row's true maximum, whatever the other rows do. */
    bool always_rescales = masked || has(modifiers_of(w), HAS_INVARIANCE | HAS_ROW_MAX);
    bool looked = softmax_step(&s->softmax[strip], scores, always_rescales, params->scale_log2,
                               weights, s->sums[strip]);
    if (has(modifiers_of(w), HAS_DROPOUT))
        drop_weights(weights, modifiers_of(w), &w->info, row_of_strip(w, strip));
    return looked;
}

INLINE void add_values(const Warp *w, State *s, float scores[STRIPS][TILE_COLUMNS / 2]) {
    uint32_t weights[STRIPS][WEIGHT_WORDS];
    const uint32_t *lefts[STRIPS];
    float *sums[STRIPS];
    EACH_STRIP {
        bool is_peaked = find_weights(w, s, strip, scores[strip], weights[strip]);
        lefts[strip] = weights[strip];
        sums[strip] = s->sums[strip];
        if (DTYPE_IS_FP32 && is_peaked)
            add_last_bits(sums[strip], lefts[strip], block_address(w, VALUES), OWN_DIM);
    }
    add_sums(sums, lefts, block_address(w, VALUES), OWN_DIM);
}

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void work(Warp *w, State *s, Walk *walk) {
    if (has_next(walk))
        load_block(w, walk, KEYS, 0);
    while (has_next(walk)) {
        float scores[STRIPS][TILE_COLUMNS / 2];
        count_block(w, s, walk->column);
        enter_block(w, walk);
        await_block(w, KEYS);
        load_block(w, walk, VALUES, 0);
        advance(w, walk);
        if (!is_idle(w))
            find_scaled_dots(w, scores, s->key_scale);
        await_block(w, VALUES);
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

INLINE void write_results(const Warp *w, const State *s, int strip, float value_scale) {
    const AttentionParams *params = &w->params->attention;
    const int row = row_of_strip(w, strip), first = w->partner * OWN_DIM;
    const Finished own = {{own_place(w, row, 0), own_place(w, row, 1)},
                          s->sums[strip],
                          first,
                          params->output_dims[0],
                          value_scale};
    float normalizer[2];
    finish_rows(&params->epilogue, &s->softmax[strip], params->scale, &own, false, normalizer);
    write_output(w, 0, row, first, s->sums[strip], OWN_DIM, normalizer);
}

/* Each unit of the tile has a partial of its own. */
INLINE void write_partial(const Warp *w, const State *s, int strip, float value_scale) {
    const AttentionParams *params = &w->params->attention;
    const Packing *packing = packing_of(w);
    const Tile *tile = w->tile;
    const int row = row_of_strip(w, strip), partial = tile->split.partial + row / ROW_UNIT;
    if (row % ROW_UNIT == 0 && w->partner == 0 && lane_index() == 0) {
        int first = tile->row + tokens_in(packing, row);
        int tokens = first < 0 ? 0 : min32(tile->rows.length - first, packing->tokens);
        params->partials.headings[partial] =
            heading_of(PackedTile{tile->rows.batch, tile->rows.start + first, tokens, tile->head,
                                  packing->heads},
                       tile->split, value_scale);
    }
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Offset own = offset_of_row(packing, row % ROW_UNIT + row_of_side(side));
        softmax_leave_partial(
            &s->softmax[strip], params->scale, s->sums[strip], side, &params->partials, partial,
            Query{own.token, own.head, own_place(w, row, side).exists}, w->partner * OWN_DIM);
    }
}

INLINE void finish(const Warp *w, const State *s) {
    float value_scale = dropout_factor(modifiers_of(w)) * cache_scale(w, VALUES);
    EACH_STRIP {
        if (w->tile->split.count > 1)
            write_partial(w, s, strip, value_scale);
        else
            write_results(w, s, strip, value_scale);
    }
}

#include "cuda/kernels/sm80/kernel.cuh"
