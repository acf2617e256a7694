/* How a decode kernel's work is shared out, from lengths that only the device knows.
 *
 * All tiles of all sequences are laid end to end, each as long as its blocks of keys and a little
 * more. That line is cut into equal shares, one for each team of thread blocks. So a long row is
 * split over the whole chip, and short ones stay whole. Every warp works out its own share. */
#ifndef CATTN_CUDA_KERNELS_DECODE_SHARES_CUH
#define CATTN_CUDA_KERNELS_DECODE_SHARES_CUH

#include "cuda/kernels/fragment.cuh"

#define COST_OF_TILE (2 * TILE_ROWS / TILE_COLUMNS) /* in blocks */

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

INLINE Stretch stretch_of(const DecodeParams *params, int sequence) {
    Stretch s = {sequence, sequence_span(&params->queries, sequence),
                 sequence_span(&params->keys, sequence)};
    if (s.queries.length == 0 || s.queries.length > params->most_queries)
        return s;
    int position = first_position(&params->rules, s.queries.length, s.keys.length);
    s.seen = keys_of_tile(&params->rules, position, s.queries.length, s.keys.length).some;
    s.tiles = params->teams_of_token;
    if (s.queries.length > params->tokens_in_tile)
        s.tiles *= CEIL_DIV(s.queries.length, params->tokens_in_tile);
    s.origin = first_column(params, s.keys, s.seen);
    s.length = COST_OF_TILE;
    if (s.seen.begin < s.seen.end)
        s.length += CEIL_DIV((uint32_t)(s.seen.end - s.origin), TILE_COLUMNS);
    return s;
}

INLINE uint64_t length_of(Stretch s) {
    return (uint64_t)s.tiles * s.length;
}

typedef struct Share {
    uint64_t begin, end, size; /* only the last is less than `size` long */
    int sequence;              /* the first that may reach into it */
    uint64_t start;            /* of that one's stretch */
} Share;

/* Where all tiles are equally long, shares that are a little larger may split none. */
INLINE uint64_t size_of_shares(uint64_t total, uint32_t shares, uint32_t shortest,
                               uint32_t longest) {
    uint64_t size = CEIL_DIV(total, shares);
    if (shortest != longest || size > INT32_MAX)
        return size;
    uint32_t whole = ROUND_UP((uint32_t)size, longest);
    return whole - size <= 2 * COST_OF_TILE ? whole : size;
}

/* Each lane adds up a run of sequences. */
INLINE Share find_share(const DecodeParams *params, uint32_t index, uint32_t shares) {
    int run = CEIL_DIV(params->sequences, 32), first = lane_index() * run;
    uint64_t own = 0;
    uint32_t shortest = UINT32_MAX, longest = 0;
#pragma unroll 2
    for (int sequence = first; sequence < min32(first + run, params->sequences); sequence++) {
        Stretch stretch = stretch_of(params, sequence);
        own += length_of(stretch);
        shortest = min(shortest, stretch.length);
        longest = max(longest, stretch.length);
    }
    uint64_t so_far = own;
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2) {
        uint64_t earlier = __shfl_up_sync(ALL_LANES, so_far, distance);
        so_far += lane_index() >= distance ? earlier : 0;
    }
    uint64_t total = __shfl_sync(ALL_LANES, so_far, 31);
    if (total == 0)
        return Share{};
    uint64_t size = size_of_shares(total, shares, __reduce_min_sync(ALL_LANES, shortest),
                                   __reduce_max_sync(ALL_LANES, longest));
    Share share = {min(index * size, total), min((index + 1) * size, total), size};
    int lane = __popc(__ballot_sync(ALL_LANES, so_far <= share.begin));
    share.sequence = lane * run;
    share.start = lane < 32 ? __shfl_sync(ALL_LANES, so_far - own, lane) : total;
    return share;
}

/* Of the stretch at share->start, those that reach into the share. */
INLINE uint32_t first_tile(const Share *share, const Stretch *s) {
    if (share->start + length_of(*s) <= share->begin)
        return s->tiles;
    return share->begin > share->start ? (share->begin - share->start) / s->length : 0;
}

INLINE bool has_tile(const Share *share, const Stretch *s, uint32_t tile) {
    return tile < s->tiles && share->start + (uint64_t)tile * s->length < share->end;
}

/* A share's part of one tile. */
typedef struct Turn {
    uint32_t tile;        /* among the stretch's */
    Range keys;           /* from the start of a block on */
    int32_t index, count; /* among the shares that the tile is split over */
} Turn;

/* A count of 0 leaves the tile to others: an invariant one is all for the share that it starts in.
 */
INLINE Turn turn_of(const Share *share, const Stretch *s, uint32_t tile, bool invariant) {
    uint64_t start = share->start + (uint64_t)tile * s->length, end = start + s->length;
    if (invariant && start < share->begin)
        return Turn{};
    int origin = s->origin - COST_OF_TILE * TILE_COLUMNS;
    int first = max(start, share->begin) - start,
        last = (invariant ? end : min(end, share->end)) - start;
    Turn turn = {tile,
                 {origin + max32(first, COST_OF_TILE) * TILE_COLUMNS,
                  min32(origin + last * TILE_COLUMNS, s->seen.end)}};
    uint32_t size = min(share->size, (uint64_t)s->length);
    turn.index = CEIL_DIV(first, size);
    turn.count = turn.index + 1 + CEIL_DIV(s->length - last, size);
    return turn;
}

#endif
