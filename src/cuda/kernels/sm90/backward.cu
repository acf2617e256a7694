/* The backward pass on Hopper. For each query and key that it visits,
 *
 *     weight = exp(score - lse)         dscore = weight * (dout.v - delta)
 *     dV += weight * dout               dK += dscore * q               dQ += dscore * k
 *
 * and dQ and dK are scaled at the end. Swapping queries with keys, and dout with V, turns the sum
 * for dQ into that for dK. So this one file serves every backward PART in abi/params.h; with keys
 * as rows, its tiles are the transposes of the forward's. Each sum in registers belongs to one
 * warpgroup, which makes it deterministic. kernel.cuh has the frame around this arithmetic.
 */
#include "cuda/kernels/sm90/outputs.cuh"
#include "cuda/kernels/sm90/shared_dq.cuh"

enum { FOR_SCORES, FOR_DWEIGHTS }; /* the first and the second tensor of a pair */

#define SUMS_DSCORES (PART != BACKWARD_DV)                 /* for dQ or dK */
#define SUMS_WEIGHTS (PART == BACKWARD_DV || OUTPUTS == 2) /* for dV */

/* Two blocks of floats are alive at once, or one and the pairs that another was packed into. */
#define WORKING (SUMS_DSCORES ? TILE_COLUMNS + 16 * SHARES_DSCORES : TILE_COLUMNS * 3 / 4)
#define HELD_COLUMNS(which) (ROOM_TO_HOLD(SUMS + WORKING) - (which)*QK_DIM)

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float weights[TILE_COLUMNS / 2]; /* the scores at first; once packed, room for a square of dQ */
    float dweights[TILE_COLUMNS / 2]; /* dout.v, and then the pulls */
    float sums[SUMS];
    uint32_t packed_weights[TILE_COLUMNS / 4], packed_dscores[TILE_COLUMNS / 4];
    uint32_t held[2][QK_DIM / 4]; /* of the resident rows */
    float prepared[2][2];         /* [LSE_LOG2 or DELTA][side], if the rows are queries */
    uint32_t kept[CEIL_DIV(TILE_COLUMNS / 2, 32)]; /* by dropout; a bit for each element */
} State;

INLINE void begin(const Consumer *c, State *s) {
    const View *prepared = &c->params->prepared;
    UNROLLED_FOR (int side = 0; side < 2 && !ROWS_ARE_KEYS(PART); side++) {
        const char *row = (const char *)own_row(c, prepared, side);
        UNROLLED_FOR (int which = 0; which < 2; which++)
            s->prepared[which][side] =
                row ? *(const float *)(row + which * prepared->dim_stride) : 0;
    }
    UNROLLED_FOR (int which = 0; which < RESIDENTS; which++)
        hold_rows(c, which, s->held[which], HELD_COLUMNS(which));
    clear_sums(s->sums);
}

/* LSE_LOG2 or DELTA of the queries of elements i and i + 1. */
INLINE float2 prepared_pair(const Consumer *c, const State *s, int which, int i) {
    if (!ROWS_ARE_KEYS(PART))
        return make_float2(s->prepared[which][side_of(i)], s->prepared[which][side_of(i)]);
    const float *of_block = c->shared->prepared[c->step % STREAM_STAGES][which];
    return *(const float2 *)(of_block + lane_column() + column_of(i));
}

INLINE void start_scores(const Consumer *c, State *s, uint32_t step) {
    start_dots(c, s->weights, FOR_SCORES, s->held[0], HELD_COLUMNS(0), step);
}

INLINE void start_dweights(const Consumer *c, State *s) {
    if (SUMS_DSCORES)
        start_dots(c, s->dweights, FOR_DWEIGHTS, s->held[1], HELD_COLUMNS(1), c->step);
    else
        await_block(c, FOR_DWEIGHTS, c->step);
}

/* The product for dweights runs on, under the exponentials. */
INLINE void await_scores(Consumer *c, State *s) {
    read_note(c);
    await_products(SUMS_DSCORES);
    pin_floats(s->weights, TILE_COLUMNS / 2);
}

INLINE void await_dweights(State *s) {
    await_products(0);
    pin_floats(s->dweights, TILE_COLUMNS / 2);
}

/* dscore = weight * pull. A dropped weight still has one, through the softmax's denominator. */
INLINE void find_pulls(const Consumer *c, State *s) {
    UNROLLED_FOR (int word = 0; word < sizeof s->kept / 4; word++)
        s->kept[word] = 0;
    if (has_dropout(c)) {
        Draw draw = draw_words(modifiers_of(c->params), note_of(c), row_in_tile(c));
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++) {
            if (keeps(&draw, i))
                s->kept[i / 32] |= 1U << i % 32;
            else
                s->dweights[i] = 0;
        }
    }
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 2) {
        float2 delta = prepared_pair(c, s, DELTA, i);
        s->dweights[i] = fmaf(s->dweights[i], dropout_factor(c), -delta.x);
        s->dweights[i + 1] = fmaf(s->dweights[i + 1], dropout_factor(c), -delta.y);
    }
}

