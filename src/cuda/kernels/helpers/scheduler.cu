/* Runs before an attention kernel that needs a tile queue. One thread block writes it. */
#include "cuda/abi/grid.h"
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

INLINE Entry entry_of(const SchedulerParams *params, int sequence) {
    const Schedule *schedule = &params->schedule;
    return Entry{sequence, sequence_span(&schedule->rows, sequence),
                 sequence_span(&schedule->columns, sequence), schedule->column_splits};
}

INLINE bool is_left_out(const SchedulerParams *params, const Entry *entry) {
    int rows = entry->rows.length;
    return rows == 0 ||
           (rows <= params->rows_left_out && entry->columns.length <= params->columns_left_out);
}

INLINE int tiles_of(const SchedulerParams *params, const Entry *entry) {
    return is_left_out(params, entry) ? 0
                                      : CEIL_DIV((uint32_t)entry->rows.length, params->tile_tokens);
}

/* ---- Split-KV -------------------------------------------------------------------------------- */

/* A sequence's tiles over all heads, and the blocks of keys that the one in its middle has. */
typedef struct Work {
    int64_t tiles;
    int32_t blocks;
} Work;

INLINE Work work_of(const SchedulerParams *params, const Entry *entry) {
    const Visibility *rules = &params->schedule.rules;
    int queries = entry->rows.length, keys = entry->columns.length;
    int tokens = min32(queries, params->tile_tokens), tiles = tiles_of(params, entry);
    int middle = first_position(rules, queries, keys) + (queries - tokens) / 2;
    Range seen = keys_of_tile(rules, middle, tokens, keys).some;
    return Work{(int64_t)tiles * params->schedule.heads,
                tiles ? (int)CEIL_DIV((uint32_t)(seen.end - seen.begin), params->tile_columns) : 0};
}

/* What count_splits needs. No pieces means that nothing is split. */
typedef struct Target {
    double all_blocks;
    int32_t pieces;
} Target;

/* By a warp. The last thread block ends no sooner than the longest piece does, or all the work
 * shared out evenly, or as many waves as the large pieces make. */
INLINE float estimate_time(const SchedulerParams *params, int sequences, Target target) {
    const float large_blocks = (float)target.all_blocks / params->places / (MOST_WAVES + 1);
    float longest = 0, all = 0, large = 0, large_count = 0;
    for (int sequence = lane_index(); sequence < sequences; sequence += 32) {
        const Entry entry = entry_of(params, sequence);
        Work work = work_of(params, &entry);
        int splits = count_splits(params->limits, work.blocks, target.all_blocks, target.pieces);
        int blocks = CEIL_DIV((uint32_t)work.blocks, splits);
        float count = (float)work.tiles * splits;
        float time =
            params->costs.tile * (splits > 1 ? SPLIT_TILE_COST : 1) + params->costs.block * blocks;
        longest = fmaxf(longest, time);
        all += count * time;
        large += blocks > large_blocks ? count * time : 0;
        large_count += blocks > large_blocks ? count : 0;
    }
    longest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(longest)));
    all = warp_sum(all), large = warp_sum(large), large_count = warp_sum(large_count);
    float in_waves = large / fmaxf(large_count, 1) * ceilf(large_count / params->places);
    return fmaxf(fmaxf(longest, all / params->places), in_waves);
}

/* Warp w tries w waves of pieces. All sums go in a fixed order, so a call repeats to the bit. */
INLINE Target choose_splits(const SchedulerParams *params, int sequences) {
    __shared__ double of_warp[WARPS];
    __shared__ float times[MOST_WAVES + 1];
    const int warp = threadIdx.x / 32;
    double own = 0, all_blocks = 0;
    int longest = 0;
    for (int sequence = threadIdx.x; sequence < sequences; sequence += SCHEDULER_THREADS) {
        const Entry entry = entry_of(params, sequence);
        Work work = work_of(params, &entry);
        own += (double)work.tiles * work.blocks;
        longest = max32(longest, work.blocks);
    }
    of_warp[warp] = warp_sum(own);
    __syncthreads();
    UNROLLED_FOR (int i = 0; i < WARPS; i++)
        all_blocks += of_warp[i];
    if (!__syncthreads_or(
            count_splits(params->limits, longest, all_blocks, MOST_WAVES * params->places) > 1))
        return Target{1, 0};
    if (warp <= MOST_WAVES)
        times[warp] = estimate_time(params, sequences, Target{all_blocks, warp * params->places});
    __syncthreads();
    int best = 0;
    for (int waves = params->limits.fewest_waves; waves <= MOST_WAVES; waves++)
        best = times[waves] < times[best] ? waves : best;
    return Target{all_blocks, best * params->places};
}

