/* dK and dV on Hopper, for heads so wide that a warpgroup's registers hold only one of them.
 *
 * Two groups have the same 64 keys. In each block both start one product for dots and one for sums,
 * with the streamed tensors in opposite roles:
 *
 *     FOR_SCORES     scores = K q^T         weights, which it hands over    dV += weights dout
 *     FOR_DWEIGHTS   dweights = V dout^T    dscores = weights * (dP - delta) dK += dscores q
 *
 * That is four products, where a kernel for each gradient does five. kernel.cuh has the frame.
 */
#define IS_PAIRED 1
#define EARLY_COLUMNS TILE_COLUMNS

#include "cuda/kernels/sm90/outputs.cuh"
#include "cuda/kernels/sm90/recompute.cuh"

static_assert(PART == BACKWARD_DKV && !IS_MODIFIED && QK_DIM == VALUE_DIM, "not provided for");

#define HELD_COLUMNS ROOM_TO_HOLD(TILE_COLUMNS * 3 / 4 + SUMS + 8)

enum {
    WEIGHTS_GIVEN = 1 + GROUPS,
    WEIGHTS_TAKEN
}; /* named barriers, after those of the ping-pong */

/* Matrices are laid out as fragment.cuh says. */
typedef struct State {
    float dots[TILE_COLUMNS / 2], sums[SUMS];
    uint32_t factors[WEIGHT_WORDS], held[QK_DIM / 4];
} State;

INLINE void begin(const Consumer *c, State *s) {
    hold_rows(c, 0, s->held, HELD_COLUMNS);
}

/* Elements i to i + 3 of the weights, for this thread and its like in the other group. */
INLINE float4 *handed_weights(const Consumer *c, int i) {
    return (float4 *)c->shared->exchange + i / 4 * GROUP_THREADS + threadIdx.x % GROUP_THREADS;
}

INLINE void give_weights(Consumer *c, float *block, const RowStats *row_stats) {
    recompute_weights(c, block, row_stats, true);
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 4)
        *handed_weights(c, i) = make_float4(block[i], block[i + 1], block[i + 2], block[i + 3]);
    named_barrier_arrive(WEIGHTS_GIVEN, GROUPS * GROUP_THREADS);
}

INLINE void take_weights(const Consumer *c, float *block, const RowStats *row_stats) {
    uint32_t kept[KEPT_WORDS];
    subtract_delta(block, kept, row_stats, modifiers_of(c->params), info_of(c), c->row);
    scale_dscores(block, c->task->dscore_scale);
    named_barrier_wait(WEIGHTS_GIVEN, GROUPS * GROUP_THREADS);
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 4) {
        float4 weights = *handed_weights(c, i);
        block[i] *= weights.x, block[i + 1] *= weights.y;
        block[i + 2] *= weights.z, block[i + 3] *= weights.w;
    }
    named_barrier_arrive(WEIGHTS_TAKEN, GROUPS * GROUP_THREADS);
}

INLINE void find_own_factors(Consumer *c, State *s) {
    RowStats row_stats = {.of_columns = c->shared->floats[c->step % STREAM_STAGES]};
    await_block(c, 1 - c->group, c->step);
    fetch_early(&row_stats, c->group == FOR_SCORES ? LSE_LOG2 : DELTA);
    enter_block(c);
    await_products(0);
    pin_floats(s->dots, TILE_COLUMNS / 2);
    if (c->group == FOR_SCORES)
        give_weights(c, s->dots, &row_stats);
    else
        take_weights(c, s->dots, &row_stats);
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i += 2)
        put_weights(s->factors, i, s->dots[i], s->dots[i + 1]);
    __syncwarp();
    release_block(c, c->group, c->step);
}

INLINE void await_sums(Consumer *c, State *s, int pending) {
    await_products(pending);
    pin_floats(s->sums, SUMS);
    release_block(c, 1 - c->group, c->step++);
    if (c->group == FOR_SCORES)
        named_barrier_wait(WEIGHTS_TAKEN, GROUPS * GROUP_THREADS);
}

INLINE void work(Consumer *c, State *s, int blocks) {
    start_dots(c, s->dots, c->group, s->held, HELD_COLUMNS, c->step);
    find_own_factors(c, s);
    for (;;) {
        await_ping_pong(c);
        if (--blocks <= 0)
            break;
        start_sums(c, s->sums, s->factors, 1 - c->group);
        start_dots(c, s->dots, c->group, s->held, HELD_COLUMNS, c->step + 1);
        pass_ping_pong(c);
        await_sums(c, s, 1);
        c->column += TILE_COLUMNS;
        find_own_factors(c, s);
    }
    start_sums(c, s->sums, s->factors, 1 - c->group);
    pass_ping_pong(c);
    await_sums(c, s, 0);
}

INLINE void set_aside(const Consumer *c, State *s) {
    set_sums_aside(s->sums, aside_of(c));
}

INLINE void add_back(const Consumer *c, State *s) {
    add_sums_back(s->sums, aside_of(c), 1, 1);
}

INLINE void finish(const Consumer *c, const State *s) {
    float scale =
        c->group == FOR_SCORES ? 1 : scale_of_sums(&c->params->attention, c->task->dscore_scale);
    const float factor[2] = {scale, scale};
    write_output(c, 0, s->sums, factor);
}

#include "cuda/kernels/sm90/kernel.cuh"
