/* The gradient of the bias, which is dscore = weight * (dout.v - delta).
 *
 * The other kernels of the backward pass keep a sum for each query or key. This one keeps a tile of
 * dbias, and goes through all that the tile is broadcast over. That costs two more products, but
 * needs no atomics, and adds up in a fixed order. */
#define PART BACKWARD_DQ /* rows are queries */
#define FEATURES BIASED
#define TILE_ROWS DBIAS_TILE
#define TILE_COLUMNS 128

#include "cuda/kernels/dropout.cuh"
#include "cuda/kernels/mask.cuh"
#include "cuda/kernels/mask_bits.cuh"
#include "cuda/kernels/sm90/dbias_steps.cuh"
#include "cuda/ptx/wgmma.cuh"

static_assert(TILE_COLUMNS == DBIAS_TILE, "a product needs its size as a literal");
#define FLOATS (TILE_COLUMNS / 2) /* of a thread, in a tile */

typedef struct Consumer {
    const DbiasParams *params;
    Shared *shared;
    Uses uses;
    int row; /* the warp's first, in the tile */
} Consumer;

INLINE void multiply_slice(Consumer *c, float *dots, bool add) {
    Ring ring = RING(c->shared->slice_gates);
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

/* LSE_LOG2 or DELTA of this lane's two rows. */
INLINE float2 load_prepared(const Consumer *c, const Order *step, int which) {
    const View *prepared = &c->params->prepared;
    int row = step->note.site.row + c->row + row_of_side(0), rows = step->queries.length;
    const float *from = (const float *)(view_row(prepared, step->queries.batch,
                                                 step->queries.start + row, step->note.site.head) +
                                        which * prepared->dim_stride);
    return make_float2(row < rows ? from[0] : 0, row + 8 < rows ? from[8] : 0);
}

INLINE void find_weights(Consumer *c, const Order *step, float *weights) {
    const Modifiers *modifiers = &c->params->modifiers;
    const Note *note = &step->note;
    int group = c->row / GROUP_ROWS, row = note->site.row + c->row;
    uint32_t verdict = uniform(verdict_of_group(note->verdicts, group));
    float2 lse = load_prepared(c, step, LSE_LOG2);
    Bits bits;
    fetch_bits(&bits, modifiers, note, verdict, c->row);
    multiply(c, weights, 0);

    if (has(modifiers, HAS_SOFTCAP))
        take_tanh(weights, modifiers->scale);
    if (has(modifiers, HAS_MAPPED_BIAS))
        await_full(RING(c->shared->bias_gates), c->uses.biases);
    add_to_scores(weights, modifiers, note, verdict, c->row,
                  shared_address(c->shared->bias[group]));
    UNROLLED_FOR (int i = 0; i < FLOATS; i++)
        weights[i] = fast_exp2(fmaf(weights[i], (float)M_LOG2E, side_of(i) ? -lse.y : -lse.x));
    if (verdict & HIDES_SOME)
        hide_by_bits(weights, 0, &bits, modifiers, note, verdict, c->row);
    if (uniform(step->meets_edge))
        mask_block(weights, 0, &c->params->rules, note->site.grid, row, note->column,
                   note->site.rows - row);
}

INLINE void add_dscores(Consumer *c, const Order *step, float *sums) {
    const Modifiers *modifiers = &c->params->modifiers;
    float weights[FLOATS], dweights[FLOATS];
    find_weights(c, step, weights);
    float2 delta = load_prepared(c, step, DELTA);
    multiply(c, dweights, 1);
    if (has(modifiers, HAS_DROPOUT)) {
        Draw draw = draw_words(modifiers, &step->note, c->row);
        UNROLLED_FOR (int i = 0; i < FLOATS; i++)
            dweights[i] = keeps(&draw, i) ? dweights[i] : 0;
    }
    UNROLLED_FOR (int i = 0; i < FLOATS; i++) {
        float pull = fmaf(dweights[i], modifiers->dropout.factor, side_of(i) ? -delta.y : -delta.x);
        sums[i] = fmaf(weights[i], pull, sums[i]);
    }
}

INLINE void await_both_groups(void) {
    named_barrier_wait(1, GROUPS * GROUP_THREADS);
}

/* The swizzle spreads a warp's stores over the banks. */
INLINE float *sum_at(Shared *shared, int row, int column) {
    return &shared->sums[row][column ^ row % 4 * 8];
}

/* Adds up each of the tile's columns into the first row, or each row into the first column. */
INLINE void fold(Shared *shared, int thread, bool columns) {
    if (thread < DBIAS_TILE) {
        float sum = 0;
        for (int i = 0; i < DBIAS_TILE; i++)
            sum += columns ? *sum_at(shared, i, thread) : *sum_at(shared, thread, i);
        *(columns ? sum_at(shared, 0, thread) : sum_at(shared, thread, 0)) = sum;
    }
    await_both_groups();
}

INLINE void store_column(const Consumer *c, char *to, bool is_fp32, int first_row, int rows,
                         int column) {
#pragma unroll 16
    for (int row = first_row; row < rows;
         row += GROUPS, to += GROUPS * c->params->dbias.view.token_stride)
        store_number(to, is_fp32, *sum_at(c->shared, row, column));
}

/* By way of shared memory, which lets a warp write neighbouring keys. */
INLINE void store_sums(const Consumer *c, const Note *note, const float *sums) {
    const DbiasParams *params = c->params;
    int thread = threadIdx.x - GROUP_THREADS;
    await_both_groups();
    UNROLLED_FOR (int i = 0; i < FLOATS; i += 2)
        *(float2 *)(sum_at(c->shared, c->row + row_of_side(0), lane_column() + column_of(i) % 32) +
                    8 * side_of(i) * DBIAS_TILE + column_of(i) / 32 * 32) =
            make_float2(sums[i], sums[i + 1]);
    await_both_groups();
    if (is_broadcast(params, QUERY_AXIS))
        fold(c->shared, thread, true);
    if (is_broadcast(params, KEY_AXIS))
        fold(c->shared, thread, false);

    const View *dbias = &params->dbias.view;
    const Site *site = &note->site;
    int column = thread % DBIAS_TILE, key = note->column + column;
    int rows = key < params->shape[KEY_AXIS]
                   ? min32(params->shape[QUERY_AXIS] - site->row, DBIAS_TILE)
                   : 0;
    int row = thread / DBIAS_TILE;
    char *to =
        view_row(dbias, site->sequence, site->row + row, site->head) + key * dbias->dim_stride;
    if (params->dbias.is_fp32)
        store_column(c, to, true, row, rows, column);
    else
        store_column(c, to, false, row, rows, column);
}

INLINE void consume(Consumer *c) {
    Ring orders = RING(c->shared->order_gates);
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
            add_dscores(c, order, sums);
            __syncwarp();
            release_as_warp(orders, c->uses.orders++);
        }
        if (kind == STOP)
            return;
        if (steps > 0 && has(&c->params->modifiers, HAS_MAPPED_BIAS))
            release_as_warp(RING(c->shared->bias_gates), c->uses.biases++);
        store_sums(c, &order->note, sums);
        __syncwarp();
        release_as_warp(orders, c->uses.orders++);
    }
}

extern "C" __global__ void __launch_bounds__(DBIAS_THREADS, 1)
    KERNEL(const __grid_constant__ DbiasParams params) {
    extern __shared__ __align__(1024) char memory[];
    Shared *shared = (Shared *)memory;
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        ring_init(RING(shared->slice_gates), 1, 4 * GROUPS);
        ring_init(RING(shared->order_gates), 1, 4 * GROUPS);
        ring_init(RING(shared->bias_gates), GROUPS, 4 * GROUPS);
        fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();
    if (warp >= 4) {
        TAKE_REGISTERS(232);
        Consumer consumer = {&params, shared, {}, (warp - 4) * 16};
        consume(&consumer);
    } else {
        GIVE_UP_REGISTERS(40);
        if (warp == 0)
            order_tiles(&params, shared);
    }
}
