/* The forward pass on Hopper: rows are queries, and columns are keys. This is one warpgroup's
 * arithmetic; kernel.cuh has the frame around it. Compiled once for each variant and DTYPE. */

/* While a block's scores are being computed, the registers for its weights are free. */
#define EARLY_REGISTERS (TILE_COLUMNS / 4 + 4)

#include "cuda/kernels/peaks.cuh"
#include "cuda/kernels/results.cuh"
#include "cuda/kernels/sm90/invariance.cuh"
#include "cuda/kernels/storage/scales.cuh"

#define HELD_COLUMNS ROOM_TO_HOLD(TILE_COLUMNS * 3 / 4 + SUMS)
static_assert(!MULTIPLIES_IN_FP16 || HELD_COLUMNS >= QK_DIM, "only held queries are converted");

/* A modified kernel has no registers for them, and rescales in every block instead. */
#define KEEPS_PEAKS (PROVIDES(HAS_ROW_MAX) && !IS_MODIFIED)

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float scores[TILE_COLUMNS / 2], sums[SUMS];
    uint32_t weights[WEIGHT_WORDS], queries[QK_DIM / 4];
    Softmax softmax;
    FixedSplit fixed;
    float peaks[2];
} State;

INLINE void begin(const Consumer *c, State *s) {
    hold_rows(c, 0, s->queries, HELD_COLUMNS);
    s->softmax = softmax_start();
    s->fixed = FixedSplit{};
    s->peaks[0] = s->peaks[1] = -INFINITY;
    if (FOLDS_SCALES)
        find_row_scales(c, s->queries, s->softmax.own_scale_log2);
}

INLINE void start_scores(const Consumer *c, State *s, uint32_t step) {
    start_dots(c, s->scores, KEYS, s->queries, HELD_COLUMNS, step);
}

/* It is cheapest to wait for a block's values while its scores are computed. But page boxes take
 * longer to come, so then that waits unless a bias comes with them or the ring is long. */
#define AWAITS_VALUES_EARLY (!IS_PAGED || BIAS_LOADS || STREAM_STAGES == 4)

INLINE void await_scores(Consumer *c, State *s) {
    enter_block(c);
    if (AWAITS_VALUES_EARLY)
        await_block(c, VALUES, c->step);
    await_products(0);
    pin_floats(s->scores, TILE_COLUMNS / 2);
    if (HAS_SCALES)
        scale_by_keys(c, s->scores);
    release_block(c, KEYS, c->step);
}

INLINE void await_sums(Consumer *c, State *s, int pending) {
    await_products(pending);
    pin_floats(s->sums, SUMS);
    release_block(c, VALUES, c->step++);
}

INLINE void mask_scores(Consumer *c, State *s) {
    apply_sign(s->scores, c->params->attention.sign);
    mask(c, s->scores, -INFINITY);
}

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void work(Consumer *c, State *s, int blocks) {
    start_scores(c, s, c->step);
    await_scores(c, s);
    for (;;) {
        score_mod(s->scores, block_of(c), Gradient{});
        if (c->needs_mask)
            mask_scores(c, s);
        if (IS_INVARIANT)
            enter_fixed_split(c, &s->fixed, &s->softmax, s->sums);
        if (KEEPS_PEAKS)
            raise_peaks(s->peaks, &s->softmax, s->scores);
        bool always_rescales =
            c->needs_mask || (IS_MODIFIED && has(modifiers_of(c->params), HAS_ROW_MAX));
        softmax_step(&s->softmax, s->scores, always_rescales, c->params->attention.scale_log2,
                     s->weights, s->sums);
        if (has_dropout(c))
            drop_weights(s->weights, modifiers_of(c->params), info_of(c), row_in_tile(c));
        if (!AWAITS_VALUES_EARLY)
            await_block(c, VALUES, c->step);
        await_ping_pong(c);
        if (--blocks == 0)
            break;
        start_sums(c, s->sums, s->weights, VALUES);
        start_scores(c, s, c->step + 1); /* queued behind, so the tensor cores see no gap */
        pass_ping_pong(c);
        await_sums(c, s, 1);
        c->column += COLUMNS_TO_NEXT_BLOCK;
        await_scores(c, s);
    }
    start_sums(c, s->sums, s->weights, VALUES);
    pass_ping_pong(c);
    await_sums(c, s, 0);
}

INLINE void set_aside(const Consumer *c, State *s) {
    softmax_set_aside(&s->softmax, s->sums, aside_of(c));
}

INLINE void add_back(const Consumer *c, State *s) {
    softmax_add_back(&s->softmax, s->sums, aside_of(c), c->params->attention.scale_log2);
}

INLINE void write_results(const Consumer *c, const State *s, bool is_usual) {
    const AttentionParams *params = &c->params->attention;
    const Finished own = {{own_place(c, 0), own_place(c, 1)},
                          s->sums,
                          0,
                          params->output_dims[0],
                          value_scale_of(c->params, c->task)};
    float normalizer[2];
    finish_rows(&params->epilogue, &s->softmax, params->scale, &own, is_usual, normalizer);
    if (is_usual)
        write_to_buffer(c, 0, s->sums, normalizer);
    else if (IS_INVARIANT && leaves_partial(c->task))
        write_folded_rows(c, &own, normalizer);
    else
        write_output(c, 0, s->sums, normalizer);
}

INLINE void write_partial(const Consumer *c, const State *s) {
    const AttentionParams *params = &c->params->attention;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Offset own = own_offset(c, side);
        softmax_leave_partial(&s->softmax, params->scale, s->sums, side, &params->partials,
                              c->task->partial,
                              Query{own.token, own.head, own_place(c, side).exists}, 0);
    }
}

/* Short tiles gain 1% from a copy of write_results that knows of no sink, no training and no fp32.
 * A modified kernel's tiles take too long for that to show. */
INLINE void finish(const Consumer *c, State *s) {
    const AttentionParams *params = &c->params->attention;
    bool is_usual = !IS_MODIFIED && !has_sink(&params->epilogue) && !params->outputs_fp32[0].data &&
                    !has_remainders(&params->epilogue);
    if (KEEPS_PEAKS)
        catch_up_with_peaks(&s->softmax, s->peaks, s->sums, params->scale_log2);
    if (IS_INVARIANT) {
        if (fold_fixed_splits(c, &s->fixed, &s->softmax, s->sums))
            write_results(c, s, false);
    } else if (leaves_partial(c->task)) {
        write_partial(c, s);
    } else if (is_usual) {
        write_results(c, s, true);
    } else {
        write_results(c, s, false);
    }
}

#include "cuda/kernels/sm90/kernel.cuh"
