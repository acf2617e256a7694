/* The backward pass on any GPU: gradients.cuh says what it computes. Each sum in registers belongs
 * to one warp, which makes it deterministic. This is one warp's arithmetic; kernel.cuh has the
 * frame around it. */
#include "cuda/kernels/score/captured_sums.cuh"
#include "cuda/kernels/sm80/pool.cuh"
#include "cuda/kernels/sm80/walk.cuh"

static_assert(RESIDENTS == 2 && PART != BACKWARD_DK, "wide heads have partners, not more parts");
static_assert(!IS_PROGRAMMED || STRIPS == 1, "a function's registers hold one strip");
static_assert(!DTYPE_IS_FP32 || OWN_DIM == FP32_SHARE(QK_DIM), "prepare.cu sums in these shares");

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float sums[STRIPS][SUMS];
    RowStats row_stats[STRIPS];
    const float *streamed_row_stats; /* the first that this thread loads */
    float dscore_scale;
} State;

INLINE void count_block(Warp *w, State *s, uint32_t column);

INLINE void begin(const Warp *w, State *s) {
    const View *row_stats = &w->params->attention.backward.row_stats;
    const float *dscore_scale = find_dscore_scale(&w->params->attention, w->tile);
    s->dscore_scale = dscore_scale ? *dscore_scale : 1;
    EACH_STRIP {
        clear_sums(s->sums[strip]);
        UNROLLED_FOR (int side = 0; side < 2 && !ROWS_ARE_KEYS(PART); side++)
            fetch_row_stats(&s->row_stats[strip], side, row_stats,
                            address_in(row_stats, own_place(w, row_of_strip(w, strip), side)));
    }
}

/* Streamed queries bring their LSE_LOG2 and DELTA along, one for each of the first threads. */
INLINE void load_next(const Warp *w, const State *s, Walk *walk, int stage) {
    load_block(w, walk, FOR_SCORES, stage);
    load_block(w, walk, FOR_DWEIGHTS, stage);
    if (ROWS_ARE_KEYS(PART) && w->index < 2 * TILE_COLUMNS / 32)
        copy_float_async(shared_address(w->shared->floats[stage][0] + threadIdx.x),
                         s->streamed_row_stats + walk->column,
                         (int)(threadIdx.x % TILE_COLUMNS) < walk->end - walk->column);
}

INLINE void begin_head(Warp *w, State *s, Walk *walk) {
    const View *row_stats = &w->params->attention.backward.row_stats;
    const Span *queries = &w->tile->columns;
    s->streamed_row_stats =
        (const float *)(view_row(row_stats, queries->batch,
                                 queries->start + threadIdx.x % TILE_COLUMNS, w->info.site.head) +
                        threadIdx.x / TILE_COLUMNS * row_stats->dim_stride);
    if (has_next(walk))
        load_next(w, s, walk, w->stage);
    await_loads();
}

/* Among a strip's rows, or the warp's columns. */
INLINE Place first_query(const Warp *w, int strip) {
    const Site *site = &w->info.site;
    const Span *queries = ROWS_ARE_KEYS(PART) ? &w->tile->columns : &w->tile->rows;
    int first = ROWS_ARE_KEYS(PART) ? w->info.column : site->row + row_of_strip(w, strip);
    return Place{queries->batch, queries->start + first, site->head};
}

/* From q.k and dout.v, to weights and dP - delta. */
INLINE void differentiate(const Warp *w, State *s, int strip, float *weights, float *dp_minus_delta,
                          uint32_t *kept) {
    const BackwardParams *params = &w->params->attention.backward;
    const Modifiers *modifiers = modifiers_of(w);
    RowStats *row_stats = &s->row_stats[strip];
    row_stats->of_columns = w->shared->floats[w->stage][0] + column_in_block(w);
    subtract_delta(dp_minus_delta, kept, row_stats, modifiers, &w->info, row_of_strip(w, strip));
    score_mod(weights, block_of_strip(w, strip), Gradient{at_hand, dp_minus_delta});
    scale_dscores(dp_minus_delta, s->dscore_scale);
    if (has_large_lse(row_stats))
        subtract_large_lse(weights, params->factor, row_stats, &params->row_stats,
                           first_query(w, strip));
    scores_to_weights(weights, params->factor.scale_log2, row_stats);
}

