/* The forward pass for a few queries over a KV cache, which takes as long as reading the cache
 * does.
 *
 * A thread block is one warp, or a few partners for the widest heads. Its 16 rows are query heads
 * that share a KV head, for one token or several. It streams keys and values through a ring of its
 * own, so that nothing but memory makes it wait. decode_task.cuh has the frame around it. */
#undef PART
#define PART FORWARD

#include "cuda/kernels/decode_task.cuh"
#include "cuda/kernels/sm80/cache.cuh"
#include "cuda/kernels/sm80/products.cuh"

static_assert(TILE_ROWS == 16 && STRIPS == 1 && HELD == 1, "not provided for");
#define OWN_DIM (QK_DIM / PARTNERS)
#define STAGE_BYTES TILE_BYTES(TILE_COLUMNS, UNITS(QK_DIM))

typedef struct Shared {
    char stages[STAGES][STAGE_BYTES];              /* each holds a block of keys or one of values */
    float4 dots[PARTNERS * TILE_COLUMNS / 8 * 32]; /* only with partners; see add_partners */
} Shared;

extern __shared__ __align__(128) Shared shared[];

/* ---- The ring -------------------------------------------------------------------------------- */

/* The same whatever else the tile holds, for the sake of the invariant mode. */
INLINE int first_column(const DecodeParams *, Span, Range seen) {
    return (uint32_t)seen.begin / TILE_COLUMNS * TILE_COLUMNS;
}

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
        load_cached(shared_address(shared->stages[ring->filled]), &params->cache,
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
    uint32_t block = shared_address(shared->stages[ring->used]);
    ring->used = ring->used == STAGES - 1 ? 0 : ring->used + 1;
    AWAIT_ALL_GROUPS_BUT(STAGES - 2);
    if (is_fp8(&t->params->cache))
        widen_block(block);
    __syncthreads();
    load_ahead(t, ring);
    return block;
}

/* ---- The arithmetic -------------------------------------------------------------------------- */

/* The tensor cores round towards zero, so they get one block's terms only. */
INLINE void add_values(const Task *t, float *sums, const uint32_t *weights, uint32_t values) {
    float terms[SUMS] = {}, *to[] = {terms};
    values += t->partner * TILE_BYTES(TILE_COLUMNS, UNITS(OWN_VALUES));
    add_sums(to, &weights, values, OWN_VALUES);
    if (DTYPE_IS_FP32)
        add_last_bits(terms, weights, values, OWN_VALUES);
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] += terms[i];
}

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void attend(Task *t) {
    const DecodeParams *params = t->params;
    Ring ring = start_ring(t);
    uint32_t queries[UNITS(OWN_DIM) / 4];
    const Row rows[2] = {find_row(t, 0), find_row(t, 1)};
    UNROLLED_FOR (int side = 0; side < 2; side++)
        hold_row(queries, side, row_of_query(&params->q, &t->tile, rows[side].query),
                 rows[side].query.exists, params->input_dims[KEYS] * ELEMENT_BYTES,
                 t->partner * UNITS(OWN_DIM), UNITS(OWN_DIM));
    float key_scale = scale_of(&params->cache, KEYS, t->stretch->sequence, t->kv_head);
    float value_scale = scale_of(&params->cache, VALUES, t->stretch->sequence, t->kv_head);
    float sums[SUMS] = {};
    Softmax softmax = softmax_start();
    for (int column = t->turn.keys.begin; column < t->turn.keys.end; column += TILE_COLUMNS) {
        float scores[1][TILE_COLUMNS / 2] = {};
        uint32_t weights[WEIGHT_WORDS], block = next_block(t, &ring);
        add_dots(scores, 0, queries, block, t->partner * OWN_DIM, OWN_DIM);
        if (PARTNERS > 1)
            add_partners(scores[0], TILE_COLUMNS / 2, shared->dots, t->partner);
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[0][i] *= key_scale;
        modify_and_mask(t, rows, scores[0], column);
        softmax_step(&softmax, scores[0], params->cache.invariant, params->scale_log2, weights,
                     sums);
        add_values(t, sums, weights, params->v_is_k ? block : next_block(t, &ring));
    }
    write_results(t, rows, &softmax, sums, value_scale);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(const __grid_constant__ DecodeParams params) {
    Task task = {&params, PARTNERS > 1 ? uniform(threadIdx.x / 32) : 0};
    work_through_share(&task);
}
