/* The forward pass for a few queries over a KV cache, which takes as long as reading the cache
 * does.
 *
 * A thread block is one warp, or a few partners for the widest heads. Its 16 rows are query heads
 * that share a KV head, for one token or several. It streams keys and values through a ring of its
 * own, so that nothing but memory makes it wait. shares.cuh says which keys those are. */
#undef PART
#define PART FORWARD

#include "cuda/kernels/decode_rows.cuh"
#include "cuda/kernels/mask.cuh"
#include "cuda/kernels/modifiers.cuh"
#include "cuda/kernels/sm80/cache.cuh"
#include "cuda/kernels/sm80/products.cuh"
#include "cuda/kernels/sm80/shares.cuh"
#include "cuda/kernels/softmax.cuh"

static_assert(TILE_ROWS == DECODE_ROWS && STRIPS == 1 && HELD == 1, "not provided for");
#define OWN_DIM (QK_DIM / PARTNERS)
#define OWN_VALUES (VALUE_DIM / PARTNERS)
#define STAGE_BYTES TILE_BYTES(TILE_COLUMNS, UNITS(QK_DIM))

typedef struct Shared {
    char stages[STAGES][STAGE_BYTES]; /* each holds a block of keys or one of values */
    float4 dots[];                    /* see add_partners */
} Shared;

typedef struct Task {
    const DecodeParams *params;
    Shared *shared;
    const Stretch *stretch;
    Turn turn;
    DecodeTile tile;
    int kv_head, partner;
} Task;

/* ---- The ring -------------------------------------------------------------------------------- */

typedef struct Ring {
    int column, which; /* of the next load */
    Slot slot;
    uint32_t filled, used; /* the next stage of either kind */
} Ring;

INLINE void look_ahead(const Task *t, Ring *ring) {
    const Stretch *s = t->stretch;
    ring->slot = look_up_rows(&t->params->cache, s->sequence, s->keys, ring->column,
                              Range{s->seen.begin, t->turn.keys.end});
}

INLINE void load_ahead(const Task *t, Ring *ring) {
    const DecodeParams *params = t->params;
    if (ring->column < t->turn.keys.end)
        load_cached(shared_address(t->shared->stages[ring->filled]), &params->cache,
                    &params->streamed[ring->which], t->kv_head, params->input_dims[ring->which],
                    ring->slot);
    commit_copies();
    ring->filled = ring->filled == STAGES - 1 ? 0 : ring->filled + 1;
    ring->which = ring->which == KEYS && !params->v_is_k ? VALUES : KEYS;
    if (ring->which == KEYS) {
        ring->column += TILE_COLUMNS;
        look_ahead(t, ring);
    }
}

INLINE Ring start_ring(const Task *t) {
    Ring ring = {t->turn.keys.begin};
    look_ahead(t, &ring);
    __syncthreads();
    ROLLED_FOR (int stage = 0; stage < STAGES - 1; stage++)
        load_ahead(t, &ring);
    return ring;
}

/* Gives the next block, and refills the stage of the one before it. */
INLINE uint32_t next_block(const Task *t, Ring *ring) {
    uint32_t block = shared_address(t->shared->stages[ring->used]);
    ring->used = ring->used == STAGES - 1 ? 0 : ring->used + 1;
    AWAIT_ALL_GROUPS_BUT(STAGES - 2);
    if (is_fp8(&t->params->cache))
        widen_block(block);
    __syncthreads();
    load_ahead(t, ring);
    return block;
}

/* ---- The arithmetic -------------------------------------------------------------------------- */

/* One of a lane's two rows. */
typedef struct Row {
    Query query;
    int index, position; /* of its token, in the sequence */
    Range seen;
    float slope;
} Row;