INLINE void find_block(const Warp *w, State *s, Factors factors[STRIPS]) {
    float dots[2][STRIPS][WARP_COLUMNS / 2];
    float(*weights)[WARP_COLUMNS / 2] = dots[FOR_SCORES],
                                   (*dp_minus_delta)[WARP_COLUMNS / 2] = dots[FOR_DWEIGHTS];
    uint32_t kept[STRIPS][KEPT_WORDS];
    find_dots(w, weights, FOR_SCORES);
    find_dots(w, dp_minus_delta, FOR_DWEIGHTS);
    complete_dots(w, dots[0][0]);
    EACH_STRIP differentiate(w, s, strip, weights[strip], dp_minus_delta[strip], kept[strip]);
    if (needs_mask(w))
        EACH_STRIP mask(w, strip, weights[strip], 0);
    if (ADDS_TO_CAPTURED && share_of_dim(w) == 0)
        add_captured_gradients(weights[0], block_of_strip(w, 0));
    if (IS_PROGRAMMED)
        clear_hidden_gradients(dp_minus_delta[0], weights[0]);
    EACH_STRIP {
        find_factors(&factors[strip], weights[strip], dp_minus_delta[strip]);
        if (SUMS_WEIGHTS && has(modifiers_of(w), HAS_DROPOUT))
            drop_again(factors[strip].weights, kept[strip]);
    }
}

INLINE void add_from_registers(const Warp *w, State *s) {
    Factors factors[STRIPS];
    find_block(w, s, factors);
    UNROLLED_FOR (int which = 0; which < OUTPUTS; which++) {
        const uint32_t *lefts[STRIPS];
        float *sums[STRIPS];
        EACH_STRIP {
            lefts[strip] = which == 0 ? factors[strip].dscores : factors[strip].weights;
            sums[strip] = s->sums[strip] + SUMS_AT(which);
        }
        add_sums(sums, lefts, block_address(w, which), OWN_DIM);
    }
}

INLINE void add_through_pool(const Warp *w, State *s) {
    Factors factors[STRIPS];
    if (is_idle(w)) {
        EACH_STRIP factors[strip] = Factors{};
    } else {
        find_block(w, s, factors);
    }
    EACH_STRIP pool_factors(w, strip, &factors[strip]);
    __syncthreads();
    add_pooled(w, s->sums[0]);
}

/* The algorithm: for each block, the weights again from the LSE, their gradients, accumulate. */
INLINE void work(Warp *w, State *s, Walk *walk) {
    for (begin_head(w, s, walk); has_next(walk); w->stage ^= STAGES - 1) {
        count_block(w, s, walk->column);
        enter_block(w, walk);
        advance(w, walk);
        if (STAGES == 2 && has_next(walk))
            load_next(w, s, walk, w->stage ^ 1);
        if (SHARES_DSCORES)
            add_through_pool(w, s);
        else if (!is_idle(w))
            add_from_registers(w, s);
        if (STAGES == 1 && has_next(walk)) {
            __syncthreads();
            load_next(w, s, walk, 0);
        }
        if (SHARES_DSCORES)
            add_late_dq(w);
        await_loads();
    }
}

INLINE void set_aside(const Warp *w, State *s) {
    EACH_STRIP set_sums_aside(s->sums[strip], aside_of(w, strip));
}

INLINE void add_back(const Warp *w, State *s) {
    EACH_STRIP add_sums_back(s->sums[strip], aside_of(w, strip), 1, 1);
}

INLINE void finish(const Warp *w, const State *s) {
    float scale = scale_of_sums(&w->params->attention, s->dscore_scale);
    if (SHARES_DSCORES)
        write_kept(w, s->sums[0], scale);
    UNROLLED_FOR (int which = 0; which < OUTPUTS && !SHARES_DSCORES; which++) {
        float factor = which == 0 ? scale : dropout_factor(modifiers_of(w));
        const float of_sides[2] = {factor, factor};
        EACH_STRIP write_output(w, which, row_of_strip(w, strip), w->partner * OWN_DIM,
                                s->sums[strip] + SUMS_AT(which), OWN_DIM, of_sides);
    }
}

#include "cuda/kernels/sm80/kernel.cuh"
