/* The backward pass on Hopper, for every PART: gradients.cuh says what it computes. Each sum in
 * registers belongs to one warpgroup, which makes it deterministic. This is one warpgroup's
 * arithmetic; kernel.cuh has the frame around it. */
#define EARLY_REGISTERS (TILE_COLUMNS <= 64 ? TILE_COLUMNS / 4 + 4 : 0)

#include "cuda/kernels/score/captured_sums.cuh"
#include "cuda/kernels/sm90/outputs.cuh"
#include "cuda/kernels/sm90/recompute.cuh"
#include "cuda/kernels/sm90/shared_dq.cuh"

/* Two blocks of floats are alive at once, or one and the pairs that another was packed into. */
#define WORKING (SUMS_DSCORES ? TILE_COLUMNS + 16 * SHARES_DSCORES : TILE_COLUMNS * 3 / 4)
#define HELD_COLUMNS(which) (ROOM_TO_HOLD(SUMS + WORKING) - (which)*QK_DIM)

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float weights[TILE_COLUMNS / 2]; /* the scores at first; once packed, room for a square of dQ */
    float dweights[TILE_COLUMNS / 2]; /* dout.v, and then dP - delta */
    float sums[SUMS];
    Factors factors;
    uint32_t held[2][QK_DIM / 4]; /* of the resident rows */
    RowStats row_stats;
    uint32_t kept[KEPT_WORDS];
} State;

INLINE void begin(const Consumer *c, State *s) {
    const View *row_stats = &c->params->attention.backward.row_stats;
    UNROLLED_FOR (int side = 0; side < 2 && !ROWS_ARE_KEYS(PART); side++)
        fetch_row_stats(&s->row_stats, side, row_stats, address_in(row_stats, own_place(c, side)));
    UNROLLED_FOR (int which = 0; which < RESIDENTS; which++)
        hold_rows(c, which, s->held[which], HELD_COLUMNS(which));
}

INLINE void start_scores(const Consumer *c, State *s, uint32_t step) {
    start_dots(c, s->weights, FOR_SCORES, s->held[0], HELD_COLUMNS(0), step);
    s->row_stats.of_columns = c->shared->floats[step % STREAM_STAGES];
}

INLINE void start_dweights(const Consumer *c, State *s) {
    if (SUMS_DSCORES)
        start_dots(c, s->dweights, FOR_DWEIGHTS, s->held[1], HELD_COLUMNS(1), c->step);
    else
        await_block(c, FOR_DWEIGHTS, c->step);
}

/* The product for dweights runs on, under the exponentials. */
INLINE void await_scores(Consumer *c, State *s) {
    enter_block(c);
    await_products(SUMS_DSCORES);
    pin_floats(s->weights, TILE_COLUMNS / 2);
}

INLINE void await_dweights(State *s) {
    await_products(0);
    pin_floats(s->dweights, TILE_COLUMNS / 2);
}

INLINE void find_dp_minus_delta(const Consumer *c, State *s) {
    subtract_delta(s->dweights, s->kept, &s->row_stats, modifiers_of(c->params), info_of(c),
                   row_in_tile(c));
}

typedef struct Pending {
    const Consumer *consumer;
    State *state;
} Pending;

INLINE float *await_dp_minus_delta(void *context) {
    Pending *pending = (Pending *)context;
    await_dweights(pending->state);
    find_dp_minus_delta(pending->consumer, pending->state);
    return pending->state->dweights;
}

/* Returns whether dP - delta have been found too. */
INLINE bool find_weights(Consumer *c, State *s, bool may_be_large) {
    Pending pending = {c, s};
    bool has_subtracted = score_mod(s->weights, block_of(c),
                                    Gradient{SUMS_DSCORES ? await_dp_minus_delta : NULL, &pending});
    recompute_weights(c, s->weights, &s->row_stats, may_be_large);
    if (IS_PROGRAMMED && SUMS_DSCORES)
        clear_hidden_gradients(s->dweights, s->weights);
    return has_subtracted;
}

