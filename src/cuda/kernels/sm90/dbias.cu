/* The gradient of the bias on Hopper; dbias.cuh has the method. */
#define FEATURES (BIASED | BIASED32)

#include "cuda/kernels/dbias_store.cuh"
#include "cuda/kernels/sm90/dbias_steps.cuh"
#include "cuda/ptx/wgmma.cuh"

typedef struct Consumer {
    const DbiasParams *params;
    Shared *shared;
    Uses uses;
    int row; /* the warp's first, in the tile */
} Consumer;

INLINE void multiply_slice(Consumer *c, float *dots, bool add) {
    Ring ring = RING(c->shared->slice_mbarriers);
    uint32_t pair = shared_address(c->shared->slices[c->uses.slices % SLICE_STAGES]);
    uint32_t rows = wgmma_descriptor(pair + c->row / GROUP_ROWS * GROUP_ROWS * BOX_ROW_BYTES, 16);
    uint32_t columns = wgmma_descriptor(pair + SLICE_BYTES, 16);
    await_full(ring, c->uses.slices);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < BOX_COLUMNS; k += 16)
        WGMMA_FROM_SHARED(TILE_COLUMNS, dots, wgmma_advance(rows, 2 * k),
                          wgmma_advance(columns, 2 * k), 0, k > 0 || add);
    wgmma_commit();
    await_products(0);
    pin_floats(dots, FLOATS);
    release_as_warp(ring, c->uses.slices++);
}

/* dots [64, TILE_COLUMNS] = Q K^T, or dout V^T. */
INLINE void multiply(Consumer *c, float *dots, int which) {
    forget_floats(dots, FLOATS);
    multiply_slice(c, dots, false);
    ROLLED_FOR (int slice = 1; slice < slices_of(c->params, which); slice++)
        multiply_slice(c, dots, true);
}

INLINE void take_step(Consumer *c, const Step *step, float *sums) {
    float weights[FLOATS], dweights[FLOATS];
    Fetched fetched;
    fetch_for_step(&fetched, c->params, step, c->row);
    multiply(c, weights, FOR_SCORES);
    if (has(&c->params->modifiers, HAS_TMA_BIAS))
        await_full(RING(c->shared->bias_mbarriers), c->uses.biases);
    find_weights(weights, &fetched, c->params, step, c->row,
                 shared_address(c->shared->bias[c->row / GROUP_ROWS]));
    multiply(c, dweights, FOR_DWEIGHTS);
    add_dscores(sums, weights, dweights, &fetched, c->params, step, c->row);
}

INLINE void consume(Consumer *c) {
    Ring orders = RING(c->shared->order_mbarriers);
    for (;;) {
        float sums[FLOATS] = {};
        const Order *order;
        int kind, steps = 0;
        for (;; steps++) {
            await_full(orders, c->uses.orders);
            order = &c->shared->orders[c->uses.orders % ORDER_STAGES];
            kind = uniform(order->kind);
            if (kind != STEP)
                break;
            take_step(c, &order->step, sums);
            __syncwarp();
            release_as_warp(orders, c->uses.orders++);
        }
        if (kind == STOP)
            return;
        if (steps > 0 && has(&c->params->modifiers, HAS_TMA_BIAS))
            release_as_warp(RING(c->shared->bias_mbarriers), c->uses.biases++);
        store_sums(c->params, &order->step.info, sums, c->shared->sums, c->row);
        __syncwarp();
        release_as_warp(orders, c->uses.orders++);
    }
}

extern "C" __global__ void __launch_bounds__(SM90_DBIAS_THREADS, 1)
    KERNEL(const __grid_constant__ Sm90DbiasParams params) {
    extern __shared__ __align__(1024) char memory[];
    Shared *shared = (Shared *)memory;
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        ring_init(RING(shared->slice_mbarriers), 1, GROUPS * GROUP_ARRIVALS);
        ring_init(RING(shared->order_mbarriers), 1, GROUPS * GROUP_ARRIVALS);
        ring_init(RING(shared->bias_mbarriers), GROUPS, GROUPS * GROUP_ARRIVALS);
        fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp >= 4) {
        TAKE_REGISTERS(232);
        Consumer consumer = {&params.common, shared, {}, (warp - 4) * 16};
        consume(&consumer);
    } else {
        GIVE_UP_REGISTERS(40);
        if (warp == 0)
            order_tiles(&params, shared);
    }
}
