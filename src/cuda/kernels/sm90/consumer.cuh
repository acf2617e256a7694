/* What a warpgroup does with the tensor cores, and how it keeps in step with the producers. */
#ifndef CATTN_CUDA_KERNELS_SM90_CONSUMER_CUH
#define CATTN_CUDA_KERNELS_SM90_CONSUMER_CUH

#include "cuda/kernels/dropout.cuh"
#include "cuda/kernels/mask.cuh"
#include "cuda/kernels/mask_bits.cuh"
#include "cuda/kernels/sm90/shared.cuh"
#include "cuda/ptx/wgmma.cuh"

/* A multiprocessor has 512 registers for each thread of a warpgroup. */
#define PRODUCER_REGISTERS (GROUPS == 2 ? 40 : 32)
#define CONSUMER_REGISTERS (WIDENS ? 216 : GROUPS == 2 ? 232 : 160)
static_assert(!WIDENS || GROUPS == 2, "the wideners have a third group's registers");

/* How many resident columns there is room to hold, beside this many registers of other matrices. */
#define ROOM_TO_HOLD(matrices)                                                                     \
    ((CONSUMER_REGISTERS - (IS_MODIFIED ? 56 : 32) - (matrices)) / 4 * 16)

typedef struct Consumer {
    const AttentionParams *params;
    Shared *shared;
    const Task *task;
    Range unmasked;  /* the task's */
    uint32_t buffer; /* the task's resident rows, and then its outputs */
    uint32_t step;   /* blocks of columns so far, over all tiles */
    int column;      /* the block's first */
    int repeat;      /* which of the task's streamed heads */
    int group, row;  /* row: the warp's first, within the group */

    /* Of the block, if IS_MODIFIED. */
    uint32_t verdict;
    Bits bits;
} Consumer;

INLINE void await_block(const Consumer *c, int which, uint32_t step) {
    await_full(RING(c->shared->stream_gates[which]), step);
}

INLINE void release_block(const Consumer *c, int which, uint32_t step) {
    release_as_warp(RING(c->shared->stream_gates[which]), step);
}

/* The groups take turns to start products, once for each block of a tile. Left alone they can fall
 * into step, and then all take their exponentials at once while the tensor cores stand idle. */
INLINE void await_turn(const Consumer *c) {
    named_barrier_wait(1 + c->group, 2 * GROUP_THREADS);
}

INLINE void pass_turn(const Consumer *c) {
    named_barrier_arrive(1 + (c->group + 1) % GROUPS, 2 * GROUP_THREADS);
}

/* Lets blocks go by that only the tile's other groups need. */
INLINE void skip_blocks(Consumer *c, int blocks) {
#pragma unroll 1
    for (; blocks > 0; blocks--, c->step++) {
        await_block(c, 0, c->step);
        await_block(c, 1, c->step);
        __syncwarp();
        release_block(c, 0, c->step);
        release_block(c, 1, c->step);
        await_turn(c);
        pass_turn(c);
    }
}

INLINE const Note *note_of(const Consumer *c) {
    return &c->shared->notes[c->step % NOTES];
}

INLINE int row_in_tile(const Consumer *c) {
    return c->group * GROUP_ROWS + c->row;
}

/* Plain blocks follow one another. Others may not, and say in their notes where they are. */
#define COLUMNS_TO_NEXT_BLOCK (IS_MODIFIED ? 0 : TILE_COLUMNS)

/* A mask's bits come in the shadow of a product, where there are registers to hold them. */
#define FETCHES_EARLY (FEATURES == MASKED)

/* While the block's scores are being computed. */
INLINE void read_note(Consumer *c) {
    if (!IS_MODIFIED)
        return;
    c->column = uniform(note_of(c)->column);
    c->verdict = uniform(verdict_of_group(note_of(c)->verdicts, c->group));
    if (FETCHES_EARLY)
        fetch_bits(&c->bits, modifiers_of(c->params), note_of(c), c->verdict, row_in_tile(c));
}

/* Says whether there is a soft cap. If so, the scores become its tanh. */
INLINE bool cap(const Consumer *c, float *scores) {
    if (!has(modifiers_of(c->params), HAS_SOFTCAP))
        return false;
    take_tanh(scores, modifiers_of(c->params)->scale);
    return true;
}

/* ALiBi and the bias. */
INLINE void add_terms(const Consumer *c, float *scores) {
    if (has(modifiers_of(c->params), HAS_ALIBI | HAS_BIAS))
        add_to_scores(scores, modifiers_of(c->params), note_of(c), c->verdict, row_in_tile(c),
                      bias_address(c->shared, c->group, c->step));
}

INLINE bool has_dropout(const Consumer *c) {
    return has(modifiers_of(c->params), HAS_DROPOUT);
}

