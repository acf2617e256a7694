/* What the warps that modify a block of scores must know of it. On Hopper, the warp that loads the
 * block works that out ahead. */
#ifndef CATTN_CUDA_KERNELS_NOTE_CUH
#define CATTN_CUDA_KERNELS_NOTE_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/numbers.cuh"
#include "cuda/kernels/variant.cuh"

/* Whether the problem has this, which is known to be false if the kernel has not. */
INLINE bool has(const Modifiers *modifiers, uint32_t feature) {
    return FEATURES & feature && modifiers->has & feature;
}

INLINE float dropout_factor(const Modifiers *modifiers) {
    return FEATURES & HAS_DROPOUT ? modifiers->dropout.factor : 1;
}

/* Where a tile lies. Rows and columns count from the start of the sequence. */
typedef struct Site {
    int32_t sequence, head; /* a query head */
    int32_t row, rows;      /* the tile's first, and the sequence's length */
    Grid grid;
} Site;

typedef struct Note {
    Site site;
    int32_t column;    /* the block's first */
    uint32_t verdicts; /* see verdicts.cuh */
    float slope;       /* of ALiBi */
    uint64_t dropout_sources[2];
} Note;

/* Fills in what follows from a note's site, and so holds for all the blocks of a tile. */
INLINE void complete_note(const Modifiers *modifiers, Note *note) {
    const Site *site = &note->site;
    if (has(modifiers, HAS_ALIBI))
        note->slope = number_of_head(&modifiers->alibi, site->sequence, site->head);
    if (!has(modifiers, HAS_DROPOUT))
        return;
    uint64_t state = dropout_state(&modifiers->dropout);
    UNROLLED_FOR (int side = OF_QUERIES; side <= OF_KEYS; side++)
        note->dropout_sources[side] = dropout_source(state, site->sequence, site->head, side);
}

/* One of this lane's two rows in the sequence, for a warp that starts at `row` of the tile. A row
 * past the end stands for the last. */
INLINE int row_in_sequence(const Note *note, int row, int side) {
    return min32(note->site.row + row + row_of_side(side), note->site.rows - 1);
}

#endif