INLINE Entry split_entry(const SchedulerParams *params, int sequence, Target target) {
    Entry entry = entry_of(params, sequence);
    if (target.pieces)
        entry.column_splits = count_splits(params->limits, work_of(params, &entry).blocks,
                                           target.all_blocks, target.pieces);
    return entry;
}

/* ---- The order ------------------------------------------------------------------------------- */

/* One of 256 classes, eight to an octave, the longest first: the top bits of a float. */
INLINE int class_of(const Entry *entry) {
    int logarithm = (__float_as_int((uint32_t)entry->columns.length / entry->column_splits + 1.0F) -
                     __float_as_int(1.0F)) >>
                    20;
    return SCHEDULER_THREADS - 1 - logarithm;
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
    const Target target = params->slots ? choose_splits(params, sequences) : Target{};
    __shared__ int next_slot[SCHEDULER_THREADS];
    next_slot[threadIdx.x] = 0;
    __syncthreads();
    for (int sequence = threadIdx.x; sequence < sequences; sequence += SCHEDULER_THREADS) {
        Entry entry = split_entry(params, sequence, target);
        if (!is_left_out(params, &entry))
            atomicAdd(&next_slot[class_of(&entry)], 1);
    }
    __syncthreads();
    int64_t count;
    next_slot[threadIdx.x] = sum_before(next_slot[threadIdx.x], &count);
    __syncthreads();
    for (int sequence = threadIdx.x; sequence < sequences && count > 0;
         sequence += SCHEDULER_THREADS) {
        Entry entry = split_entry(params, sequence, target);
        if (!is_left_out(params, &entry))
            entries[atomicAdd(&next_slot[class_of(&entry)], 1)] = entry;
    }
    __syncthreads();
    return count;
}

INLINE void write_queue(const SchedulerParams *params) {
    const Schedule *schedule = &params->schedule;
    TileQueue *queue = schedule->queue;
    queue->claimed = 0;
    for (int i = threadIdx.x; params->arrivals && i < params->slots * WARPS_IN_SLOT;
         i += SCHEDULER_THREADS)
        params->arrivals[i] = 0;
    if (!schedule_is_ragged(schedule))
        return;
    for (int slot = threadIdx.x; params->headings && slot < params->slots;
         slot += SCHEDULER_THREADS)
        params->headings[slot].count = 0;
    Entry *entries = (Entry *)(queue + 1);
    int count = sort_sequences(params, entries);

    /* Only offsets that overlap, which are wrong, can pass most_tiles. The partials are few, and
     * are counted in the low bits of the same sum. */
    enum { PARTIAL_BITS = 20 };
    int64_t tiles = 0, partials = 0;
    for (int first = 0; first < count; first += SCHEDULER_THREADS) {
        Entry *entry = first + threadIdx.x < count ? &entries[first + threadIdx.x] : NULL;
        int64_t own = entry ? tiles_of(params, entry) * entry->column_splits : 0;
        bool is_split = entry && params->slots && entry->column_splits > 1;
        int64_t more, before = sum_before(own << PARTIAL_BITS | (is_split ? own : 0), &more);
        if (entry) {
            entry->first_tile = min64(tiles + (before >> PARTIAL_BITS), schedule->most_tiles);
            entry->first_partial = partials + before % (1 << PARTIAL_BITS);
        }
        tiles += more >> PARTIAL_BITS;
        partials += more % (1 << PARTIAL_BITS);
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