/* There are no registers to keep a soft cap's derivative in, so it goes into the pulls at once.
 * Returns whether they have been found. */
INLINE bool find_weights(Consumer *c, State *s) {
    bool capped = cap(c, s->weights);
    if (capped && SUMS_DSCORES) {
        await_dweights(s);
        find_pulls(c, s);
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            s->dweights[i] *= fmaf(-s->weights[i], s->weights[i], 1);
    }
    add_terms(c, s->weights);
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 2) {
        float2 lse = prepared_pair(c, s, LSE_LOG2, i);
        s->weights[i] = fast_exp2(fmaf(s->weights[i], c->params->scale_log2, -lse.x));
        s->weights[i + 1] = fast_exp2(fmaf(s->weights[i + 1], c->params->scale_log2, -lse.y));
    }
    if (needs_mask(c))
        mask(c, s->weights, 0);
    return capped;
}

/* Rounds what the sums need, and lets go of a streamed tensor that they do not. */
INLINE void find_dscores(const Consumer *c, State *s, bool has_pulls) {
    if (SUMS_DSCORES) {
        await_dweights(s);
    } else {
        __syncwarp();
        release_block(c, FOR_SCORES, c->step);
    }
    if (!SUMS_WEIGHTS)
        release_block(c, FOR_DWEIGHTS, c->step);
    if (SUMS_DSCORES && !has_pulls)
        find_pulls(c, s);
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 2) {
        if (SUMS_DSCORES)
            s->packed_dscores[i / 2] =
                pack_pair(s->weights[i] * s->dweights[i], s->weights[i + 1] * s->dweights[i + 1]);
        if (SUMS_WEIGHTS)
            s->packed_weights[i / 2] = pack_pair(s->weights[i], s->weights[i + 1]);
    }
    if (has_dropout(c) && !SUMS_DSCORES) {
        drop_weights(s->packed_weights, modifiers_of(c->params), note_of(c), row_in_tile(c));
    } else if (has_dropout(c) && SUMS_WEIGHTS) {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            drop_unless(s->kept[i / 32] & 1U << i % 32, s->packed_weights, i);
    }
}

INLINE void start_gradients(const Consumer *c, State *s) {
    if (SHARES_DSCORES) {
        pin_pairs(s->packed_weights, TILE_COLUMNS / 4);
        pool_dscores(c, s->packed_dscores);
        start_square(c, s->weights);
    }
    if (SUMS_DSCORES)
        start_sums(c, s->sums, s->packed_dscores, FOR_SCORES);
    if (SUMS_WEIGHTS)
        start_sums(c, s->sums + SUMS_AT(OUTPUTS - 1), s->packed_weights, FOR_DWEIGHTS);
    if (SHARES_DSCORES) {
        await_products(2);
        stage_square(c, s->weights, c->column - TILE_COLUMNS);
    }
}

/* A run's first block has no block before it, so its square is worthless and is not added. */
INLINE void await_gradients(Consumer *c, State *s, bool first, int pending) {
    if (SHARES_DSCORES)
        add_square(c, c->column - TILE_COLUMNS, !first);
    await_products(pending);
    pin_floats(s->sums, SUMS);
    if (SUMS_DSCORES)
        release_block(c, FOR_SCORES, c->step);
    if (SUMS_WEIGHTS)
        release_block(c, FOR_DWEIGHTS, c->step);
    c->step++;
}

/* The algorithm: for each block, the weights again from the LSE, their gradients, accumulate. */
INLINE void work(Consumer *c, State *s, int blocks) {
    start_scores(c, s, c->step);
    start_dweights(c, s);
    await_scores(c, s);
    bool first = true;
    for (;; c->column += COLUMNS_TO_NEXT_BLOCK, first = false) {
        bool has_pulls = find_weights(c, s);
        find_dscores(c, s, has_pulls);
        await_turn(c);
        if (--blocks == 0)
            break;
        start_gradients(c, s);
        start_scores(c, s, c->step + 1); /* queued behind, so the tensor cores see no gap */
        await_gradients(c, s, first, 1); /* which frees the registers for dweights */
        start_dweights(c, s);
        pass_turn(c);
        await_scores(c, s);
    }
    start_gradients(c, s);
    pass_turn(c); /* finish_dq waits for all groups, so the last pool needs no turn to order it */
    await_gradients(c, s, first, 0);
    if (SHARES_DSCORES)
        finish_dq(c, s->weights);
}

INLINE void set_aside(const Consumer *c, State *s) {
    set_sums_aside(c, s->sums);
}

INLINE void add_back(const Consumer *c, State *s) {
    const float whole[2] = {1, 1};
    add_sums_back(c, s->sums, whole);
}

INLINE void finish(const Consumer *c, const State *s) {
    const float scaled[2] = {c->params->scale, c->params->scale};
    const float undropped[2] = {dropout_factor(c), dropout_factor(c)};
    if (SUMS_DSCORES)
        write_output(c, 0, s->sums, scaled);
    if (SUMS_WEIGHTS)
        write_output(c, OUTPUTS - 1, s->sums, undropped);
}

#include "cuda/kernels/sm90/kernel.cuh"
