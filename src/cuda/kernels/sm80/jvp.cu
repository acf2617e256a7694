/* The JVP on any GPU: tangents.cuh says what it computes. Shared memory has room for two blocks of
 * a wide head, so K and V take turns in one, and their tangents in the other. This is one warp's
 * arithmetic; kernel.cuh has the frame around it. */
#undef PART
#define PART FORWARD
#define IS_JVP 1

#include "cuda/kernels/sm80/outputs.cuh"
#include "cuda/kernels/sm80/scores.cuh"
#include "cuda/kernels/tangents.cuh"

static_assert(STRIPS == 1 && STAGES == 1, "one block loads while the other is read");

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float sums[SUMS];
    Jvp jvp;
} State;

INLINE void count_block(Warp *w, State *s, uint32_t column);

INLINE void begin(const Warp *w, State *s) {
    clear_sums(s->sums);
    start_jvp(&s->jvp);
}

/* Starts to load the keys or values from `column` on, or their tangents. */
INLINE void load_next(const Warp *w, const Walk *walk, int column, int which, int layer) {
    const View *view =
        &(layer == TANGENT ? w->params->streamed_tangents : w->params->streamed)[which];
    load_dense_block(boxes_of(w) + STREAMED_AT(0, layer),
                     first_piece(w, view) + (uint32_t)column * view->token_stride,
                     view->token_stride, walk->end - column,
                     w->params->attention.input_dims[which]);
}

INLINE void weigh_block(const Warp *w, State *s, float *scores, float *tangents, Factors *f) {
    const WarpBlock block = block_of_strip(w, 0);
    bool masked = modify_and_mask(w, 0, scores, Gradient{at_hand, tangents});
    float factor = complete_score_tangents(tangents, scores, masked, &w->params->jvp, block);
    find_factors(f, &s->jvp, scores, tangents, factor, w->params->attention.scale_log2, block,
                 s->sums);
}

/* In fp32: whether the block has some row's largest weight so far, which may dominate that row. */
INLINE bool is_peaked(const Factors *f) {
    bool has_one = false;
    UNROLLED_FOR (int i = 0; i < WEIGHT_WORDS; i++)
        has_one |= __uint_as_float(f->weights[i]) == 1;
    return any_lane(has_one);
}

INLINE void accumulate(const Warp *w, const Factors *f, float *sums, const uint32_t *left,
                       int layer) {
    if (DTYPE_IS_FP32 && is_peaked(f))
        add_last_bits(sums, left, block_address(w, layer), OWN_DIM);
    add_sums(&sums, &left, block_address(w, layer), OWN_DIM);
}

/* The algorithm: for each block of keys, scores and their tangents, online softmax, accumulate. */
INLINE void work(Warp *w, State *s, Walk *walk) {
    if (has_next(walk))
        load_next(w, walk, walk->column, KEYS, PRIMAL);
    while (has_next(walk)) {
        float dots[2][STRIPS][TILE_COLUMNS / 2] = {};
        Factors f;
        count_block(w, s, walk->column);
        enter_block(w, walk);
        advance(w, walk);
        const bool is_busy = !is_idle(w);

        await_loads();
        load_next(w, walk, w->info.column, KEYS, TANGENT);
        UNROLLED_FOR (int which = 0; which < 2 && is_busy; which++)
            add_resident_dots(w, dots[which], which, block_address(w, PRIMAL));

        await_loads();
        load_next(w, walk, w->info.column, VALUES, PRIMAL);
        if (is_busy) {
            add_resident_dots(w, dots[TANGENT], PRIMAL, block_address(w, TANGENT));
            complete_dots(w, dots[0][0]);
            weigh_block(w, s, dots[PRIMAL][0], dots[TANGENT][0], &f);
        }

        await_loads();
        load_next(w, walk, w->info.column, VALUES, TANGENT);
        if (is_busy) {
            accumulate(w, &f, s->sums, f.weights, PRIMAL);
            accumulate(w, &f, s->sums + SUMS_AT(TANGENT), f.weighed, PRIMAL);
        }

        await_loads();
        if (has_next(walk))
            load_next(w, walk, walk->column, KEYS, PRIMAL);
        if (is_busy)
            accumulate(w, &f, s->sums + SUMS_AT(TANGENT), f.weights, TANGENT);
    }
}

INLINE void set_aside(const Warp *w, State *s) {
    set_jvp_aside(&s->jvp, s->sums, aside_of(w, 0));
}

INLINE void add_back(const Warp *w, State *s) {
    add_jvp_back(&s->jvp, s->sums, aside_of(w, 0), w->params->attention.scale_log2);
}

INLINE void finish(const Warp *w, State *s) {
    const AttentionParams *params = &w->params->attention;
    const Finished own = {{own_place(w, w->row, 0), own_place(w, w->row, 1)},
                          s->sums,
                          w->partner * OWN_DIM,
                          params->output_dims[0],
                          dropout_factor(modifiers_of(w))};
    float normalizer[2];
    finish_jvp(params, &w->params->jvp, &s->jvp, &own, s->sums, normalizer);
    UNROLLED_FOR (int which = 0; which < OUTPUTS; which++)
        write_output(w, which, w->row, own.first, s->sums + SUMS_AT(which), OWN_DIM, normalizer);
}

#include "cuda/kernels/sm80/kernel.cuh"