INLINE Row find_row(const Task *t, int side, uint32_t *held) {
    const DecodeParams *params = t->params;
    const Stretch *s = t->stretch;
    Row row = {query_of_row(&params->outputs, &t->tile, row_of_side(side))};
    hold_row(held, side, row_of_query(&params->q, &t->tile, row.query), row.query.exists,
             params->input_dims[KEYS] * ELEMENT_BYTES, t->partner * UNITS(OWN_DIM), UNITS(OWN_DIM));
    row.index = t->tile.token - s->queries.start + min32(row.query.token, t->tile.tokens - 1);
    row.position = first_position(&params->rules, s->queries.length, s->keys.length) + row.index;
    row.seen = visible_keys(&params->rules, row.position, s->keys.length);
    if (has(&params->modifiers, HAS_ALIBI) && row.query.exists)
        row.slope =
            number_of_head(&params->modifiers.alibi, s->sequence, t->tile.head + row.query.head);
    return row;
}

INLINE void modify_and_mask(const Task *t, const Row rows[2], float *scores, int column) {
    const DecodeParams *params = t->params;
    const Stretch *s = t->stretch;
    if (has(&params->modifiers, HAS_SOFTCAP))
        take_tanh(scores, params->modifiers.scale);
    int first = column + lane_column();
    if (has(&params->modifiers, HAS_ALIBI)) {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[i] =
                with_alibi(scores[i], first_factor(&params->modifiers), rows[side_of(i)].slope,
                           rows[side_of(i)].position - first - column_of(i));
    }
    apply_sign(scores, params->sign);
    const int begin[2] = {rows[0].seen.begin - first, rows[1].seen.begin - first};
    const int end[2] = {rows[0].seen.end - first, rows[1].seen.end - first};
    hide_outside(scores, -INFINITY, begin, end);
    if (meets_tree(&params->cache, s->queries.length, s->keys.length, column)) {
        UNROLLED_FOR (int side = 0; side < 2; side++)
            hide_by_tree(scores, side, &params->cache, s->sequence, rows[side].index,
                         s->queries.length, s->keys.length, column);
    }
}

/* The tensor cores round towards zero, so they get one block's terms only. */
INLINE void add_values(const Task *t, float *sums, const uint32_t *weights, uint32_t values) {
    float terms[SUMS] = {}, *to[] = {terms};
    add_sums(to, &weights, values + t->partner * TILE_BYTES(TILE_COLUMNS, UNITS(OWN_VALUES)),
             OWN_VALUES);
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] += terms[i];
}

INLINE void write_outputs(const Task *t, const Row rows[2], const Softmax *softmax,
                          const float *sums, float value_scale) {
    const DecodeOutputs *outputs = &t->params->outputs;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Query query = rows[side].query;
        float sink = -INFINITY, factor[2], lse[2];
        if (outputs->sinks.view.data && query.exists)
            sink = number_of_head(&outputs->sinks, 0, t->tile.head + query.head);
        softmax_finish(softmax, t->params->scale, sink, factor, lse);
        factor[side] *= value_scale;
        int first = t->partner * OWN_VALUES,
            columns = query.exists ? outputs->padded_dim - first : 0;
        char *out = row_of_query(&outputs->out.view, &t->tile, query);
        if (DTYPE_IS_FP32 || outputs->out.is_fp32)
            write_fp32_row((float *)out + first, columns, sums, OWN_VALUES, side, factor[side]);
        else
            write_rounded_row((uint16_t *)out + first, columns, sums, OWN_VALUES, side, factor);
        if (outputs->lse.data && query.exists && lane_column() == 0 && t->partner == 0)
            *(float *)row_of_query(&outputs->lse, &t->tile, query) = lse[side];
    }
}

