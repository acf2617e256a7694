/* The JVP on Hopper: tangents.cuh says what it computes. It is the forward pass with six products
 * in place of two. This is one warpgroup's arithmetic; kernel.cuh has the frame around it. */
#undef PART
#define PART FORWARD
#define IS_JVP 1

#include "cuda/kernels/sm90/outputs.cuh"
#include "cuda/kernels/tangents.cuh"

/* Two blocks of floats are alive at once, and a few of the pairs that they are packed into. */
#define HELD_COLUMNS ROOM_TO_HOLD(SUMS + TILE_COLUMNS + 8)

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float scores[TILE_COLUMNS / 2], tangents[TILE_COLUMNS / 2], sums[SUMS];
    Factors factors;
    uint32_t queries[QK_DIM / 4];
    Jvp jvp;
} State;

INLINE void begin(const Consumer *c, State *s) {
    hold_rows(c, PRIMAL, s->queries, HELD_COLUMNS);
    start_jvp(&s->jvp);
}

INLINE void start_scores(const Consumer *c, State *s, uint32_t step) {
    start_dots(c, s->scores, KEYS, s->queries, HELD_COLUMNS, step);
}

INLINE void start_tangents(const Consumer *c, State *s) {
    uint32_t keys = streamed_address(c->shared, KEYS, c->step);
    forget_floats(s->tangents, TILE_COLUMNS / 2);
    wgmma_fence();
    issue_dots(c, s->tangents, TANGENT, NULL, 0, keys, false);
    issue_dots(c, s->tangents, PRIMAL, s->queries, HELD_COLUMNS, keys + TANGENTS_AT, true);
    wgmma_commit();
}

INLINE void await_dots(Consumer *c, State *s) {
    enter_block(c);
    await_block(c, VALUES, c->step);
    await_products(0);
    pin_floats(s->scores, TILE_COLUMNS / 2);
    pin_floats(s->tangents, TILE_COLUMNS / 2);
    release_block(c, KEYS, c->step);
}

INLINE void weigh_block(Consumer *c, State *s) {
    const AttentionParams *params = &c->params->attention;
    score_mod(s->scores, block_of(c), Gradient{at_hand, s->tangents});
    if (c->needs_mask) {
        apply_sign(s->scores, params->sign);
        mask(c, s->scores, -INFINITY);
    }
    float factor = complete_score_tangents(s->tangents, s->scores, c->needs_mask,
                                           &c->params->extras->jvp, block_of(c));
    find_factors(&s->factors, &s->jvp, s->scores, s->tangents, factor, params->scale_log2,
                 block_of(c), s->sums);
}

INLINE void start_all_sums(const Consumer *c, State *s) {
    uint32_t values = streamed_address(c->shared, VALUES, c->step);
    pin_floats(s->sums, SUM_OF_H_AT);
    pin_pairs(s->factors.weights, WEIGHT_WORDS);
    pin_pairs(s->factors.weighed, WEIGHT_WORDS);
    wgmma_fence();
    issue_sums(s->sums, s->factors.weights, VALUES, values);
    issue_sums(s->sums + SUMS_AT(TANGENT), s->factors.weights, VALUES, values + TANGENTS_AT);
    issue_sums(s->sums + SUMS_AT(TANGENT), s->factors.weighed, VALUES, values);
    wgmma_commit();
}

INLINE void await_sums(Consumer *c, State *s, int pending) {
    await_products(pending);
    pin_floats(s->sums, SUM_OF_H_AT);
    release_block(c, VALUES, c->step++);
}

/* The algorithm: for each block of keys, scores and their tangents, online softmax, accumulate. */
INLINE void work(Consumer *c, State *s, int blocks) {
    start_scores(c, s, c->step);
    start_tangents(c, s);
    for (;;) {
        await_dots(c, s);
        weigh_block(c, s);
        if (--blocks == 0)
            break;
        await_ping_pong(c); /* after a branch, or ptxas would move it before the exponentials */
        start_all_sums(c, s);
        start_scores(c, s, c->step + 1); /* queued behind, so the tensor cores see no gap */
        await_sums(c, s, 1);             /* which frees the registers for the tangents */
        start_tangents(c, s);
        pass_ping_pong(c);
        c->column += COLUMNS_TO_NEXT_BLOCK;
    }
    await_ping_pong(c);
    start_all_sums(c, s);
    pass_ping_pong(c);
    await_sums(c, s, 0);
}

INLINE void set_aside(const Consumer *c, State *s) {
    set_jvp_aside(&s->jvp, s->sums, aside_of(c));
}

INLINE void add_back(const Consumer *c, State *s) {
    add_jvp_back(&s->jvp, s->sums, aside_of(c), c->params->attention.scale_log2);
}

INLINE void finish(const Consumer *c, State *s) {
    const AttentionParams *params = &c->params->attention;
    const Finished own = {{own_place(c, 0), own_place(c, 1)},
                          s->sums,
                          0,
                          params->output_dims[0],
                          value_scale_of(c->params, c->task)};
    float normalizer[2];
    finish_jvp(params, &c->params->extras->jvp, &s->jvp, &own, s->sums, normalizer);
    UNROLLED_FOR (int which = 0; which < OUTPUTS; which++)
        write_output(c, which, s->sums, normalizer);
}

#include "cuda/kernels/sm90/kernel.cuh"
