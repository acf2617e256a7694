/* Hides what a mask or a block mask does not let through, in a block where they are partial. */
#ifndef CATTN_CUDA_KERNELS_MASK_BITS_CUH
#define CATTN_CUDA_KERNELS_MASK_BITS_CUH

#include "cuda/kernels/verdicts.cuh"

#define HIDES_SOME (BOX_IS_HIDDEN | MUST_READ(OF_MASK) | MUST_READ(OF_BLOCK_MASK))
#define BLOCK_WORDS CEIL_DIV(WARP_COLUMNS, 32)

/* A lane's two rows of a block. Bit b of word w is set if column 32 w + b is visible. */
typedef struct Bits {
    uint32_t words[2][BLOCK_WORDS];
} Bits;

/* Only starts the loads, so it can be called well before the bits are needed. */
INLINE void fetch_bits(Bits *bits, const Modifiers *modifiers, const Note *note, uint32_t verdict,
                       int row) {
    UNROLLED_FOR (int i = 0; i < 2 * BLOCK_WORDS; i++)
        bits->words[i % 2][i / 2] = verdict & BOX_IS_HIDDEN ? 0 : ~0U;
    if (!(verdict & MUST_READ(OF_MASK)))
        return;
    Plane plane = plane_of(&modifiers->cells[OF_MASK], &note->site);
    uint32_t own_row = note->site.row + row + row_of_side(0); /* in a cell that exists */
    const uint32_t *of_row =
        modifiers->mask_bits +
        (plane.start + own_row / SUMMARY_CELL * plane.row_stride) * CELL_WORDS +
        ROWS_ARE_KEYS(PART) * CELL_WORDS / 2 + own_row % SUMMARY_CELL;
    UNROLLED_FOR (int word = 0; word < BLOCK_WORDS; word++) {
        uint32_t column = min32(note->column + 32 * word, note->site.grid.columns - 1);
        const uint32_t *from = of_row + column / SUMMARY_CELL * plane.column_stride * CELL_WORDS +
                               column % SUMMARY_CELL / 32 * SUMMARY_CELL;
        UNROLLED_FOR (int side = 0; side < 2; side++)
            bits->words[side][word] =
                __ldg(from + 8 * side) >> (WARP_COLUMNS < 32 ? column % 32 : 0);
    }
}

/* The bits of a word from `bit` on, which may lie outside it. */
INLINE uint32_t bits_from(int bit) {
    return __funnelshift_lc(0, ~0U, max32(bit, 0));
}

INLINE void apply_block_mask(Bits *bits, const Cells *blocks, const Note *note, int row) {
    Plane plane = plane_of(blocks, &note->site);
    int first = note->column, end = min32(first + WARP_COLUMNS, note->site.grid.columns);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const uint8_t *block = blocks->kinds + plane.start +
                               row_in_sequence(note, row, side) / plane.rows * plane.row_stride +
                               first / plane.columns * plane.column_stride;
        ROLLED_FOR (int left = -(first % plane.columns); left < end - first;
                    left += plane.columns, block += plane.column_stride) {
            uint32_t hidden = *block ? 0 : ~0U;
            UNROLLED_FOR (int word = 0; word < BLOCK_WORDS; word++)
                bits->words[side][word] &= ~(hidden & bits_from(left - 32 * word) &
                                             ~bits_from(left + plane.columns - 32 * word));
        }
    }
}

/* Puts `hidden` into what is not visible of a warp's block [16, WARP_COLUMNS]. */
INLINE void hide_by_bits(float *block, float hidden, Bits *bits, const Modifiers *modifiers,
                         const Note *note, uint32_t verdict, int row) {
    if (verdict & MUST_READ(OF_BLOCK_MASK))
        apply_block_mask(bits, &modifiers->cells[OF_BLOCK_MASK], note, row);
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
        uint32_t own = bits->words[side_of(i)][column_of(i) / 32] >> lane_column();
        block[i] = own & 1U << column_of(i) % 32 ? block[i] : hidden;
    }
}

#endif
