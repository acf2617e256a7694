/* The forward pass on Hopper.
 *
 * One thread block stays on each multiprocessor and works through tiles of TILE_QUERIES queries.
 * Its first warpgroup only moves data (forward_producers.cuh). Each of the others keeps the output
 * of 64 queries in registers while their keys and values stream past in blocks of TILE_KEYS. A
 * group waits for its own products, so while it takes a softmax the tensor cores serve another.
 *
 * Compiled once for each line of abi/variants.def and each DTYPE.
 */
#include "cuda/kernels/mask.cuh"
#include "cuda/kernels/sm90/forward_producers.cuh"
#include "cuda/kernels/softmax.cuh"
#include "cuda/ptx/wgmma.cuh"

/* A multiprocessor has 512 registers for each thread of a warpgroup. */
#define PRODUCER_REGISTERS (GROUPS == 2 ? 40 : 32)
#define CONSUMER_REGISTERS (GROUPS == 2 ? 232 : 160)

/* Queries stay in registers where there is room, which spares shared memory a third of the reads.
 */
#define QUERIES_IN_REGISTERS                                                                       \
    (TILE_KEYS * 3 / 4 + VALUE_DIM / 2 + QK_DIM / 4 + 32 <= CONSUMER_REGISTERS)

typedef struct Consumer {
    float scores[TILE_KEYS / 2], output[VALUE_DIM / 2]; /* as fragment.cuh lays them out */
    uint32_t weights[TILE_KEYS / 4], queries[QK_DIM / 4];
    Softmax softmax;
    Shared *shared;
    uint32_t buffer; /* this task's queries, and then its output */
    uint32_t step;   /* blocks of keys so far, over all tiles */
    int group, row;  /* row: the warp's first, within the group */
} Consumer;

/* The groups take turns to start products, once for each block of a tile. Left alone they can fall
 * into step, and then all take their softmax at once while the tensor cores stand idle. */
INLINE void await_turn(const Consumer *c) {
    named_barrier_wait(1 + c->group, 2 * GROUP_THREADS);
}

INLINE void pass_turn(const Consumer *c) {
    named_barrier_arrive(1 + (c->group + 1) % GROUPS, 2 * GROUP_THREADS);
}

INLINE void release_as_warp(Ring ring, uint32_t use) {
    if (lane_index() == 0)
        release(ring, use);
}

INLINE void take_queries(Consumer *c) {
    UNROLLED_FOR (int column = 0; QUERIES_IN_REGISTERS && column < QK_DIM; column += 16)
        load_matrix(c->queries + column / 4,
                    c->buffer + matrix_offset(GROUP_QUERIES, c->row, column));
}

/* Starts scores = Q K^T. */
INLINE void start_scores(Consumer *c, uint32_t step) {
    uint64_t queries = wgmma_descriptor(c->buffer, 16);
    uint64_t keys = wgmma_descriptor(shared_address(c->shared->keys[step % KEY_STAGES]), 16);
    await_full(RING(c->shared->key_gates), step);
    wgmma_fence();
    UNROLLED_FOR (int column = 0; column < QK_DIM; column += 16) {
        uint64_t a = wgmma_advance(queries, column_offset(GROUP_QUERIES, column));
        uint64_t b = wgmma_advance(keys, column_offset(TILE_KEYS, column));
        if (QUERIES_IN_REGISTERS)
            WGMMA_FROM_REGISTERS(TILE_KEYS, c->scores, c->queries + column / 4, b, 0, column > 0);
        else
            WGMMA_FROM_SHARED(TILE_KEYS, c->scores, a, b, column > 0);
    }
    wgmma_commit();
}

