/* The decode kernels' split-KV scheduler, which works from lengths that only the device knows.
 *
 * All tiles of all sequences are laid end to end, each as long as its blocks of keys and a little
 * more. That line is cut into equal segments, one for each team of thread blocks. So a long row is
 * split over the whole chip, and short ones stay whole. Every warp works out its own segment. */
#ifndef CATTN_CUDA_KERNELS_DECODE_SPLIT_KV_CUH
#define CATTN_CUDA_KERNELS_DECODE_SPLIT_KV_CUH

#include "cuda/abi/cache.h"
#include "cuda/kernels/fragment.cuh"

#include <string.h>

#define OVERHEAD COST_OF_TILE(TILE_ROWS, TILE_COLUMNS)

/* Where the first block of a sequence's keys begins. The kernel's own file defines this. */
INLINE int first_column(const DecodeParams *params, Span keys, Range seen);

/* The part of the line that is one sequence's. */
typedef struct Stretch {
    int sequence;
    Span queries, keys;
    Range seen;             /* by any of the queries */
    int origin;             /* of its blocks */
    uint32_t tiles, length; /* for each member of a team; of one tile */
} Stretch;

/* Where the sequences' lengths are read from. */
typedef struct Batch {
    Sequences queries, keys;
} Batch;

INLINE Stretch stretch_of(const DecodeParams *params, const Batch *batch, int sequence) {
    Stretch s = {sequence, sequence_span(&batch->queries, sequence),
                 sequence_span(&batch->keys, sequence)};
    if (s.queries.length == 0 || s.queries.length > params->most_queries)
        return s;
    int position = first_position(&params->rules, s.queries.length, s.keys.length);
    s.seen = keys_of_tile(&params->rules, position, s.queries.length, s.keys.length).some;
    s.tiles = params->teams_of_token;
    if (s.queries.length > params->tokens_in_tile)
        s.tiles *= CEIL_DIV(s.queries.length, params->tokens_in_tile);
    s.origin = first_column(params, s.keys, s.seen);
    s.length = OVERHEAD;
    if (s.seen.begin < s.seen.end)
        s.length += CEIL_DIV((uint32_t)(s.seen.end - s.origin), TILE_COLUMNS);
    return s;
}

INLINE uint64_t length_of(Stretch s) {
    return (uint64_t)s.tiles * s.length;
}

/* The stretch that one lane has worked out, which the compiler then knows to be the same in all. */
INLINE Stretch of_lane(Stretch own, int lane) {
    int words[sizeof own / sizeof(int)];
    memcpy(words, &own, sizeof own);
    UNROLLED_FOR (int i = 0; i < sizeof own / sizeof(int); i++)
        words[i] = __shfl_sync(ALL_LANES, words[i], lane);
    memcpy(&own, words, sizeof own);
    return own;
}

typedef struct Segment {
    uint64_t begin, end,
        size;       /* only the last of the line, or of a tile, is less than `size` long */
    uint64_t start; /* of the stretch that the work has reached */
    uint32_t tile;  /* the next of that one's */
} Segment;

/* Of a line whose tiles are all `even` long, or else that is 0. Then segments that are a little
 * larger may be whole tiles, or equal parts of one, and have fewer tasks to start and to combine.
 */
INLINE Segment cut_line(uint64_t total, uint32_t even, uint32_t index, uint32_t segments) {
    uint64_t size = CEIL_DIV(total, segments), begin = index * size, end = total;
    if (even && size <= INT32_MAX) {
        uint32_t parts = max(even / (uint32_t)size, 1U);
        uint32_t larger = parts == 1 ? ROUND_UP((uint32_t)size, even) : CEIL_DIV(even, parts);
        if (larger - size <= size / 16) {
            uint64_t start = (uint64_t)(index / parts) * max(larger, even);
            size = larger;
            begin = start + index % parts * larger;
            end = min(start + max(larger, even), total);
        }
    }
    return Segment{begin, min(begin + size, end), size};
}

INLINE uint64_t sum_up_to_lane(uint64_t own) {
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2) {
        uint64_t earlier = __shfl_up_sync(ALL_LANES, own, distance);
        own += lane_index() >= distance ? earlier : 0;
    }
    return own;
}

/* Of the stretch at segment->start. */
INLINE bool has_tile(const Segment *segment, const Stretch *s) {
    return segment->tile < s->tiles &&
           segment->start + (uint64_t)segment->tile * s->length < segment->end;
}

/* Also gives the stretch that the segment begins in. Each lane adds up a run of sequences, and the
 * search goes on within one of the runs. */
INLINE Segment find_segment(const DecodeParams *params, const Batch *batch, uint32_t index,
                            uint32_t segments, Stretch *stretch) {
    Segment segment = {};
    for (Range range = {0, params->sequences};;) {
        int run = CEIL_DIV((uint32_t)(range.end - range.begin), 32),
            first = range.begin + lane_index() * run;
        uint32_t shortest = UINT32_MAX, longest = 0;
        uint64_t own = 0;
        Stretch last = {};
        ROLLED_FOR (int sequence = first; sequence < min32(first + run, range.end); sequence++) {
            last = stretch_of(params, batch, sequence);
            own += length_of(last);
            shortest = min(shortest, last.tiles ? last.length : UINT32_MAX);
            longest = max(longest, last.length);
        }
        uint64_t past = segment.start + sum_up_to_lane(own);
        if (segment.size == 0) {
            longest = __reduce_max_sync(ALL_LANES, longest);
            bool is_even = __reduce_min_sync(ALL_LANES, shortest) == longest;
            segment =
                cut_line(__shfl_sync(ALL_LANES, past, 31), is_even ? longest : 0, index, segments);
        }
        int lane = __popc(__ballot_sync(ALL_LANES, past <= segment.begin));
        if (lane == 32 || segment.begin >= segment.end)
            return Segment{};
        segment.start = __shfl_sync(ALL_LANES, past - own, lane);
        if (run == 1) {
            *stretch = of_lane(last, lane);
            segment.tile = (segment.begin - segment.start) / stretch->length;
            return segment;
        }
        range.begin += lane * run;
        range.end = min32(range.begin + run, range.end);
    }
}

/* A segment's part of one tile. */
typedef struct Split {
    uint32_t tile;        /* among the stretch's */
    Range keys;           /* from the start of a block on */
    int32_t index, count; /* among the segments that the tile is split over */
} Split;

/* A count of 0 leaves the tile to others: an invariant one is all for the segment that it starts
 * in.
 */
INLINE Split split_of(const Segment *segment, const Stretch *s, uint32_t tile, bool invariant) {
    uint64_t start = segment->start + (uint64_t)tile * s->length, end = start + s->length;
    if (invariant && start < segment->begin)
        return Split{};
    int origin = s->origin - OVERHEAD * TILE_COLUMNS;
    int first = max(start, segment->begin) - start,
        last = (invariant ? end : min(end, segment->end)) - start;
    Split split = {tile,
                   {origin + max32(first, OVERHEAD) * TILE_COLUMNS,
                    min32(origin + last * TILE_COLUMNS, s->seen.end)}};
    uint32_t size = min(segment->size, (uint64_t)s->length);
    split.index = CEIL_DIV(first, size);
    split.count = split.index + 1 + CEIL_DIV(s->length - last, size);
    return split;
}

#endif
