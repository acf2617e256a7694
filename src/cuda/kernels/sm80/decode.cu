/* The forward pass for a few queries over a KV cache, which takes as long as reading the cache
 * does.
 *
 * A thread block is one warp, or a few partners for the widest heads. Its 16 rows are query heads
 * that share a KV head, for one token or several. It streams keys and values through a ring of its
 * own, so that nothing but memory makes it wait. decode/task.cuh has the frame around it. */
#undef PART
#define PART FORWARD
#define IS_DECODE 1

#include "cuda/kernels/decode/task.cuh"
#include "cuda/kernels/sm80/products.cuh"
#include "cuda/kernels/storage/fp8_rows.cuh"

static_assert(TILE_ROWS == 16 && STRIPS == 1 && HELD == 1, "not provided for");
static_assert(THREADS * BLOCKS <= 256, "the registers do not suffice");
#define OWN_DIM (QK_DIM / PARTNERS)
#define STAGE_BYTES TILE_BYTES(TILE_COLUMNS, UNITS(QK_DIM))

typedef struct Shared {
    char stages[STAGES][STAGE_BYTES];              /* each holds a block of keys or one of values */
    float scales[STAGES][TILE_COLUMNS];            /* of their rows, if the cache has blocks */
    float4 dots[PARTNERS * TILE_COLUMNS / 8 * 32]; /* only with partners; see add_partners */
} Shared;

extern __shared__ __align__(128) Shared shared[];

/* ---- The ring -------------------------------------------------------------------------------- */

/* The same whatever else the tile holds, for the sake of the invariant mode. */
INLINE int first_column(const DecodeParams *, Span, Range seen) {
    return (uint32_t)seen.begin / TILE_COLUMNS * TILE_COLUMNS;
}

/* Loads in flight. More would only wait in the memory system's queues, which serve some
 * multiprocessors much better than others, and the last to finish sets the time. */
#define LOADS_AHEAD 2
#define FP8_LOADS_AHEAD 3 /* of FP8 */
static_assert(FP8_LOADS_AHEAD < STAGES, "one stage is in use");

typedef struct Ring {
    Storage storage;
    uint32_t stages; /* their address */
    int column;      /* of the next load */
    Slot slot;
    uint32_t filled, used; /* blocks so far */
} Ring;

INLINE int loads_of(const Ring *ring) {
    return ring->storage == UNQUANTIZED ? LOADS_AHEAD : FP8_LOADS_AHEAD;
}

INLINE uint32_t stage_of(const Ring *ring, uint32_t block) {
    return ring->stages + block % STAGES * STAGE_BYTES;
}

INLINE float *scales_of(uint32_t block) {
    return shared->scales[block % STAGES];
}

INLINE void look_ahead(const Task *t, Ring *ring) {
    const Stretch *s = &t->stretch;
    ring->slot = look_up_rows(&t->params->cache, s->sequence, s->keys, ring->column,
                              Range{s->seen.begin, t->split.keys.end});
}

/* Even loads bring keys, and odd ones values, unless the keys hold those. */
INLINE void load_ahead(const Task *t, Ring *ring, bool is_odd) {
    const DecodeParams *params = t->params;
    int which = is_odd && !params->v_is_k ? VALUES : KEYS;
    if (ring->column < t->split.keys.end) {
        load_cached(stage_of(ring, ring->filled), &params->cache, ring->storage,
                    &params->streamed[which], t->kv_head, params->input_dims[which], ring->slot,
                    true);
        load_block_scales(scales_of(ring->filled), &params->cache, ring->storage, which, t->kv_head,
                          ring->slot);
    }
    commit_copies();
    ring->filled++;
    if (which == VALUES || params->v_is_k) {
        ring->column += TILE_COLUMNS;
        look_ahead(t, ring);
    }
}

/* The queries pass through the last stage, which is not needed yet. */
INLINE Ring start_ring(const Task *t, Storage storage) {
    const DecodeParams *params = t->params;
    Ring ring = {storage, (uint32_t)uniform(shared_address(shared->stages)), t->split.keys.begin};
    look_ahead(t, &ring);
    Query query = query_of_row(&params->outputs.partials, &t->tile, row_to_find());
    __syncthreads();
    load_found_rows(stage_of(&ring, STAGES - 1), row_of_query(&params->q, &t->tile, query),
                    query.exists, params->input_dims[KEYS] * ELEMENT_BYTES, false, false);
    commit_copies();
    ROLLED_FOR (int load = 0; load < loads_of(&ring); load++)
        load_ahead(t, &ring, load % 2);
    return ring;
}