/* Of what the rules of visibility allow. */
INLINE bool meets_edge(const Consumer *c) {
    return c->column < c->unmasked.begin || c->column + TILE_COLUMNS > c->unmasked.end;
}

INLINE bool needs_mask(const Consumer *c) {
    return meets_edge(c) || (IS_MODIFIED && c->verdict & HIDES_SOME);
}

INLINE void mask(Consumer *c, float *block, float hidden) {
    if (IS_MODIFIED && c->verdict & HIDES_SOME) {
        const Modifiers *modifiers = modifiers_of(c->params);
        if (!FETCHES_EARLY)
            fetch_bits(&c->bits, modifiers, note_of(c), c->verdict, row_in_tile(c));
        hide_by_bits(block, hidden, &c->bits, modifiers, note_of(c), c->verdict, row_in_tile(c));
    }
    if (IS_MODIFIED && !meets_edge(c))
        return;
    int rows = SHARES_DSCORES ? c->task->rows.count - c->row : 16;
    mask_block(block, hidden, &c->params->work.rules, c->task->grid, c->task->row + c->row,
               c->column, rows);
}

/* Copies the first `columns` of this warp's resident rows into registers. Products that read them
 * there spare shared memory, whose bandwidth they would otherwise nearly use up. */
INLINE void hold_rows(const Consumer *c, int which, uint32_t *held, int columns) {
    UNROLLED_FOR (int column = 0; column < STORED_DIM(which) && column < columns; column += 16)
        load_matrix(held + column / 4,
                    c->buffer + RESIDENT_AT(which) + matrix_offset(GROUP_ROWS, c->row, column));
}

/* The second term is 0. But ptxas cannot know that, and so does not work out all the descriptors
 * before the loop, which would overflow the warp's 63 scalar registers. */
INLINE uint32_t resident_rows(const Consumer *c) {
    return c->buffer + ((c->column + (IS_PAGED ? LARGEST_SLAB : 0)) >> 31 << 4);
}

/* Starts dots [64, TILE_COLUMNS] = resident[which] streamed[which]^T. */
INLINE void start_dots(const Consumer *c, float *dots, int which, const uint32_t *held,
                       int held_columns, uint32_t step) {
    uint32_t rows = wgmma_descriptor(resident_rows(c) + RESIDENT_AT(IS_PAIRED ? 0 : which), 16);
    uint32_t columns = wgmma_descriptor(streamed_address(c->shared, which, step), 16);
    forget_floats(dots, TILE_COLUMNS / 2);
    await_block(c, which, step);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < STORED_DIM(which); k += 16) {
        uint32_t a = wgmma_advance(rows, column_offset(GROUP_ROWS, k));
        uint32_t b = wgmma_advance(columns, column_offset(TILE_COLUMNS, k));
        if (IS_FP8 && k < held_columns)
            WGMMA_FP8_FROM_REGISTERS(TILE_COLUMNS, dots, held + k / 4, b, k > 0);
        else if (IS_FP8)
            WGMMA_FP8_FROM_SHARED(TILE_COLUMNS, dots, a, b, k > 0);
        else if (k < held_columns)
            WGMMA_FROM_REGISTERS(TILE_COLUMNS, dots, held + k / 4, b, 0, k > 0);
        else
            WGMMA_FROM_SHARED(TILE_COLUMNS, dots, a, b, 0, k > 0);
    }
    wgmma_commit();
}

/* Starts sums [64, INPUT_DIM(which)] += weights streamed[which], for a block that has landed. */
INLINE void start_sums(const Consumer *c, float *sums, uint32_t *weights, int which) {
    uint32_t block =
        wgmma_descriptor(streamed_address(c->shared, which, c->step), TILE_COLUMNS * BOX_ROW_BYTES);
    pin_floats(sums, INPUT_DIM(which) / 2);
    pin_pairs(weights, TILE_COLUMNS / 4);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < TILE_COLUMNS; k += 16) {
        uint32_t b = wgmma_advance(block, k * BOX_ROW_BYTES);
#if PART != FORWARD && QK_DIM != VALUE_DIM /* the forward's keys may be wider than any product */
        if (which == 0)
            WGMMA_FROM_REGISTERS(QK_DIM, sums, weights + k / 4, b, 1, true);
#endif
#if WIDENS && VALUE_DIM > 128
        /* A product must fit in the 128 registers that a thread starts with. */
        UNROLLED_FOR (int column = 0; column < VALUE_DIM; column += 128)
            WGMMA_FROM_REGISTERS(128, (sums + column / 2), weights + k / 4,
                                 wgmma_advance(b, TILE_BYTES(TILE_COLUMNS, column)), 1, true);
#else
        if (which == 1 || QK_DIM == VALUE_DIM)
            WGMMA_FROM_REGISTERS(VALUE_DIM, sums, weights + k / 4, b, 1, true);
#endif
    }
    wgmma_commit();
}

#endif
