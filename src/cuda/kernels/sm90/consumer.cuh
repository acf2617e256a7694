/* What a warpgroup does with the tensor cores, and how it keeps in step with the producers. */
#ifndef CATTN_CUDA_KERNELS_SM90_CONSUMER_CUH
#define CATTN_CUDA_KERNELS_SM90_CONSUMER_CUH

#include "cuda/kernels/score/dropout.cuh"
#include "cuda/kernels/score/mask_mod.cuh"
#include "cuda/kernels/score/score_mod.cuh"
#include "cuda/kernels/sm90/shared.cuh"
#include "cuda/ptx/wgmma.cuh"

/* A multiprocessor has 512 registers for each thread of a warpgroup; five warpgroups get 480. */
#define DEQUANTIZER_REGISTERS 40
#if IS_JVP && !IS_MODIFIED && QK_DIM == 128 /* whose products leave none over */
#define PRODUCER_REGISTERS 24
#define CONSUMER_REGISTERS 240
#else
#define PRODUCER_REGISTERS (GROUPS == 2 ? 40 : 32)
#define CONSUMER_REGISTERS (GROUPS == 2 ? 232 - 16 * DEQUANTIZES : 160 - 24 * DEQUANTIZES)
#endif

/* How many resident columns there is room to hold, beside this many registers of other matrices. */
#define ROOM_TO_HOLD(matrices)                                                                     \
    ((CONSUMER_REGISTERS - (IS_MODIFIED ? 56 : 32) - (matrices)) / 4 * 16)

typedef struct Consumer {
    const Sm90Params *params;
    Shared *shared;
    const Task *task;
    Range unmasked;  /* the task's */
    uint32_t buffer; /* the task's resident rows, and then its outputs */
    uint32_t step;   /* blocks of columns so far, over all tiles */
    int column;      /* the block's first */
    int repeat;      /* which of the task's streamed heads */
    int group, row;  /* row: the warp's first, within the group */
    bool needs_mask; /* of the block */

    /* Of the block, if IS_MODIFIED. */
    int previous_column;
    uint32_t block_kind;
    Bits bits;
} Consumer;

INLINE void await_block(const Consumer *c, int which, uint32_t step) {
    await_full(RING(c->shared->stream_mbarriers[which]), step);
    if (has_loose_rows(c->params) && !IS_DEQUANTIZED(which))
        fence_async_proxy();
}

INLINE void release_block(const Consumer *c, int which, uint32_t step) {
    release_as_warp(RING(c->shared->stream_mbarriers[which]), step);
}

/* Ping-pong: the groups start their products one after another, once for each block of a tile. Left
 * alone they can fall into step, and then all take their exponentials at once while the tensor
 * cores stand idle. */
INLINE void await_ping_pong(const Consumer *c) {
    named_barrier_wait(1 + c->group, 2 * GROUP_THREADS);
}

INLINE void pass_ping_pong(const Consumer *c) {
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
        await_ping_pong(c);
        pass_ping_pong(c);
    }
}

INLINE const BlockInfo *info_of(const Consumer *c) {
    return &c->shared->infos[c->step % BLOCK_INFOS];
}

INLINE int row_in_tile(const Consumer *c) {
    return c->group * GROUP_ROWS + c->row;
}

/* Of one of the lane's two rows, from the task's first token and head. */
INLINE Offset own_offset(const Consumer *c, int side) {
    return offset_of_row(packing_of(c->params),
                         (uint32_t)(c->row + row_of_side(side)) % GROUP_ROWS);
}

INLINE RowPlace own_place(const Consumer *c, int side) {
    Rows rows = c->task->rows;
    return place_of(packing_of(c->params), Place{rows.batch, rows.token, rows.head},
                    Range{0, rows.count}, own_offset(c, side));
}

/* Among the warp's rows, or the block's columns. */
INLINE Place first_query(const Consumer *c) {
    const Task *task = c->task;
    if (!ROWS_ARE_KEYS(PART))
        return Place{task->rows.batch, task->rows.token + c->row, task->rows.head};
    return Place{task->first_batch, task->first_token + c->column,
                 task->rows.head * c->params->attention.schedule.repeats + c->repeat};
}

/* Plain blocks follow one another. Others may not, and say in their block infos where they are. */
#define COLUMNS_TO_NEXT_BLOCK (IS_MODIFIED ? 0 : TILE_COLUMNS)

INLINE int previous_column(const Consumer *c) {
    return IS_MODIFIED ? c->previous_column : c->column - TILE_COLUMNS;
}

/* A mask's bits come in the shadow of a product, where there are registers to hold them. */
#define FETCHES_EARLY                                                                              \
    (IS_PROGRAMMED ? !ROWS_ARE_KEYS(PART)                                                          \
                   : PROVIDES(HAS_CELLS) && !PROVIDES(HAS_BIAS) && !SHARES_DSCORES)

INLINE WarpBlock block_of(const Consumer *c) {
    return WarpBlock{modifiers_of(c->params),
                     info_of(c),
                     c->block_kind,
                     row_in_tile(c),
                     bias_address(c->shared, c->group, c->step),
                     packing_of(c->params)};
}

/* While the block's scores are being computed, so that the softmax can start the moment they are.
 */
