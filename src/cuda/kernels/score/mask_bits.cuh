/* What a mask, a block mask or a tree mask lets through of a warp's block, as bits. */
#ifndef CATTN_CUDA_KERNELS_SCORE_MASK_BITS_CUH
#define CATTN_CUDA_KERNELS_SCORE_MASK_BITS_CUH

#include "cuda/kernels/score/block_kinds.cuh"

#define HIDES_SOME (BOX_IS_HIDDEN | MUST_READ(OF_MASK) | MUST_READ(OF_BLOCK_MASK))
#define BLOCK_WORDS CEIL_DIV(WARP_COLUMNS, 32)

/* A lane's two rows of a block. Bit b of word w is set if column 32 w + b is visible. */
typedef struct Bits {
    uint32_t words[2][BLOCK_WORDS];
} Bits;

/* Clears the bits of a lane's own columns where a row of booleans is false. Its element 0 lies
 * `before` columns ahead of the block, and it has no say outside its `size`. */
INLINE void apply_booleans(uint32_t words[BLOCK_WORDS], const char *row, int64_t stride, int before,
                           int size) {
    const int loads_in_flight =
        HAS_SUMMARIES ? 1 : 8; /* those kernels have no registers to spare */
    UNROLLED_FOR (int word = 0; word < BLOCK_WORDS; word++) {
#pragma unroll loads_in_flight
        for (int i = 0; i < min32(WARP_COLUMNS, 32) / 4; i++) {
            uint32_t bit = lane_column() + i / 2 * 8 + i % 2, element = before + 32 * word + bit;
            if (element < size && !row[element * stride])
                words[word] &= ~(1U << bit);
        }
    }
}

INLINE void read_mask(Bits *bits, WarpBlock block) {
    const View *mask = &block.modifiers->mask;
    const Site *site = &block.info->site;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        OwnRow row = own_row_of(block, side);
        apply_booleans(bits->words[side],
                       view_row(mask, site->sequence, row_to_read(block, side), row.head),
                       mask->dim_stride, block.info->column, site->grid.columns);
    }
}

INLINE void read_summary(Bits *bits, WarpBlock block) {
    const BlockInfo *info = block.info;
    Plane plane = plane_of(&block.modifiers->cells[OF_MASK], &info->site);
    const OwnRow rows[2] = {own_row_of(block, 0),
                            own_row_of(block, 1)}; /* in one cell that exists */
    const int64_t head_words = block.modifiers->cells[OF_MASK].head_stride * CELL_WORDS;
    const uint32_t *of_cell =
        block.modifiers->mask_bits +
        (plane.start + (uint32_t)rows[0].index / SUMMARY_CELL * plane.row_stride) * CELL_WORDS +
        ROWS_ARE_KEYS(PART) * CELL_WORDS / 2;
    const uint32_t *of_row = of_cell + (rows[0].head - info->site.head) * head_words +
                             (uint32_t)rows[0].index % SUMMARY_CELL;
    int64_t to_second_row =
        (rows[1].head - rows[0].head) * head_words + (rows[1].index - rows[0].index);
    UNROLLED_FOR (int word = 0; word < BLOCK_WORDS; word++) {
        uint32_t column = min32(info->column + 32 * word, info->site.grid.columns - 1);
        const uint32_t *from = of_row + column / SUMMARY_CELL * plane.column_stride * CELL_WORDS +
                               column % SUMMARY_CELL / 32 * SUMMARY_CELL;
        UNROLLED_FOR (int side = 0; side < 2; side++)
            bits->words[side][word] =
                __ldg(from + side * to_second_row) >> (WARP_COLUMNS < 32 ? column % 32 : 0);
    }
}

/* From a summary this only starts the loads, so it can be called well before the bits are needed.
 */
INLINE void fetch_bits(Bits *bits, WarpBlock block) {
    UNROLLED_FOR (int i = 0; i < 2 * BLOCK_WORDS; i++)
        bits->words[i % 2][i / 2] = block.block_kind & BOX_IS_HIDDEN ? 0 : ~0U;
    if (!(block.block_kind & MUST_READ(OF_MASK)))
        return;
    if (HAS_SUMMARIES)
        read_summary(bits, block);
    else
        read_mask(bits, block);
}

INLINE void apply_mask_function(Bits *bits, WarpBlock block) {
    uint32_t words[8];
    find_mask_function_bits(words, block);
    UNROLLED_FOR (int i = 0; i < 2 * BLOCK_WORDS; i++)
        bits->words[i % 2][i / 2] &= words[i] << lane_column();
}

/* For a kernel that does so while it waits for a product. A mask function is called then too. */
INLINE void fetch_bits_early(Bits *bits, WarpBlock block) {
    fetch_bits(bits, block);
    if (CALLS(block.modifiers, HAS_MASK_MOD) && block.block_kind & MUST_CALL)
        apply_mask_function(bits, block);
}

/* The bits of a word from `bit` on, which may lie outside it. */
INLINE uint32_t bits_from(int bit) {
    return __funnelshift_lc(0, ~0U, max32(bit, 0));
}

INLINE void apply_block_mask(Bits *bits, WarpBlock warp) {
    const Cells *blocks = &warp.modifiers->cells[OF_BLOCK_MASK];
    const BlockInfo *info = warp.info;
    Plane plane = plane_of(blocks, &info->site);
    int first = info->column, end = min32(first + WARP_COLUMNS, info->site.grid.columns);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const uint8_t *block =
            blocks->kinds + plane.start +
            (own_row_of(warp, side).head - info->site.head) * blocks->head_stride +
            row_to_read(warp, side) / plane.rows * plane.row_stride +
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

/* A sequence's drafts are its last keys, one for each query. */
INLINE void apply_tree(Bits *bits, WarpBlock block) {
    const View *tree = &block.modifiers->tree;
    const Site *site = &block.info->site;
    UNROLLED_FOR (int side = 0; side < 2; side++)
        apply_booleans(
            bits->words[side], view_row(tree, site->sequence, row_to_read(block, side), 0),
            tree->dim_stride, block.info->column - (site->grid.columns - site->rows), site->rows);
}

#endif
