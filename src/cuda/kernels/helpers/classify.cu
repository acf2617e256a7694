/* Sorts the cells of a mask function into kinds, by calling it on every pair. A warp takes a cell.
 * Pairs past the end of a sequence count too, which at worst makes a cell partial. */
#define FEATURES (HAS_MASK_MOD | HAS_SCORE_MOD)
#define PART FORWARD
#define TILE_ROWS SUMMARY_CELL
#define TILE_COLUMNS SUMMARY_CELL

#include "cuda/kernels/score/functions.cuh"

#define WARPS (CLASSIFY_THREADS / 32)

INLINE uint8_t classify_cell(const BlockInfo *info) {
    const uint32_t own_columns = 0x03030303;
    uint32_t some = 0, all = own_columns;
    UNROLLED_FOR (int row = 0; row < SUMMARY_CELL; row += 16) {
        uint32_t words[8];
        find_mask_function_bits(words, WarpBlock{NULL, info, 0, row});
        UNROLLED_FOR (int i = 0; i < 2 * SUMMARY_CELL / 32; i++) {
            some |= words[i];
            all &= words[i];
        }
    }
    return !any_lane(some) ? HIDDEN : any_lane(all != own_columns) ? PARTIAL : FULL;
}

INLINE bool is_ruled_out(const ClassifyParams *params, const BlockInfo *info) {
    const Site *site = &info->site;
    const Box box = {site->sequence,
                     {site->head, site->head + 1},
                     {site->row, min32(site->row + SUMMARY_CELL, site->rows)},
                     {info->column, min32(info->column + SUMMARY_CELL, site->grid.columns)}};
    Range seen = keys_of_tile(&params->rules, site->grid.origin + site->row,
                              box.queries.end - site->row, site->grid.columns)
                     .some;
    return seen.begin >= box.keys.end || seen.end <= box.keys.begin ||
           kind_of_box(&params->block_mask, box) == HIDDEN;
}

/* The last that starts at or before the line. */
INLINE int sequence_of_line(const ClassifyParams *params, const Sequences *queries, int64_t line) {
    if (!queries->offsets)
        return line / CEIL_DIV(queries->tokens, SUMMARY_CELL);
    int sequence = 0;
    for (int step = 1 << (31 - __clz(params->sequences)); step > 0; step /= 2)
        if (step < params->sequences - sequence && lines_before(queries, sequence + step) <= line)
            sequence += step;
    return sequence;
}

INLINE void classify_line(const ClassifyParams *params, int head, int64_t line, int share) {
    const Sequences of_queries = function_summary().queries, *side = &of_queries;
    const int sequence = sequence_of_line(params, side, line);
    const int queries = params->sequences ? sequence_span(side, sequence).length : side->tokens;
    const int keys =
        params->sequences ? sequence_span(&params->keys, sequence).length : params->keys.tokens;
    const Cells cells = cells_of_mask_function(sequence);
    line -= side->offsets ? lines_before(side, sequence)
                          : (int64_t)sequence * CEIL_DIV(side->tokens, SUMMARY_CELL);
    if (line < 0 || line * SUMMARY_CELL >= queries)
        return;
    uint8_t *kinds = (uint8_t *)cells.kinds + sequence * cells.sequence_stride +
                     head * cells.head_stride + line * cells.query_stride;
    BlockInfo info = {Site{sequence, head, (int)line * SUMMARY_CELL, queries,
                           grid_of(PART, &params->rules, queries, keys)}};
    ROLLED_FOR (int cell = share * WARPS + threadIdx.x / 32; cell < CEIL_DIV(keys, SUMMARY_CELL);
                cell += params->shares * WARPS) {
        info.column = cell * SUMMARY_CELL;
        uint8_t kind = is_ruled_out(params, &info) ? HIDDEN : classify_cell(&info);
        if (lane_index() == 0)
            kinds[cell] = kind;
    }
}

extern "C" __global__ void __launch_bounds__(CLASSIFY_THREADS)
    KERNEL(const __grid_constant__ ClassifyParams params) {
    const uint64_t lines = params.heads * params.lines;
    ROLLED_FOR (uint64_t line = blockIdx.x / params.shares; line < lines;
                line += gridDim.x / params.shares)
        classify_line(&params, line / params.lines, line % params.lines,
                      blockIdx.x % params.shares);
}
