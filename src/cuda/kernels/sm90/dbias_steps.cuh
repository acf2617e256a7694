/* The producer of the kernel for the bias's gradient, and the memory that it shares. */
#ifndef CATTN_CUDA_KERNELS_SM90_DBIAS_STEPS_CUH
#define CATTN_CUDA_KERNELS_SM90_DBIAS_STEPS_CUH

#include "cuda/kernels/sm90/modify.cuh"
#include "cuda/kernels/sm90/ring.cuh"
#include "cuda/kernels/verdicts.cuh"

#define SLICE_BYTES TILE_BYTES(DBIAS_TILE, BOX_COLUMNS)
#define SLICE_STAGES 4
#define ORDER_STAGES 4
#define STEPS_AT_ONCE 16

enum { SEQUENCE_AXIS, QUERY_AXIS, HEAD_AXIS, KEY_AXIS };

/* A step adds one tile of dscores to the sums. A store writes them to the tile of dbias at the
 * note's site and column. */
enum { STEP, STORE, STOP };

typedef struct Order {
    Note note;
    int32_t kind;
    Span queries, keys;
    bool meets_edge; /* of what the rules of visibility allow */
} Order;

typedef struct Shared {
    /* 64 columns of a tile of Q and of K, or of dout and of V. So any head dimension fits. */
    char slices[SLICE_STAGES][2][SLICE_BYTES];
    char bias[GROUPS][BIAS_BYTES];
    float sums[DBIAS_TILE][DBIAS_TILE];
    Order orders[ORDER_STAGES];
    Order drafts[STEPS_AT_ONCE]; /* which the producer has no registers for */
    int32_t corner[4];           /* likewise: where its tile of dbias starts */
    Gate slice_gates[SLICE_STAGES], order_gates[ORDER_STAGES], bias_gates[1];
} Shared;

static_assert(sizeof(Shared) <= SM90_SHARED_BYTES, "the tiles do not fit");

/* How often each ring has been used. */
typedef struct Uses {
    uint32_t slices, orders, biases;
} Uses;

INLINE bool is_broadcast(const DbiasParams *params, int axis) {
    return params->shape[axis] == 1;
}

INLINE int slices_of(const DbiasParams *params, int which) {
    return CEIL_DIV(params->input_dims[which], BOX_COLUMNS);
}

/* A tile of dbias has one step for each sequence, head, tile of queries and tile of
 * keys that it is broadcast over. False if the step adds nothing. */
INLINE bool find_step(const DbiasParams *params, const Shared *shared, uint32_t index,
                      Order *step) {
    int32_t at[4];
    UNROLLED_FOR (int axis = 3; axis >= 0; axis--) {
        int32_t unit = axis == QUERY_AXIS || axis == KEY_AXIS ? DBIAS_TILE : 1;
        at[axis] = shared->corner[axis] + index % params->steps[axis] * unit;
        index /= params->steps[axis];
    }
    step->kind = STEP;
    step->queries = sequence_span(&params->queries, at[SEQUENCE_AXIS]);
    step->keys = sequence_span(&params->keys, at[SEQUENCE_AXIS]);
    Grid grid = grid_of(PART, &params->rules, step->queries.length, step->keys.length);
    int32_t row = at[QUERY_AXIS], column = at[KEY_AXIS];
    int32_t rows = min32(step->queries.length - row, DBIAS_TILE);
    if (rows <= 0)
        return false;
    TileKeys seen = keys_of_tile(&params->rules, grid.origin + row, rows, grid.columns);
    if (max32(column, seen.some.begin) >= min32(column + DBIAS_TILE, seen.some.end))
        return false;
    step->meets_edge =
        rows < DBIAS_TILE || column < seen.all.begin || column + DBIAS_TILE > seen.all.end;

    Note *note = &step->note;
    note->site = Site{at[SEQUENCE_AXIS], at[HEAD_AXIS], row, step->queries.length, grid};
    note->column = column;
    note->verdicts = judge_block(&params->modifiers, &note->site, 1, column);
    complete_note(&params->modifiers, note);
    return note->verdicts != ALL_HIDDEN;
}

INLINE void give_order(Shared *shared, const Order *order, uint32_t use) {
    await_free(RING(shared->order_gates), use);
    shared->orders[use % ORDER_STAGES] = *order;
    barrier_arrive(full_barrier(RING(shared->order_gates), use));
}