INLINE void enter_block(Consumer *c) {
    if (IS_MODIFIED) {
        c->previous_column = c->column;
        c->column = uniform(info_of(c)->column);
        c->block_kind = uniform(kind_of_group(info_of(c)->block_kinds, c->group));
    }
    if (FETCHES_EARLY)
        fetch_bits_early(&c->bits, block_of(c));
    uint32_t needs_mask = needs_mask_mod(c->block_kind, reaches_outside(c->unmasked, c->column));
    pin_pairs(&needs_mask, 1);
    c->needs_mask = needs_mask;
    if (CALLS(modifiers_of(c->params), HAS_SCORE_MOD))
        prepare_score_function(block_of(c));
}

INLINE bool has_dropout(const Consumer *c) {
    return has(modifiers_of(c->params), HAS_DROPOUT);
}

INLINE void mask(const Consumer *c, float *block, float hidden) {
    const Task *task = c->task;
    mask_mod(block, hidden, block_of(c), FETCHES_EARLY ? &c->bits : NULL,
             Edge{reaches_outside(c->unmasked, c->column),
                  &c->params->attention.schedule.rules,
                  task->grid,
                  {task->row + own_offset(c, 0).token, task->row + own_offset(c, 1).token},
                  c->column,
                  SHARES_DSCORES ? task->rows.count - c->row : 16});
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
    return c->buffer + ((c->column + (IS_PAGED ? LARGEST_PAGE_BOX : 0)) >> 31 << 4);
}

/* Issues dots [64, TILE_COLUMNS] = resident[which] columns^T, or += if it `adds`. */
INLINE void issue_dots(const Consumer *c, float *dots, int which, const uint32_t *held,
                       int held_columns, uint32_t columns, bool adds) {
    uint32_t rows = wgmma_descriptor(resident_rows(c) + RESIDENT_AT(IS_PAIRED ? 0 : which), 16);
    columns = wgmma_descriptor(columns, 16);
    UNROLLED_FOR (int k = 0; k < STORED_DIM(which); k += 16) {
        uint32_t a = wgmma_advance(rows, column_offset(GROUP_ROWS, k));
        uint32_t b = wgmma_advance(columns, column_offset(TILE_COLUMNS, k));
        if (IS_FP8 && k < held_columns)
            WGMMA_FP8_FROM_REGISTERS(TILE_COLUMNS, dots, held + k / 4, b, adds || k > 0);
        else if (IS_FP8)
            WGMMA_FP8_FROM_SHARED(TILE_COLUMNS, dots, a, b, adds || k > 0);
        else if (MULTIPLIES_IN_FP16)
            WGMMA_FP16_FROM_REGISTERS(TILE_COLUMNS, dots, held + k / 4, b, adds || k > 0);
        else if (k < held_columns)
            WGMMA_FROM_REGISTERS(TILE_COLUMNS, dots, held + k / 4, b, 0, adds || k > 0);
        else
            WGMMA_FROM_SHARED(TILE_COLUMNS, dots, a, b, 0, adds || k > 0);
    }
}

/* Starts dots = resident[which] streamed[which]^T. */
INLINE void start_dots(const Consumer *c, float *dots, int which, const uint32_t *held,
                       int held_columns, uint32_t step) {
    uint32_t columns = streamed_address(c->shared, which, step);
    forget_floats(dots, TILE_COLUMNS / 2);
    await_block(c, which, step);
    wgmma_fence();
    issue_dots(c, dots, which, held, held_columns, columns, false);
    wgmma_commit();
}

/* Issues sums [64, INPUT_DIM(which)] += weights block. */
INLINE void issue_sums(float *sums, uint32_t *weights, int which, uint32_t block) {
    block = wgmma_descriptor(block, TILE_COLUMNS * BOX_ROW_BYTES);
    UNROLLED_FOR (int k = 0; k < TILE_COLUMNS; k += 16) {
        uint32_t b = wgmma_advance(block, k * BOX_ROW_BYTES);
#if PART != FORWARD && QK_DIM != VALUE_DIM /* the forward's keys may be wider than any product */
        if (which == 0)
            WGMMA_FROM_REGISTERS(QK_DIM, sums, weights + k / 4, b, 1, true);
#endif
#if DEQUANTIZES && VALUE_DIM > 128
        /* A product must fit in the 128 registers that a thread starts with. */
        UNROLLED_FOR (int column = 0; column < VALUE_DIM; column += 128)
            WGMMA_FROM_REGISTERS(128, (sums + column / 2), weights + k / 4,
                                 wgmma_advance(b, TILE_BYTES(TILE_COLUMNS, column)), 1, true);
#else
        if (which == 1 || QK_DIM == VALUE_DIM)
            WGMMA_FROM_REGISTERS(VALUE_DIM, sums, weights + k / 4, b, 1, true);
#endif
    }
}

/* Starts sums += weights streamed[which], for a block that has landed. */
INLINE void start_sums(const Consumer *c, float *sums, uint32_t *weights, int which) {
    uint32_t block = streamed_address(c->shared, which, c->step);
    pin_floats(sums, INPUT_DIM(which) / 2);
    pin_pairs(weights, TILE_COLUMNS / 4);
    wgmma_fence();
    issue_sums(sums, weights, which, block);
    wgmma_commit();
}

#endif
