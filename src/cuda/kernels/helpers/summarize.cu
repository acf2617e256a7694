/* Sorts the cells of a mask or a bias into kinds, and packs a mask into bits. A warp takes a cell.
 */
#include "cuda/abi/modifiers.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"

#define WARPS (SUMMARIZE_THREADS / 32)

typedef struct Cell {
    const SummarizeParams *params;
    const char *corner;
    int last_row, last_column; /* that exist */
    bool has_pieces;           /* its rows can be read 16 bytes at a time */
} Cell;

INLINE const char *element_of(const Cell *cell, int row, int column) {
    const View *tensor = &cell->params->tensor;
    return cell->corner + min32(row, cell->last_row) * tensor->token_stride +
           min32(column, cell->last_column) * tensor->dim_stride;
}

INLINE uint8_t kind_from(bool not_hidden, bool not_full) {
    return !any_lane(not_hidden) ? HIDDEN : !any_lane(not_full) ? FULL : PARTIAL;
}

/* A bit for each byte that is not 0. The product gathers the bytes' top bits. */
INLINE uint32_t four_bits(uint32_t bytes) {
    uint32_t tops = ((bytes & 0x7f7f7f7f) + 0x7f7f7f7f | bytes) & 0x80808080;
    return tops * 0x00204081 >> 28;
}

/* Each lane packs 16 keys at a time, so that the warp reads whole rows. */
INLINE void pack_mask(const Cell *cell, uint16_t packed[SUMMARY_CELL][4]) {
    int quarter = lane_index() % 4, first_row = lane_index() / 4;
    if (cell->has_pieces) {
        uint4 pieces[SUMMARY_CELL / 8];
        UNROLLED_FOR (int i = 0; i < SUMMARY_CELL / 8; i++)
            pieces[i] = __ldcs((const uint4 *)element_of(cell, first_row + 8 * i, 0) + quarter);
        UNROLLED_FOR (int i = 0; i < SUMMARY_CELL / 8; i++)
            packed[first_row + 8 * i][quarter] =
                four_bits(pieces[i].x) | four_bits(pieces[i].y) << 4 | four_bits(pieces[i].z) << 8 |
                four_bits(pieces[i].w) << 12;
        return;
    }
    ROLLED_FOR (int row = first_row; row < SUMMARY_CELL; row += 8) {
        uint32_t bits = 0;
        UNROLLED_FOR (int bit = 0; bit < 16; bit++)
            bits |= (*element_of(cell, row, 16 * quarter + bit) != 0) << bit;
        packed[row][quarter] = bits;
    }
}

/* The warp holds 32 x 32 bits, a row in each lane. */
INLINE uint32_t transpose_bits(uint32_t row) {
    uint32_t column = 0;
    UNROLLED_FOR (int bit = 0; bit < 32; bit++) {
        uint32_t bits = __ballot_sync(ALL_LANES, row >> bit & 1);
        column = lane_index() == bit ? bits : column;
    }
    return column;
}

INLINE uint8_t summarize_mask(const Cell *cell, uint32_t *bits) {
    __shared__ uint16_t of_warps[WARPS][SUMMARY_CELL][4];
    uint16_t(*packed)[4] = of_warps[threadIdx.x / 32];
    __syncwarp();
    pack_mask(cell, packed);
    __syncwarp();
    uint32_t squares[4], some = 0, all = ~0U; /* [half of the queries][half of the keys] */
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        const uint16_t *halves = &packed[i / 2 * 32 + lane_index()][i % 2 * 2];
        squares[i] = halves[0] | (uint32_t)halves[1] << 16;
        some |= squares[i];
        all &= squares[i];
    }
    uint8_t kind = kind_from(some != 0, all != ~0U);
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        bits[i % 2 * SUMMARY_CELL + i / 2 * 32 + lane_index()] = squares[i];
        bits[CELL_WORDS / 2 + i / 2 * SUMMARY_CELL + i % 2 * 32 + lane_index()] =
            kind == PARTIAL ? transpose_bits(squares[i]) : squares[i];
    }
    return kind;
}

/* The bits in which the elements so far differ from -infinity, and from 0. */
typedef struct Tally {
    uint32_t not_hidden, not_full;
} Tally;

INLINE void count_word(Tally *tally, const Cell *cell, uint32_t word) {
    tally->not_hidden |= word ^ cell->params->minus_infinity;
    tally->not_full |= word & cell->params->magnitude;
}

INLINE void count_row(Tally *tally, const Cell *cell, int row) {
    UNROLLED_FOR (int column = 0; column < SUMMARY_CELL; column += 32) {
        const char *from = element_of(cell, row, column + lane_index());
        count_word(tally, cell,
                   cell->params->element_bytes == 4 ? *(const uint32_t *)from
                                                    : *(const uint16_t *)from * 0x10001U);
    }
}

/* One row settles most cells of a learned bias. */
INLINE uint8_t summarize_bias(const Cell *cell) {
    Tally tally = {};
    count_row(&tally, cell, 0);
    if (kind_from(tally.not_hidden, tally.not_full) == PARTIAL)
        return PARTIAL;
    int in_row = SUMMARY_CELL * cell->params->element_bytes / 16, rows_at_once = 32 / in_row;
    if (cell->has_pieces) {
#pragma unroll 8
        for (int row = lane_index() / in_row; row < SUMMARY_CELL; row += rows_at_once) {
            uint4 piece = ((const uint4 *)element_of(cell, row, 0))[lane_index() % in_row];
            count_word(&tally, cell, piece.x), count_word(&tally, cell, piece.y);
            count_word(&tally, cell, piece.z), count_word(&tally, cell, piece.w);
        }
    } else {
        for (int row = 1; row <= cell->last_row; row++)
            count_row(&tally, cell, row);
    }
    return kind_from(tally.not_hidden, tally.not_full);
}

extern "C" __global__ void __launch_bounds__(SUMMARIZE_THREADS)
    KERNEL(const __grid_constant__ SummarizeParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    const Extent *cells = &params.cells;
    for (uint64_t index = (uint64_t)blockIdx.x * WARPS + threadIdx.x / 32;
         index < cells->rows * cells->dim; index += (uint64_t)gridDim.x * WARPS) {
        uint64_t row = index / cells->dim, line = row / cells->tokens;
        int query = (row - line * cells->tokens) * SUMMARY_CELL;
        int key = (index - row * cells->dim) * SUMMARY_CELL;
        Cell cell = {&params,
                     view_row(&params.tensor, line / cells->heads, query, line % cells->heads) +
                         key * params.tensor.dim_stride,
                     min32(params.queries - query, SUMMARY_CELL) - 1,
                     min32(params.keys - key, SUMMARY_CELL) - 1,
                     params.has_aligned_rows && key + SUMMARY_CELL <= params.keys};
        uint8_t kind = params.bits ? summarize_mask(&cell, params.bits + index * CELL_WORDS)
                                   : summarize_bias(&cell);
        if (lane_index() == 0)
            params.kinds[index] = kind;
    }
}