/* Rounds what the sums need, and lets go of a streamed tensor that they do not. */
INLINE void find_dscores(const Consumer *c, State *s, bool has_subtracted) {
    float dscore_scale = c->task->dscore_scale;
    if (SUMS_DSCORES) {
        if (!IS_PROGRAMMED || !has_subtracted)
            await_dweights(s);
    } else {
        __syncwarp();
        release_block(c, FOR_SCORES, c->step);
    }
    if (!SUMS_WEIGHTS)
        release_block(c, FOR_DWEIGHTS, c->step);
    if (SUMS_DSCORES && !has_subtracted)
        find_dp_minus_delta(c, s);
    if (SUMS_DSCORES)
        scale_dscores(s->dweights, dscore_scale);
    find_factors(&s->factors, s->weights, s->dweights);
    if (ADDS_TO_CAPTURED)
        add_captured_gradients(s->weights, block_of(c));
    if (has_dropout(c) && !SUMS_DSCORES)
        drop_weights(s->factors.weights, modifiers_of(c->params), info_of(c), row_in_tile(c));
    else if (has_dropout(c) && SUMS_WEIGHTS)
        drop_again(s->factors.weights, s->kept);
}

INLINE void start_gradients(const Consumer *c, State *s) {
    if (SHARES_DSCORES) {
        pin_pairs(s->factors.weights, TILE_COLUMNS / 4);
        pool_dscores(c, s->factors.dscores);
        start_square(c, s->weights);
    }
    if (SUMS_DSCORES)
        start_sums(c, s->sums, s->factors.dscores, FOR_SCORES);
    if (SUMS_WEIGHTS)
        start_sums(c, s->sums + SUMS_AT(OUTPUTS - 1), s->factors.weights, FOR_DWEIGHTS);
    if (SHARES_DSCORES) {
        await_products(2);
        stage_square(c, s->weights, previous_column(c));
    }
}

/* A square of dQ comes from the previous block's dscores. A run's first block has no previous one,
 * so its square holds garbage and is not added. */
INLINE void await_gradients(Consumer *c, State *s, bool first, int pending) {
    if (SHARES_DSCORES)
        add_square(c, previous_column(c), !first);
    await_products(pending);
    pin_floats(s->sums, SUMS);
    if (SUMS_DSCORES)
        release_block(c, FOR_SCORES, c->step);
    if (SUMS_WEIGHTS)
        release_block(c, FOR_DWEIGHTS, c->step);
    c->step++;
}

/* The algorithm: for each block, the weights again from the LSE, their gradients, accumulate. */
INLINE void differentiate(Consumer *c, State *s, int blocks, bool may_be_large) {
    start_scores(c, s, c->step);
    start_dweights(c, s);
    await_scores(c, s);
    bool first = true;
    for (;; first = false) {
        bool has_subtracted = find_weights(c, s, may_be_large);
        find_dscores(c, s, has_subtracted);
        await_ping_pong(c);
        if (--blocks == 0)
            break;
        start_gradients(c, s);
        start_scores(c, s, c->step + 1); /* queued behind, so the tensor cores see no gap */
        await_gradients(c, s, first, 1); /* which frees the registers for dweights */
        start_dweights(c, s);
        pass_ping_pong(c);
        c->column += COLUMNS_TO_NEXT_BLOCK;
        await_scores(c, s);
    }
    start_gradients(c, s);
    pass_ping_pong(c); /* finish_dq waits for all groups, which orders the last pool */
    await_gradients(c, s, first, 0);
    if (SHARES_DSCORES)
        finish_dq(c, s->weights);
}

/* The plain kernel with five products is 3% faster in a loop without the branch for a large LSE.
 * The other loop is told that it masks every block, or ptxas would lack the registers for both. */
INLINE void work(Consumer *c, State *s, int blocks) {
    if (!SHARES_DSCORES || IS_MODIFIED) {
        differentiate(c, s, blocks, true);
    } else if (c->unmasked.begin < c->unmasked.end) {
        differentiate(c, s, blocks, false);
    } else {
        c->unmasked = Range{};
        differentiate(c, s, blocks, true);
    }
}

INLINE void set_aside(const Consumer *c, State *s) {
    set_sums_aside(s->sums, aside_of(c));
}

INLINE void add_back(const Consumer *c, State *s) {
    add_sums_back(s->sums, aside_of(c), 1, 1);
}

INLINE void finish(const Consumer *c, const State *s) {
    float scale = scale_of_sums(&c->params->attention, c->task->dscore_scale);
    float factor = dropout_factor(modifiers_of(c->params));
    const float scaled[2] = {scale, scale}, undropped[2] = {factor, factor};
    if (SUMS_DSCORES)
        write_output(c, 0, s->sums, scaled);
    if (SUMS_WEIGHTS)
        write_output(c, OUTPUTS - 1, s->sums, undropped);
}

#include "cuda/kernels/sm90/kernel.cuh"