INLINE void load_slices(const DbiasParams *params, Shared *shared, const Order *step, int which,
                        uint32_t use) {
    const Site *site = &step->note.site;
    Rows queries = {step->queries.batch, step->queries.start + site->row, site->head,
                    min32(site->rows - site->row, DBIAS_TILE)};
    Rows keys = {step->keys.batch, step->keys.start + step->note.column, site->head / params->group,
                 min32(site->grid.columns - step->note.column, DBIAS_TILE)};
    ROLLED_FOR (int slice = 0; slice < slices_of(params, which); slice++, use++) {
        uint32_t to = shared_address(shared->slices[use % SLICE_STAGES]);
        uint32_t full = full_barrier(RING(shared->slice_gates), use);
        await_free(RING(shared->slice_gates), use);
        barrier_arrive_expecting(full, 2 * SLICE_BYTES);
        tma_load(to, &params->of_queries[which],
                 corner_of(queries, DBIAS_TILE, slice * BOX_COLUMNS), full);
        tma_load(to + SLICE_BYTES, &params->of_keys[which],
                 corner_of(keys, DBIAS_TILE, slice * BOX_COLUMNS), full);
    }
}

/* All the steps of a tile add the same bias. */
INLINE void load_tile_of_bias(const DbiasParams *params, Shared *shared, uint32_t use) {
    const int32_t *corner = shared->corner;
    int queries =
        is_broadcast(params, QUERY_AXIS) ? params->queries.tokens : params->shape[QUERY_AXIS];
    await_free(RING(shared->bias_gates), use);
    ROLLED_FOR (int group = 0; group < GROUPS; group++)
        load_bias(shared_address(shared->bias[group]), &params->bias, &params->blank,
                  corner[SEQUENCE_AXIS], corner[HEAD_AXIS], corner[QUERY_AXIS] + group * GROUP_ROWS,
                  corner[KEY_AXIS], queries, params->shape[KEY_AXIS],
                  full_barrier(RING(shared->bias_gates), use));
}

INLINE void order_step(const DbiasParams *params, Shared *shared, const Order *step, bool with_bias,
                       Uses *uses) {
    if (lane_index() == 0) {
        give_order(shared, step, uses->orders);
        load_slices(params, shared, step, 0, uses->slices);
        if (with_bias)
            load_tile_of_bias(params, shared, uses->biases);
        load_slices(params, shared, step, 1, uses->slices + slices_of(params, 0));
    }
    __syncwarp();
    uses->orders++;
    uses->slices += slices_of(params, 0) + slices_of(params, 1);
    uses->biases += with_bias;
}

/* The lanes work out one step each, and those that add something are then ordered in turn. */
INLINE void order_steps(const DbiasParams *params, Shared *shared, uint32_t split, Uses *uses) {
    uint32_t steps = params->steps[0] * params->steps[1] * params->steps[2] * params->steps[3];
    uint32_t share = CEIL_DIV(steps, params->splits), end = min(steps, (split + 1) * share);
    bool needs_bias = has(&params->modifiers, HAS_MAPPED_BIAS);
    ROLLED_FOR (uint32_t first = split * share; first < end; first += STEPS_AT_ONCE) {
        int lane = lane_index();
        bool adds = lane < STEPS_AT_ONCE && first + lane < end &&
                    find_step(params, shared, first + lane, &shared->drafts[lane]);
        __syncwarp();
        ROLLED_FOR (uint32_t lanes = __ballot_sync(ALL_LANES, adds); lanes; lanes &= lanes - 1) {
            order_step(params, shared, &shared->drafts[__ffs(lanes) - 1], needs_bias, uses);
            needs_bias = false;
        }
    }
}

/* A STORE, to this place along the output's first axis, or a STOP. */
INLINE void order_end(Shared *shared, int kind, int32_t place, Uses *uses) {
    if (lane_index() == 0) {
        const int32_t *corner = shared->corner;
        Order *order = &shared->drafts[0];
        order->kind = kind;
        order->note.site = Site{place, corner[HEAD_AXIS], corner[QUERY_AXIS]};
        order->note.column = corner[KEY_AXIS];
        give_order(shared, order, uses->orders);
    }
    __syncwarp();
    uses->orders++;
}

/* Tiles go head by head, so that those in flight share their queries and keys in the cache. */
INLINE void order_tiles(const DbiasParams *params, Shared *shared) {
    uint32_t down = CEIL_DIV(params->shape[QUERY_AXIS], DBIAS_TILE);
    uint32_t across = CEIL_DIV(params->shape[KEY_AXIS], DBIAS_TILE);
    uint32_t heads = params->shape[HEAD_AXIS], sequences = params->shape[SEQUENCE_AXIS];
    Uses uses = {};
    ROLLED_FOR (uint32_t tile = blockIdx.x; tile < params->tiles * params->splits;
                tile += gridDim.x) {
        uint32_t place = tile / across / down / heads;
        if (lane_index() == 0) {
            shared->corner[KEY_AXIS] = tile % across * DBIAS_TILE;
            shared->corner[QUERY_AXIS] = tile / across % down * DBIAS_TILE;
            shared->corner[HEAD_AXIS] = tile / across / down % heads;
            shared->corner[SEQUENCE_AXIS] = place % sequences;
        }
        __syncwarp();
        order_steps(params, shared, place / sequences, &uses);
        __syncwarp();
        order_end(shared, STORE, place, &uses);
    }
    order_end(shared, STOP, 0, &uses);
}

#endif
