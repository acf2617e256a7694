/* Runs before an attention kernel that needs a tile queue. One thread block writes it. */
#include "cuda/abi/params.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"

#define WARPS (SCHEDULER_THREADS / 32)

/* The sum of `value` over the block's earlier threads. `total` gets the sum over all. */
INLINE int64_t sum_before(int64_t value, int64_t *total) {
    __shared__ int64_t of_warp[WARPS];
    int64_t sum = value;
    for (int distance = 1; distance < 32; distance *= 2) {
        int64_t earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane_index() >= distance ? earlier : 0;
    }
    __syncthreads();
    if (lane_index() == 31)
        of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    *total = 0;
    for (int warp = 0; warp < WARPS; warp++) {
        sum += warp < threadIdx.x / 32 ? of_warp[warp] : 0;
        *total += of_warp[warp];
    }
    return sum - value;
}

/* One of 256 classes, eight to an octave, the longest first: the top bits of a float. */
INLINE int class_of(const Entry *entry) {
    int logarithm = (__float_as_int(entry->columns.length + 1.0F) - __float_as_int(1.0F)) >> 20;
    return SCHEDULER_THREADS - 1 - logarithm;
}

INLINE Entry entry_of(const SchedulerParams *params, int sequence) {
    const Schedule *schedule = &params->schedule;
    Entry entry = {0, sequence, sequence_span(&schedule->rows, sequence),
                   sequence_span(&schedule->columns, sequence)};
    return entry;
}

/* A caller who cannot know how many sequences there are leaves room for very many. This counts all
 * but the empty ones at the end, far faster than the sort would pass over those. */
INLINE int count_sequences(const Schedule *schedule) {
    if (!schedule->rows.offsets || schedule->sequences <= SCHEDULER_THREADS)
        return schedule->sequences;
    __shared__ int count;
    int own = count = 0;
#pragma unroll 16
    for (int sequence = threadIdx.x; sequence < schedule->sequences; sequence += SCHEDULER_THREADS)
        if (first_token_of(&schedule->rows, sequence) !=
            first_token_of(&schedule->rows, sequence + 1))
            own = sequence + 1;
    __syncthreads();
    atomicMax(&count, own);
    __syncthreads();
    return count;
}

/* A counting sort. The order within a class is left to chance, which changes no result. */
INLINE int sort_sequences(const SchedulerParams *params, Entry *entries) {
    const int sequences = count_sequences(&params->schedule);
    __shared__ int next_slot[SCHEDULER_THREADS];
    next_slot[threadIdx.x] = 0;
    __syncthreads();
    for (int sequence = threadIdx.x; sequence < sequences; sequence += SCHEDULER_THREADS) {
        Entry entry = entry_of(params, sequence);
        if (entry.rows.length > params->rows_left_out)
            atomicAdd(&next_slot[class_of(&entry)], 1);
    }
    __syncthreads();
    int64_t count;
    next_slot[threadIdx.x] = sum_before(next_slot[threadIdx.x], &count);
    __syncthreads();
    for (int sequence = threadIdx.x; sequence < sequences; sequence += SCHEDULER_THREADS) {
        Entry entry = entry_of(params, sequence);
        if (entry.rows.length > params->rows_left_out)
            entries[atomicAdd(&next_slot[class_of(&entry)], 1)] = entry;
    }
    __syncthreads();
    return count;
}

INLINE void write_queue(const SchedulerParams *params) {
    const Schedule *schedule = &params->schedule;
    TileQueue *queue = schedule->queue;
    queue->claimed = 0;
    if (!schedule_is_ragged(schedule))
        return;
    Entry *entries = (Entry *)(queue + 1);
    int count = sort_sequences(params, entries);

    /* Only offsets that overlap, which are wrong, can pass most_tiles. */
    int64_t tiles = 0;
    for (int first = 0; first < count; first += SCHEDULER_THREADS) {
        int slot = first + threadIdx.x;
        int own = slot < count ? CEIL_DIV(entries[slot].rows.length, params->tile_rows) : 0;
        int64_t more, before = sum_before(own, &more);
        if (slot < count)
            entries[slot].first_tile = min64(tiles + before, schedule->most_tiles);
        tiles += more;
    }
    queue->entries = count;
    queue->tiles = min64(tiles, schedule->most_tiles);
}

extern "C" __global__ void __launch_bounds__(SCHEDULER_THREADS)
    KERNEL(const __grid_constant__ SchedulerParams params) {
    if (schedule_is_ragged(&params.schedule))
        await_previous_kernel(); /* so that fill.cu may read the indices at once */
    let_next_kernel_start();
    await_previous_kernel();
    write_queue(&params);
}