/* Starts output += weights V. */
INLINE void start_output(Consumer *c) {
    uint64_t values = wgmma_descriptor(shared_address(c->shared->values[c->step % KEY_STAGES]),
                                       TILE_KEYS * BOX_ROW_BYTES);
    pin_floats(c->output, VALUE_DIM / 2);
    pin_pairs(c->weights, TILE_KEYS / 4);
    wgmma_fence();
    UNROLLED_FOR (int key = 0; key < TILE_KEYS; key += 16)
        WGMMA_FROM_REGISTERS(VALUE_DIM, c->output, c->weights + key / 4,
                             wgmma_advance(values, key * BOX_ROW_BYTES), 1, true);
    wgmma_commit();
}

/* Waits for the block's values too, since here the warp has nothing else to do. */
INLINE void await_scores(Consumer *c) {
    await_full(RING(c->shared->value_gates), c->step);
    WGMMA_WAIT(0);
    pin_floats(c->scores, TILE_KEYS / 2);
    release_as_warp(RING(c->shared->key_gates), c->step);
}

INLINE void await_output(Consumer *c, bool scores_follow) {
    if (scores_follow)
        WGMMA_WAIT(1);
    else
        WGMMA_WAIT(0);
    pin_floats(c->output, VALUE_DIM / 2);
    release_as_warp(RING(c->shared->value_gates), c->step++);
}

/* Lets blocks go by that only the tile's other groups need. */
INLINE void skip_blocks(Consumer *c, int blocks) {
#pragma unroll 1
    for (; blocks > 0; blocks--) {
        await_full(RING(c->shared->key_gates), c->step);
        await_full(RING(c->shared->value_gates), c->step);
        __syncwarp();
        release_as_warp(RING(c->shared->key_gates), c->step);
        release_as_warp(RING(c->shared->value_gates), c->step++);
        await_turn(c);
        pass_turn(c);
    }
}

INLINE void mask(Consumer *c, const ForwardParams *params, const Task *task, int key) {
    if (params->sign != 1) {
        UNROLLED_FOR (int i = 0; i < TILE_KEYS / 2; i++)
            c->scores[i] *= params->sign;
    }
    mask_scores(c->scores, &params->work.rules, task->position + c->row, key, task->keys);
}

/* The algorithm: for each block of keys, scores, mask, online softmax, accumulate. */
INLINE void attend(Consumer *c, const ForwardParams *params, const Task *task, int blocks) {
    int first_key = uniform(task->first_key);
    Range unmasked = {uniform(task->unmasked.begin), uniform(task->unmasked.end)};
    take_queries(c);
    start_scores(c, c->step);
    await_scores(c);
    for (int block = 0;; block++) {
        int key = first_key + block * TILE_KEYS;
        bool masked = key < unmasked.begin || key + TILE_KEYS > unmasked.end;
        if (masked)
            mask(c, params, task, key);
        softmax_step(&c->softmax, c->scores, masked, params->scale_log2, c->weights, c->output);
        await_turn(c);
        if (block == blocks - 1)
            break;
        start_output(c);
        start_scores(c, c->step + 1); /* queued behind, so the tensor cores see no gap */
        pass_turn(c);
        await_output(c, true);
        await_scores(c);
    }
    start_output(c);
    pass_turn(c);
    await_output(c, false);
}

/* A 16-bit output goes to the buffer, for the group's producer to send off. */
INLINE void write_output(const Consumer *c, const float normalizer[2]) {
    UNROLLED_FOR (int column = 0; column < VALUE_DIM; column += 16) {
        uint32_t pairs[4];
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            int i = column / 2 + 2 * pair;
            pairs[pair] = pack_pair(c->output[i] * normalizer[side_of(i)],
                                    c->output[i + 1] * normalizer[side_of(i)]);
        }
        store_matrix(c->buffer + matrix_offset(GROUP_QUERIES, c->row, column), pairs);
    }
    fence_async_proxy();
}

/* An fp32 output would not fit there. A quad's pairs make up a 32-byte sector, so go directly. */
INLINE void write_row_fp32(const Consumer *c, int side, float normalizer, float *row, int columns) {
    UNROLLED_FOR (int i = 2 * side; i < VALUE_DIM / 2; i += 4)
        if (column_of(i) < columns - lane_column())
            *(float2 *)(row + lane_column() + column_of(i)) =
                make_float2(c->output[i] * normalizer, c->output[i + 1] * normalizer);
}

