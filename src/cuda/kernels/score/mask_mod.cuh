/* mask_mod: hides the pairs of a warp's block [16, WARP_COLUMNS] in which the query does not see
 * the key. Elements are replaced, not added to, so a NaN in a hidden key goes no further. */
#ifndef CATTN_CUDA_KERNELS_SCORE_MASK_MOD_CUH
#define CATTN_CUDA_KERNELS_SCORE_MASK_MOD_CUH

#include "cuda/kernels/score/mask_bits.cuh"

/* Where the block lies among the ranges of causality, windows and chunks. A plain kernel has no
 * block info, so this says it again. */
typedef struct Edge {
    bool is_met; /* the block reaches outside the columns that unmasked_columns gave */
    const Visibility *rules;
    Grid grid;
    int own_rows[2], column; /* in the sequence: the lane's two, and the block's first */
    int rows;                /* of the warp's, all but the first so many are hidden too */
} Edge;

/* The column from which a tree mask has a say in a sequence. */
INLINE int first_draft(const Modifiers *modifiers, int queries, int keys) {
    return has(modifiers, HAS_TREE) && queries <= modifiers->tree_size ? keys - queries : INT32_MAX;
}

/* The columns in which no range and no tree hides anything from a run of rows, given what its first
 * and its last row see. */
INLINE Range unmasked_columns(const Modifiers *modifiers, Range first, Range last, int rows,
                              int columns) {
    return Range{last.begin, min32(first.end, first_draft(modifiers, rows, columns))};
}

INLINE bool reaches_outside(Range unmasked, int column) {
    return column < unmasked.begin || column + WARP_COLUMNS > unmasked.end;
}

INLINE bool needs_mask_mod(uint32_t block_kind, bool meets_edge) {
    return meets_edge || (IS_MODIFIED && block_kind & HIDES_SOME);
}

INLINE void hide_by_bits(float *scores, float hidden, const Bits *bits) {
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++) {
        uint32_t own = bits->words[side_of(i)][column_of(i) / 32] >> lane_column();
        scores[i] = own & 1U << column_of(i) % 32 ? scores[i] : hidden;
    }
}

INLINE void hide_by_ranges(float *scores, float hidden, Edge edge) {
    int begin[2], end[2]; /* counted from this lane's first column */
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Range seen = visible_columns(PART, edge.rules, edge.grid, edge.own_rows[side]);
        begin[side] = seen.begin - edge.column - lane_column();
        end[side] = row_of_side(side) < edge.rows ? seen.end - edge.column - lane_column() : 0;
    }
    if (any_lane(max(begin[0], begin[1]) > 0)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] = column_of(i) < begin[side_of(i)] ? hidden : scores[i];
    }
    if (any_lane(min(end[0], end[1]) <= column_of(WARP_COLUMNS / 2 - 1))) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            scores[i] = column_of(i) >= end[side_of(i)] ? hidden : scores[i];
    }
}

/* For a block that needs_mask_mod. `fetched` is what fetch_bits_early gave, or NULL if it was not
 * called.
 */
INLINE void mask_mod(float *scores, float hidden, WarpBlock block, const Bits *fetched, Edge edge) {
    bool has_drafts = has(block.modifiers, HAS_TREE) && edge.is_met &&
                      edge.column + WARP_COLUMNS >
                          first_draft(block.modifiers, block.info->site.rows, edge.grid.columns);
    if (CALLS(block.modifiers, HAS_MASK_MOD) && !fetched && block.block_kind & MUST_CALL) {
        call_mask_function(scores, hidden, block);
        block.block_kind &= block.modifiers->cells[OF_BLOCK_MASK].kinds ? ~0U : ~MUST_CALL;
    }
    if (IS_MODIFIED && (!IS_PROGRAMMED || has(block.modifiers, MASKED)) &&
        (block.block_kind & HIDES_SOME || has_drafts)) {
        Bits bits;
        if (fetched)
            bits = *fetched;
        else
            fetch_bits(&bits, block);
        if (block.block_kind & MUST_READ(OF_BLOCK_MASK) &&
            (!IS_PROGRAMMED || block.modifiers->cells[OF_BLOCK_MASK].kinds))
            apply_block_mask(&bits, block);
        if (has_drafts)
            apply_tree(&bits, block);
        hide_by_bits(scores, hidden, &bits);
    }
    if (!IS_MODIFIED || edge.is_met)
        hide_by_ranges(scores, hidden, edge);
}

#endif
