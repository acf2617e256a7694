/* The producer of the kernel for the bias's gradient, and the memory that it shares. */
#ifndef CATTN_CUDA_KERNELS_SM90_DBIAS_STEPS_CUH
#define CATTN_CUDA_KERNELS_SM90_DBIAS_STEPS_CUH

#include "cuda/kernels/dbias.cuh"
#include "cuda/kernels/load/tma_bias.cuh"
#include "cuda/kernels/sm90/ring.cuh"

#define SLICE_STAGES 3
#define ORDER_STAGES 4
#define STEPS_AT_ONCE 16

/* A step adds one tile of dscores to the sums. A store writes them to the tile of dbias at the
 * block info's site and column. */
enum { STEP, STORE, STOP };

typedef struct Order {
    Step step;
    int32_t kind;
} Order;

typedef struct Shared {
    char slices[SLICE_STAGES][2][SLICE_BYTES];
    char bias[GROUPS][BIAS_BYTES];
    Staging sums;
    Order orders[ORDER_STAGES];
    Step next_steps[STEPS_AT_ONCE]; /* which the producer has no registers for */
    int32_t corner[4];              /* likewise: where its tile of dbias starts */
    Mbarriers slice_mbarriers[SLICE_STAGES], order_mbarriers[ORDER_STAGES], bias_mbarriers[1];
} Shared;

static_assert(sizeof(Shared) <= SM90_SHARED_BYTES, "the tiles do not fit");

/* How often each ring has been used. */
typedef struct Uses {
    uint32_t slices, orders, biases;
} Uses;

INLINE void give_order(Shared *shared, int kind, const Step *step, uint32_t use) {
    await_free(RING(shared->order_mbarriers), use);
    shared->orders[use % ORDER_STAGES].step = *step;
    shared->orders[use % ORDER_STAGES].kind = kind;
    barrier_arrive(full_barrier(RING(shared->order_mbarriers), use));
}

INLINE void load_slices(const Sm90DbiasParams *params, Shared *shared, const Step *step, int which,
                        uint32_t use) {
    const Site *site = &step->info.site;
    Rows queries = {step->queries.batch, step->queries.start + site->row, site->head,
                    min32(site->rows - site->row, DBIAS_TILE)};
    Rows keys = {step->keys.batch, step->keys.start + step->info.column,
                 site->head / params->common.group,
                 min32(site->grid.columns - step->info.column, DBIAS_TILE)};
    ROLLED_FOR (int slice = 0; slice < slices_of(&params->common, which); slice++, use++) {
        uint32_t to = shared_address(shared->slices[use % SLICE_STAGES]);
        uint32_t full = full_barrier(RING(shared->slice_mbarriers), use);
        await_free(RING(shared->slice_mbarriers), use);
        barrier_arrive_expecting(full, 2 * SLICE_BYTES);
        tma_load(to, &params->of_queries[which],
                 corner_of(queries, DBIAS_TILE, slice * BOX_COLUMNS), full);
        tma_load(to + SLICE_BYTES, &params->of_keys[which],
                 corner_of(keys, DBIAS_TILE, slice * BOX_COLUMNS), full);
    }
}

/* All the steps of a tile add the same bias. */
INLINE void load_tile_of_bias(const Sm90DbiasParams *params, Shared *shared, uint32_t use) {
    const int32_t *corner = shared->corner;
    int queries = is_broadcast(&params->common, QUERY_AXIS) ? params->common.queries.tokens
                                                            : params->common.shape[QUERY_AXIS];
    await_free(RING(shared->bias_mbarriers), use);
    ROLLED_FOR (int group = 0; group < GROUPS; group++)
        load_bias(shared_address(shared->bias[group]), &params->bias, &params->blank,
                  &params->common.modifiers, NULL, corner[SEQUENCE_AXIS], corner[HEAD_AXIS],
                  corner[QUERY_AXIS] + group * GROUP_ROWS, corner[KEY_AXIS], queries,
                  params->common.shape[KEY_AXIS], full_barrier(RING(shared->bias_mbarriers), use));
}

INLINE void order_step(const Sm90DbiasParams *params, Shared *shared, const Step *step,
                       bool with_bias, Uses *uses) {
    if (lane_index() == 0) {
        give_order(shared, STEP, step, uses->orders);
        load_slices(params, shared, step, 0, uses->slices);
        if (with_bias)
            load_tile_of_bias(params, shared, uses->biases);
        load_slices(params, shared, step, 1, uses->slices + slices_of(&params->common, 0));
    }
    __syncwarp();
    uses->orders++;
    uses->slices += slices_of(&params->common, 0) + slices_of(&params->common, 1);
    uses->biases += with_bias;
}

/* The lanes work out one step each, and those that add something are then ordered in turn. */
INLINE void order_steps(const Sm90DbiasParams *params, Shared *shared, uint32_t split, Uses *uses) {
    Range steps = steps_of_split(&params->common, split);
    bool needs_bias = has(&params->common.modifiers, HAS_TMA_BIAS);
    ROLLED_FOR (uint32_t first = steps.begin; first < steps.end; first += STEPS_AT_ONCE) {
        int lane = lane_index();
        bool adds =
            lane < STEPS_AT_ONCE && first + lane < steps.end &&
            find_step(&params->common, shared->corner, first + lane, &shared->next_steps[lane]);
        __syncwarp();
        ROLLED_FOR (uint32_t lanes = __ballot_sync(ALL_LANES, adds); lanes; lanes &= lanes - 1) {
            order_step(params, shared, &shared->next_steps[__ffs(lanes) - 1], needs_bias, uses);
            needs_bias = false;
        }
    }
}

/* A STORE, to this place along the output's first axis, or a STOP. */
INLINE void order_end(Shared *shared, int kind, int32_t place, Uses *uses) {
    if (lane_index() == 0) {
        const int32_t *corner = shared->corner;
        Step *step = &shared->next_steps[0];
        step->info.site = Site{place, corner[HEAD_AXIS], corner[QUERY_AXIS]};
        step->info.column = corner[KEY_AXIS];
        give_order(shared, kind, step, uses->orders);
    }
    __syncwarp();
    uses->orders++;
}

INLINE void order_tiles(const Sm90DbiasParams *params, Shared *shared) {
    Uses uses = {};
    ROLLED_FOR (uint32_t tile = blockIdx.x; tile < params->common.tiles * params->common.splits;
                tile += gridDim.x) {
        uint32_t place = place_of_tile(&params->common, tile);
        if (lane_index() == 0)
            find_corner(&params->common, tile, shared->corner);
        __syncwarp();
        order_steps(params, shared, place / params->common.shape[SEQUENCE_AXIS], &uses);
        __syncwarp();
        order_end(shared, STORE, place, &uses);
    }
    order_end(shared, STOP, 0, &uses);
}

#endif