/* For join.cu, which divides by the sum of the weights. */
INLINE void write_partial(const Task *t, const Row rows[2], const Softmax *softmax,
                          const float *sums, float value_scale) {
    const DecodeOutputs *outputs = &t->params->outputs;
    uint32_t index = 2 * blockIdx.x + (t->turn.index == 0 ? BEGUN : CONTINUED);
    Partial *partial = &outputs->partials[index];
    if (threadIdx.x == 0)
        partial->tile = t->tile, partial->index = t->turn.index, partial->count = t->turn.count;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        int row = row_of_side(side), first = t->partner * OWN_VALUES;
        float weight = quad_sum(softmax->sum[side]);
        if (lane_column() == 0 && t->partner == 0)
            partial->rows[row] = {softmax->reference[side] * t->params->scale, weight};
        write_fp32_row(row_of_partial(outputs, index, row) + first,
                       rows[side].query.exists ? outputs->padded_dim - first : 0, sums, OWN_VALUES,
                       side, value_scale);
    }
}

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void attend(const Task *t) {
    const DecodeParams *params = t->params;
    Ring ring = start_ring(t);
    uint32_t queries[UNITS(OWN_DIM) / 4];
    const Row rows[2] = {find_row(t, 0, queries), find_row(t, 1, queries)};
    float key_scale = scale_of(&params->cache, KEYS, t->stretch->sequence, t->kv_head);
    float value_scale = scale_of(&params->cache, VALUES, t->stretch->sequence, t->kv_head);
    float sums[SUMS] = {};
    Softmax softmax = softmax_start();
    for (int column = t->turn.keys.begin; column < t->turn.keys.end; column += TILE_COLUMNS) {
        float scores[1][TILE_COLUMNS / 2] = {};
        uint32_t weights[WEIGHT_WORDS], block = next_block(t, &ring);
        add_dots(scores, 0, queries, block, t->partner * OWN_DIM, OWN_DIM);
        if (PARTNERS > 1)
            add_partners(scores[0], TILE_COLUMNS / 2, t->shared->dots, t->partner);
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[0][i] *= key_scale;
        modify_and_mask(t, rows, scores[0], column);
        softmax_step(&softmax, scores[0], params->cache.invariant, params->scale_log2, weights,
                     sums);
        add_values(t, sums, weights, params->v_is_k ? block : next_block(t, &ring));
    }
    if (t->turn.count == 1)
        write_outputs(t, rows, &softmax, sums, value_scale);
    else
        write_partial(t, rows, &softmax, sums, value_scale);
}

/* A stretch's tiles go token by token, and within that team by team. */
INLINE void place_tile(Task *t) {
    const DecodeParams *params = t->params;
    const Span *queries = &t->stretch->queries;
    uint32_t token = t->turn.tile / params->teams_of_token * params->tokens_in_tile;
    uint32_t team = params->outputs.team;
    uint32_t of_token = t->turn.tile % params->teams_of_token * team + blockIdx.x % team;
    int head = of_token % params->tiles_of_group * DECODE_ROWS;
    t->kv_head = of_token / params->tiles_of_group;
    t->tile =
        DecodeTile{queries->batch, (int)(queries->start + token),
                   min32(queries->length - token, params->tokens_in_tile),
                   t->kv_head * params->group + head, min32(params->group - head, DECODE_ROWS)};
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(const __grid_constant__ DecodeParams params) {
    extern __shared__ __align__(128) char memory[];
    uint32_t index = blockIdx.x / params.outputs.team, shares = gridDim.x / params.outputs.team;
    let_next_kernel_start();
    await_previous_kernel();
    if (threadIdx.x == 0)
        params.outputs.partials[2 * blockIdx.x].count =
            params.outputs.partials[2 * blockIdx.x + 1].count = 0;
    Share share = find_share(&params, index, shares);
    for (; share.start < share.end; share.sequence++) {
        Stretch stretch = stretch_of(&params, share.sequence);
        Task task = {&params, (Shared *)memory, &stretch};
        task.partner = PARTNERS > 1 ? uniform(threadIdx.x / 32) : 0;
        uint64_t past = share.start + length_of(stretch);
        if (past > share.begin && stretch.tiles > 0) {
            uint32_t tile =
                share.begin > share.start ? (share.begin - share.start) / stretch.length : 0;
            for (;
                 tile < stretch.tiles && share.start + (uint64_t)tile * stretch.length < share.end;
                 tile++) {
                task.turn = turn_of(&share, &stretch, tile, params.cache.invariant);
                place_tile(&task);
                if (task.turn.count > 0)
                    attend(&task);
            }
        }
        share.start = past;
    }
}