INLINE void finish(const Consumer *c, const ForwardParams *params, const Task *task) {
    float normalizer[2], lse[2];
    softmax_finish(&c->softmax, params->scale, normalizer, lse);
    if (!params->out_fp32.data)
        write_output(c, normalizer);
    if (!params->out_fp32.data && !params->lse.data)
        return;
    Rows rows = task->rows;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        int row = c->row + row_of_side(side), token = rows.token + row;
        if (row < rows.count && params->lse.data && lane_column() == 0)
            *(float *)view_row(&params->lse, rows.batch, token, rows.head) = lse[side];
        if (row < rows.count && params->out_fp32.data)
            write_row_fp32(c, side, normalizer[side],
                           (float *)view_row(&params->out_fp32, rows.batch, token, rows.head),
                           params->value_dim);
    }
}

INLINE void consume(const ForwardParams *params, Shared *shared, int warp) {
    Consumer consumer, *c = &consumer;
    c->shared = shared;
    c->step = 0;
    c->group = warp / 4;
    c->row = warp % 4 * 16;
    if (c->group == GROUPS - 1)
        pass_turn(c);
    for (uint32_t round = 0;; round++) {
        await_full(RING(shared->task_gates[c->group]), round);
        const Task *task = &shared->tasks[c->group][round % QUERY_STAGES];
        int blocks = uniform(task->blocks), skipped_after = uniform(task->skipped_after);
        if (blocks < 0)
            return;
        c->buffer = shared_address(shared->queries[c->group][round % QUERY_STAGES]);
        c->softmax = softmax_start();
        skip_blocks(c, uniform(task->skipped_before));
        UNROLLED_FOR (int i = 0; i < VALUE_DIM / 2; i++)
            c->output[i] = 0;
        pin_floats(c->output, VALUE_DIM / 2);
        if (blocks > 0)
            attend(c, params, task, blocks);
        finish(c, params, task);
        __syncwarp();
        release_as_warp(RING(shared->task_gates[c->group]), round);
        skip_blocks(c, skipped_after);
    }
}

INLINE void init_barriers(Shared *shared) {
    ring_init(RING(shared->tile_gates), 1 + GROUPS);
    ring_init(RING(shared->key_gates), 4 * GROUPS);
    ring_init(RING(shared->value_gates), 4 * GROUPS);
    for (int group = 0; group < GROUPS; group++)
        ring_init(RING(shared->task_gates[group]), 4);
    fence_async_proxy();
}

extern "C" __global__ void __launch_bounds__((1 + GROUPS) * GROUP_THREADS, 1)
    KERNEL(const __grid_constant__ ForwardParams params) {
    extern __shared__ __align__(1024) char memory[];
    /* Hiding where the address comes from keeps it in a register, not recomputed in the loop. */
    Shared *shared = (Shared *)__cvta_shared_to_generic(uniform(shared_address(memory)));
    int warp = uniform(threadIdx.x / 32);
    let_next_kernel_start();
    if (threadIdx.x == 0)
        init_barriers(shared);
    if (threadIdx.x == 32) {
        tma_prefetch_map(&params.q);
        tma_prefetch_map(&params.k);
        tma_prefetch_map(&params.v);
        tma_prefetch_map(&params.out);
    }
    __syncthreads();

    if (warp >= 4) { /* they touch global memory only once a producer has given them a task */
        TAKE_REGISTERS(CONSUMER_REGISTERS);
        consume(&params, shared, warp - 4);
    } else {
        GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        if (lane_index() == 0 && warp == 0)
            stream_keys(&params, shared);
        else if (lane_index() == 0 && warp <= GROUPS)
            serve_group(&params, shared, warp - 1);
    }
}
