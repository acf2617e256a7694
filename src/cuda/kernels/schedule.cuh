/* Which tile a persistent thread block takes next. One thread of the block asks. */
#ifndef CATTN_CUDA_KERNELS_SCHEDULE_CUH
#define CATTN_CUDA_KERNELS_SCHEDULE_CUH

#include "cuda/kernels/row_stats.cuh"
#include "cuda/kernels/score/block_info.cuh"

/* A tile's columns may be split among thread blocks. */
typedef struct ColumnSplit {
    int32_t index, count;
    int32_t partial; /* in the forward pass, the slot of the first unit's partial result */
} ColumnSplit;

/* TILE_ROWS rows: consecutive tokens of one head, or fewer of several packed heads. */
typedef struct Tile {
    Span rows, columns; /* the whole sequence */
    int32_t head;       /* the first; negative when the work is done */
    int32_t row;        /* the first token, within the sequence; see place_tile */
    Range seen;         /* the columns that any of the rows sees */
    int32_t sequence;
    ColumnSplit split;

    /* Its blocks, but for any that a mask hides, and where the first begins. With a mask, each
     * group needs a run of them. */
    int32_t blocks, first_column;
    Range runs[GROUPS];
} Tile;

/* In a backward pass in fp16, all of a tile's queries have the same. NULL if there are none. */
INLINE const float *find_dscore_scale(const AttentionParams *params, const Tile *tile) {
    Span queries = ROWS_ARE_KEYS(PART) ? tile->columns : tile->rows;
    if (PART == FORWARD || !DTYPE_IS_FP16 || tile->head < 0 || queries.length <= 0)
        return NULL;
    const Place first = {queries.batch, queries.start, tile->head * repeats_of(&params->schedule)};
    return row_stat(&params->backward.row_stats, first, DSCORE_SCALE);
}

/* The last entry that starts at or before `tile`. It is not before the `latest` that this block
 * found, and each entry has a tile, which bounds the search. */
