/* What the warps that modify a block of scores must know of it. The warp that loads the block works
 * that out ahead, and leaves it in a note. */
#ifndef CATTN_CUDA_KERNELS_NOTE_CUH
#define CATTN_CUDA_KERNELS_NOTE_CUH

#include "cuda/abi/grid.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/numbers.cuh"

/* Where a tile lies. Rows and columns count from the start of the sequence. */
typedef struct Site {
    int32_t sequence, head; /* a query head */
    int32_t row, rows;      /* the tile's first, and the sequence's length */
    Grid grid;
} Site;

typedef struct Note {
    Site site;
    int32_t column;    /* the block's first */
    uint32_t verdicts; /* of judge_box, with VERDICT_BITS for each group of 64 rows */
    float slope;       /* of ALiBi */
    uint64_t dropout_sources[2];
} Note;

#define VERDICT_BITS 4

INLINE uint32_t verdict_of_group(uint32_t verdicts, int group) {
    return verdicts >> VERDICT_BITS * group & (1 << VERDICT_BITS) - 1;
}

/* Fills in what follows from a note's site, and so holds for all the blocks of a tile. */
INLINE void complete_note(const Modifiers *modifiers, Note *note) {
    const Site *site = &note->site;
    if (modifiers->alibi.view.data)
        note->slope = number_of_head(&modifiers->alibi, site->sequence, site->head);
    if (!modifiers->dropout.threshold)
        return;
    uint64_t state = dropout_state(&modifiers->dropout);
    ROLLED_FOR (int side = OF_QUERIES; side <= OF_KEYS; side++)
        note->dropout_sources[side] = dropout_source(state, site->sequence, site->head, side);
}

/* The verdict on some rows of the block at `column`, as far as they exist. A tile of keys may
 * serve several `heads`. They are judged together, so that all take the same blocks. */
INLINE uint32_t judge_rows(const Modifiers *modifiers, const Site *site, int heads, int first_row,
                           int count, int column) {
    Range rows = {site->row + first_row, min32(site->row + first_row + count, site->rows)};
    Range columns = {column, min32(column + TILE_COLUMNS, site->grid.columns)};
    if (rows.begin < 0 || rows.begin >= rows.end)
        return BOX_IS_HIDDEN;
    if (!modifiers->has_cells)
        return 0;
    int first_head = site->head - site->head % heads;
    Box box = {site->sequence,
               {first_head, first_head + heads},
               ROWS_ARE_KEYS(PART) ? columns : rows,
               ROWS_ARE_KEYS(PART) ? rows : columns};
    return judge_box(modifiers->cells, box);
}

/* One of this lane's two rows in the sequence, for a warp that starts at `row` of the tile. A row
 * past the end stands for the last. */
INLINE int row_in_sequence(const Note *note, int row, int side) {
    return min32(note->site.row + row + row_of_side(side), note->site.rows - 1);
}

#endif
