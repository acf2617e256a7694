/* The frame of an attention kernel on Hopper.
 *
 * One thread block stays on each multiprocessor and works through tiles of TILE_ROWS rows. Its
 * first warpgroup only moves data (producers.cuh). Each of the others keeps the sums of 64 rows in
 * registers while their columns stream past in blocks of TILE_COLUMNS. While one group takes its
 * exponentials, the tensor cores serve another.
 *
 * The file that includes this one, last, has defined the arithmetic:
 *
 *     State                        a thread's registers, with `sums` among them
 *     begin(c, state)              before a task's first block
 *     work(c, state, n)            adds n > 0 blocks, from c->column on, to the sums
 *     set_aside, add_back          (c, state): move the sums to the workspace, and add them back
 *     finish(c, state)             writes the outputs
 */
#ifndef CATTN_CUDA_KERNELS_SM90_KERNEL_CUH
#define CATTN_CUDA_KERNELS_SM90_KERNEL_CUH

#include "cuda/kernels/sm90/producers.cuh"
#include "cuda/kernels/storage/dequantizer.cuh"

/* Goes through a task's blocks once for each streamed head, in runs of at most LONGEST_SUM.
 * The fixed splits of the invariant mode are no longer than that anyway. */
INLINE void work_through(Consumer *c, State *state, int blocks, int first_column,
                         int skipped_between) {
    const int longest = LONGEST_SUM(ELEMENT_BYTES) / TILE_COLUMNS;
    bool some_aside = false;
    c->repeat = 0;
    for (int done = 0, room = longest;;) {
        int run = IS_INVARIANT ? blocks : min(blocks - done, room);
        c->column = first_column + done * TILE_COLUMNS;
        work(c, state, run);
        if (IS_INVARIANT)
            return;
        done += run;
        room -= run;
        bool last = done == blocks && c->repeat == repeats_of(&c->params->attention.schedule) - 1;
        if (some_aside && (last || room == 0))
            add_back(c, state);
        pin_floats(state->sums, SUMS);
        if (last)
            return;
        if (room == 0 || !ROWS_ARE_KEYS(PART)) { /* with one head, no other reason is left */
            set_aside(c, state);
            pin_floats(state->sums, SUMS);
            some_aside = true;
            room = longest;
        }
        if (ROWS_ARE_KEYS(PART) && done == blocks) {
            skip_blocks(c, skipped_between);
            done = 0;
            c->repeat++;
        }
    }
}

INLINE void consume(const Sm90Params *params, Shared *shared, int warp) {
    Consumer consumer = {params, shared}, *c = &consumer;
    c->group = warp / 4;
    c->row = warp % 4 * 16;
    if (c->group == GROUPS - 1)
        pass_ping_pong(c);
    for (uint32_t round = 0;; round++) {
        await_full(RING(shared->task_mbarriers[c->group]), round);
        const Task *task = c->task = &shared->tasks[c->group][round % RESIDENT_STAGES];
        int blocks = uniform(task->blocks), first_column = uniform(task->first_column);
        int before = uniform(task->skipped_before), after = uniform(task->skipped_after);
        c->unmasked = Range{uniform(task->unmasked.begin), uniform(task->unmasked.end)};
        c->buffer = resident_address(shared, c->group, round);
        if (blocks < 0)
            return;

        State state;
        begin(c, &state);
        clear_sums(state.sums);
        pin_floats(state.sums, SUMS);
        skip_blocks(c, before);
        if (blocks > 0)
            work_through(c, &state, blocks, first_column, after + before);
        finish(c, &state);
        fence_async_proxy();
        __syncwarp();
        release_as_warp(RING(shared->task_mbarriers[c->group]), round);
        for (int heads = blocks > 0 ? 1 : repeats_of(&params->attention.schedule); heads > 0;
             heads--)
            skip_blocks(c, after);
    }
}

INLINE void produce(const Sm90Params *params, Shared *shared, int warp) {
    if (warp == 0 || (STREAMERS == 2 && warp == 3))
        stream_columns(params, shared, warp != 0);
    else if (warp <= GROUPS)
        serve_groups(params, shared, warp - 1);

    if (blockIdx.x == gridDim.x - 1 && warp == 0) /* a PDL chain must end in order */
        await_previous_kernel();
}

extern "C" __global__ void __launch_bounds__(SM90_WARPGROUPS(FEATURES, TILE_ROWS) * GROUP_THREADS,
                                             1) KERNEL(const __grid_constant__ Sm90Params given) {
    const Sm90Params *params = &given;
    extern __shared__ __align__(1024) char memory[];
    /* Hiding where the address comes from keeps it in a register, not recomputed in the loop. */
    Shared *shared = (Shared *)__cvta_shared_to_generic(uniform(shared_address(memory)));
    int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0)
        init_barriers(params, shared);
    if (threadIdx.x == 32) {
        UNROLLED_FOR (int which = 0; which < 2; which++) {
            tma_prefetch_map(&params->resident[which % RESIDENTS_OF(PART)]);
            tma_prefetch_map(&params->streamed[which]);
            tma_prefetch_map(&params->outputs[which % OUTPUTS_OF(PART)]);
        }
    }
    if (PART != FORWARD && params->attention.overlap == OPENS_PDL_CHAIN)
        await_previous_kernel();
    if (PART != FORWARD && params->attention.overlap == FOLLOWS_IN_PDL_CHAIN && threadIdx.x == 64)
        __threadfence(); /* drops what the L1 cache may hold of an earlier call's workspace */
    if (params->attention.overlap != STARTS_NO_OTHER)
        let_next_kernel_start();
    __syncthreads();

    if (DEQUANTIZES && warp >= 4 * (1 + GROUPS)) {
        GIVE_UP_REGISTERS(DEQUANTIZER_REGISTERS);
        dequantize_stream(params, shared);
    } else if (warp >= 4) {
        /* They touch global memory only once a producer has given them a task. */
        TAKE_REGISTERS(CONSUMER_REGISTERS);
        consume(params, shared, warp - 4);
    } else {
        GIVE_UP_REGISTERS(PRODUCER_REGISTERS);
        produce(params, shared, warp);
    }
}

#endif
