/* Which tile of queries a persistent thread block takes next. One thread of the block asks. */
#ifndef CATTN_CUDA_KERNELS_SCHEDULE_CUH
#define CATTN_CUDA_KERNELS_SCHEDULE_CUH

#include "cuda/abi/params.h"
#include "cuda/ptx/barrier.cuh"

/* TILE_QUERIES consecutive queries of one head. */
typedef struct Tile {
    Span queries, keys; /* the whole sequence */
    int32_t head;       /* negative when the work is done */
    int32_t query;      /* the first, within the sequence; see place_tile */
    Range seen;         /* the keys that any of the queries sees */
} Tile;

/* A block's first tile is given. With an agenda it claims the others as it becomes free. */
INLINE uint32_t claim_tile(const Work *work, uint32_t round) {
    if (work->agenda && round > 0)
        return gridDim.x + atomicAdd(&work->agenda->claimed, 1);
    return round * gridDim.x + blockIdx.x;
}

/* The last entry that starts at or before `tile`. It is not before the `latest` that this block
 * found, and each entry has a tile, which bounds the search. */
INLINE const Entry *find_entry(const Agenda *agenda, int32_t *latest, int32_t tile) {
    const Entry *entries = (const Entry *)(agenda + 1);
    int32_t low = *latest;
    int32_t end = low + 1 + min32(agenda->entries - 1 - low, tile - entries[low].first_tile);
    while (end - low > 1) {
        int32_t middle = low + (end - low) / 2;
        if (entries[middle].first_tile <= tile)
            low = middle;
        else
            end = middle;
    }
    *latest = low;
    return entries + low;
}

/* Orders the tiles of `lines` heads of equal length. Heads go in sections whose K and V fit in the
 * L2 cache together. A section gives out each head's last tile, then each one's last but one, and
 * so on: under a causal mask that is longest first, which leaves short tiles to fill the end.
 * Returns the line, and sets the tile's queries. */
INLINE uint32_t place_tile(const Work *work, uint32_t index, uint32_t lines, Tile *tile) {
    uint32_t groups = CEIL_DIV(tile->queries.length, GROUP_QUERIES);
    uint32_t tiles = CEIL_DIV(groups, TILE_QUERIES / GROUP_QUERIES);
    uint32_t kv_heads = max(work->section_keys / (uint32_t)max(tile->keys.length, 1), 1U);
    uint32_t section = min((uint64_t)kv_heads * work->heads_per_kv_head, (uint64_t)lines);

    /* Counting from the end makes the odd section the first, where its size matters least. */
    uint32_t left = lines * tiles - 1 - min(index, lines * tiles - 1);
    uint32_t first_line = left / (section * tiles) * section;
    uint32_t width = min(section, lines - first_line), place = left - first_line * tiles;

    /* For the same reason the tile with idle warpgroups is the first, and starts below 0. */
    tile->query = groups * GROUP_QUERIES - (tiles - place / width) * TILE_QUERIES;
    return first_line + place % width;
}

/* `round` counts this block's tiles. After round 0, the previous kernel must have been awaited. */
INLINE Tile next_tile(const Work *work, uint32_t round, int32_t *latest_entry) {
    Tile tile = {{0, 0, work->queries.tokens}, {0, 0, work->keys.tokens}, -1};
    uint32_t index = claim_tile(work, round), heads = work->heads;
    bool ragged = work_is_ragged(work);
    if (ragged)
        await_previous_kernel(); /* the planner */
    if (index >= (ragged ? work->agenda->tiles : work->most_tiles) * heads)
        return tile;

    if (ragged) {
        const Entry *entry = find_entry(work->agenda, latest_entry, index / heads);
        tile.queries = entry->queries;
        tile.keys = entry->keys;
        index -= entry->first_tile * heads;
    }
    uint32_t line = place_tile(work, index, ragged ? heads : work->sequences * heads, &tile);
    tile.head = line % heads;
    tile.queries.batch += line / heads;
    tile.keys.batch += line / heads;

    int32_t first = max32(tile.query, 0);
    int32_t count = min32(tile.query + TILE_QUERIES, tile.queries.length) - first;
    int32_t position = first_position(&work->rules, tile.queries.length, tile.keys.length) + first;
    tile.seen = keys_of_tile(&work->rules, position, count, tile.keys.length).some;
    return tile;
}

#endif