INLINE const Entry *find_entry(const TileQueue *queue, int32_t *latest, int32_t tile) {
    const Entry *entries = (const Entry *)(queue + 1);
    int32_t low = *latest;
    int32_t end = low + 1 + min32(queue->entries - 1 - low, tile - entries[low].first_tile);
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

/* Orders the tiles of `lines` heads of equal length. Heads go in sections whose streamed tensors
 * fit in the L2 cache together. A section gives out each head's tile that a causal mask leaves
 * longest, then each one's next, and so on, which leaves short tiles to fill the end.
 * With heads a to e of two tiles, in sections of two, the order is e1 e0, d1 c1 d0 c0, b1 a1 b0 a0.
 * The last few sections become one, whose short tiles keep the chip busy while its longest run.
 * Returns the line, and sets the tile's first row. */
INLINE uint32_t place_tile(const Schedule *schedule, uint32_t index, uint32_t lines, Tile *tile) {
    uint32_t unit = tokens_in(&schedule->packing, ROW_UNIT);
    uint32_t groups = CEIL_DIV(tile->rows.length, unit), tiles = CEIL_DIV(groups, GROUPS);
    if (tile->split.count > 1) { /* tiles that stream the same columns stay together */
        tile->split.index = index / (lines * tiles);
        index %= lines * tiles;
        tile->split.partial =
            (tile->split.partial + index * tile->split.count + tile->split.index) * GROUPS;
    }
    uint32_t streams = max(schedule->section_columns / (uint32_t)max(tile->columns.length, 1), 1U);
    /* Unsigned: short of registers, ptxas has miscompiled a signed quotient of two parameters. */
    uint32_t sharers = (uint32_t)schedule->sharers / (uint32_t)packed_heads(&schedule->packing);
    uint32_t section = min((uint64_t)streams * sharers, (uint64_t)lines);

    /* Counting from the end makes the odd section the first, where its size matters least. */
    uint32_t left = lines * tiles - 1 - min(index, lines * tiles - 1);
    uint32_t first_line = left / (section * tiles) * section;
    if (first_line * tiles < schedule->last_section) {
        section *= CEIL_DIV(schedule->last_section, section * tiles);
        first_line = 0;
    }
    uint32_t width = min(section, lines - first_line), place = left - first_line * tiles;

    /* Likewise the tile with idle warpgroups is the shortest: of queries, one that starts below 0.
     */
    uint32_t longer = tiles - 1 - place / width;
    tile->row = ROWS_ARE_KEYS(PART) ? longer * TILE_ROWS : (groups - (longer + 1) * GROUPS) * unit;
    return first_line + place % width;
}

INLINE void find_seen(const Schedule *schedule, Tile *tile) {
    Grid grid = grid_of(PART, &schedule->rules, tile->rows.length, tile->columns.length);
    int32_t end = min32(tile->row + tokens_in(&schedule->packing, TILE_ROWS), tile->rows.length);
    tile->seen.begin = visible_columns(PART, &schedule->rules, grid, max32(tile->row, 0)).begin;
    tile->seen.end = visible_columns(PART, &schedule->rules, grid, end - 1).end;
}

/* Blocks claim tiles from the tile queue as they become free, or without one take them in a fixed
 * order. `round` counts this block's tiles. */
INLINE Tile next_tile(const Schedule *schedule, uint32_t round, int32_t *latest_entry) {
    /* The forward's blocks all start at once, so their first tiles can be given. */
    uint32_t given = PART == FORWARD ? gridDim.x : 0, index = round * gridDim.x + blockIdx.x;
    if (schedule->queue && index >= given)
        index = given + atomicAdd(&schedule->queue->claimed, 1);

    Tile tile = {{0, 0, schedule->rows.tokens}, {0, 0, schedule->columns.tokens}, -1};
    tile.split.count = schedule->column_splits;
    uint32_t heads = schedule->heads;
    bool sorted = PART == FORWARD ? is_sorted(schedule) : schedule_is_ragged(schedule);
    if (index >= (sorted ? schedule->queue->tiles : schedule->most_tiles) * heads)
        return tile;
    if (sorted) {
        const Entry *entry = find_entry(schedule->queue, latest_entry, index / heads);
        tile.sequence = entry->sequence;
        tile.rows = entry->rows;
        tile.columns = entry->columns;
        tile.split = ColumnSplit{0, entry->column_splits, (int32_t)(entry->first_partial * heads)};
        index -= entry->first_tile * heads;
    }
    uint32_t line =
        place_tile(schedule, index, sorted ? heads : schedule->sequences * heads, &tile);
    if (IS_MODIFIED && schedule->head_by_head)
        line = line % schedule->sequences * heads + line / schedule->sequences;
    tile.head = line % heads * packed_heads(&schedule->packing);
    tile.sequence += line / heads;
    tile.rows.batch += line / heads;
    tile.columns.batch += line / heads;
    find_seen(schedule, &tile);
    return tile;
}

/* In a ragged batch that is not sorted, next_tile places a tile as if its sequence had all the
 * tokens. It keeps its distance from the end, and may be left with no rows. */
INLINE void fit_to_sequence(const Schedule *schedule, Tile *tile) {
    if (PART != FORWARD || schedule->queue || !schedule_is_ragged(schedule) || tile->head < 0)
        return;
    uint32_t unit = tokens_in(&schedule->packing, ROW_UNIT);
    tile->row -= CEIL_DIV(tile->rows.length, unit) * unit;
    tile->rows = sequence_span(&schedule->rows, tile->sequence);
    tile->row += CEIL_DIV(tile->rows.length, unit) * unit;
    tile->columns = sequence_span(&schedule->columns, tile->sequence);
    find_seen(schedule, tile);
    if (tile->row + tokens_in(&schedule->packing, TILE_ROWS) <= 0)
        tile->seen = Range{};
}

INLINE int blocks_between(int begin, int end) {
    return CEIL_DIV((uint32_t)(end - begin), TILE_COLUMNS);
}

INLINE int aligned_origin(const Tile *tile) {
    return tile->seen.begin - tile->seen.begin % TILE_COLUMNS;
}

/* Cuts what the tile sees into blocks from `origin` on, and keeps those of its split. A cut lies
 * between two blocks, so it needs no mask. */
INLINE void find_blocks(Tile *tile, int origin) {
    Range *seen = &tile->seen;
    if (IS_INVARIANT && tile->split.count > 1) {
        *seen = piece_of_fixed_splits(*seen, tile->split.index, tile->split.count);
        origin = seen->begin < seen->end ? aligned_origin(tile) : seen->end;
    }
    tile->first_column = origin;
    tile->blocks = blocks_between(origin, seen->end);
    if (tile->split.count == 1 || IS_INVARIANT)
        return;
    int each = CEIL_DIV((uint32_t)tile->blocks, tile->split.count);
    int first = min32(tile->split.index * each, tile->blocks);
    tile->first_column += first * TILE_COLUMNS;
    tile->blocks = min32(each, tile->blocks - first);
    seen->end = min32(seen->end, tile->first_column + tile->blocks * TILE_COLUMNS);
    seen->begin = min32(max32(seen->begin, tile->first_column), seen->end);
}

/* The backward's splits each have a head of their own in the outputs, which gather.cu adds up. */
INLINE int output_head(const Tile *tile) {
    return PART == FORWARD ? tile->head : tile->head * tile->split.count + tile->split.index;
}

/* Of a unit of a forward tile, which may have no tokens. */
INLINE Heading heading_of(PackedTile unit, ColumnSplit split, float value_scale) {
    return Heading{unit, split.index, unit.tokens > 0 ? split.count : 0, value_scale};
}

/* With the first of the tile's query heads. */
INLINE Site site_of(const Schedule *schedule, const Tile *tile) {
    return Site{tile->sequence, tile->head * repeats_of(schedule), tile->row, tile->rows.length,
                grid_of(PART, &schedule->rules, tile->rows.length, tile->columns.length)};
}

#endif