INLINE void hold_queries(const Task *t, const Ring *ring, uint32_t *queries) {
    AWAIT_ALL_GROUPS_BUT(LOADS_AHEAD);
    __syncthreads();
    UNROLLED_FOR (int unit = 0; unit < UNITS(OWN_DIM); unit += 16)
        load_matrix(queries + unit / 4,
                    stage_of(ring, STAGES - 1) +
                        matrix_offset(TILE_COLUMNS, 0, t->partner * UNITS(OWN_DIM) + unit));
}

/* Gives the next block, and starts to load the one that is loads_of(ring) further on. */
INLINE uint32_t next_block(const Task *t, Ring *ring, int which) {
    uint32_t block = stage_of(ring, ring->used);
    if (ring->storage != UNQUANTIZED) {
        AWAIT_ALL_GROUPS_BUT(FP8_LOADS_AHEAD - 1);
        dequantize_block(block, &t->params->cache, ring->storage, which, scales_of(ring->used));
    } else {
        AWAIT_ALL_GROUPS_BUT(LOADS_AHEAD - 1);
    }
    __syncthreads();
    ring->used++;
    load_ahead(t, ring, ((which == VALUES) + loads_of(ring)) % 2);
    return block;
}

/* ---- The arithmetic -------------------------------------------------------------------------- */

INLINE void add_values(const Task *t, float *sums, const uint32_t *weights, uint32_t values) {
    values += t->partner * TILE_BYTES(TILE_COLUMNS, UNITS(OWN_VALUES));
    if (DTYPE_IS_FP32)
        add_last_bits(sums, weights, values, OWN_VALUES);
    add_sums(&sums, &weights, values, OWN_VALUES);
}

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void sum_up(const Task *t, Storage storage, Row rows[2], Sums *sums) {
    const DecodeParams *params = t->params;
    Ring ring = start_ring(t, storage);
    rows[0] = find_row(t, 0), rows[1] = find_row(t, 1);
    const Range plain = plain_keys(t);
    float key_scale =
        scale_of_sequence(&params->cache, storage, KEYS, t->stretch.sequence, t->kv_head);
    *sums = start_sums(t);
    uint32_t queries[UNITS(OWN_DIM) / 4];
    hold_queries(t, &ring, queries);
    for (int column = t->split.keys.begin; column < t->split.keys.end; column += TILE_COLUMNS) {
        make_room(t, sums, column);
        float scores[1][TILE_COLUMNS / 2] = {};
        uint32_t weights[WEIGHT_WORDS], block = next_block(t, &ring, KEYS);
        add_dots(scores, 0, queries, block, t->partner * OWN_DIM, OWN_DIM);
        if (PARTNERS > 1)
            add_partners(scores[0], TILE_COLUMNS / 2, shared->dots, t->partner);
        scale_scores(scores[0], &params->cache, storage, key_scale, scales_of(ring.used - 1));
        if (reaches_outside(plain, column))
            modify_and_mask(t, rows, scores[0], column);
        bool always_rescales = params->cache.invariant || has(&params->modifiers, HAS_ROW_MAX);
        softmax_step(&sums->softmax, scores[0], always_rescales, params->scale_log2, weights,
                     sums->values);
        add_values(t, sums->values, weights, params->v_is_k ? block : next_block(t, &ring, VALUES));
    }
}

/* Too few warps run to hide the cost of branches, so each kind of storage has its own loop. */
INLINE void attend(Task *t) {
    const Cache *cache = &t->params->cache;
    const Storage storage = storage_of(cache);
    float value_scale = scale_of_sequence(cache, storage, VALUES, t->stretch.sequence, t->kv_head);
    Row rows[2];
    Sums sums;
    if (storage == UNQUANTIZED)
        sum_up(t, UNQUANTIZED, rows, &sums);
    else if (storage == FP8_SCALED)
        sum_up(t, FP8_SCALED, rows, &sums);
    else
        sum_up(t, FP8_BLOCK_SCALED, rows, &sums);
    write_results(t, rows, &sums, value_scale);
}

/* The rest of the registers let the combining kernel start early. */
extern "C" __global__ void __maxnreg__(192) KERNEL(const __grid_constant__ DecodeParams params) {
    Task task = {&params, PARTNERS > 1 ? uniform(threadIdx.x / 32) : 0};
    static_assert(sizeof shared->stages >= 2 * sizeof(Snapshot), "a snapshot does not fit");
    work_through_segment(&task, shared->stages);
}
