/* The frame of the kernels for short sequences: see abi/short.h. A thread block loads whole heads
 * and then works on them, while its neighbours on the multiprocessor keep the memory busy.
 *
 * The kernel's own file defines `attend`, which every warp calls for the same sequence. */
#ifndef CATTN_CUDA_KERNELS_SHORT_TEAM_CUH
#define CATTN_CUDA_KERNELS_SHORT_TEAM_CUH

#include "cuda/abi/short.h"
#include "cuda/kernels/score/dropout.cuh"
#include "cuda/kernels/score/mask_mod.cuh"
#include "cuda/kernels/score/score_mod.cuh"
#include "cuda/kernels/sm80/operands.cuh"
#include "cuda/kernels/sums.cuh"

static_assert(WARPS == SHORT_WARPS && QK_DIM == VALUE_DIM && !DTYPE_IS_FP32, "not provided for");

/* A warp's strip in shared memory is a tile of 16 rows, with the inputs side by side. */
#define STRIP_BYTES                                                                                \
    (SHORT_SHARED_BYTES(PART == FORWARD ? SHORT_FORWARD : SHORT_BACKWARD, QK_DIM) / WARPS)

extern __shared__ __align__(128) char strips[];

typedef struct Team {
    const ShortParams *params;
    int sequence, head; /* the head may be one that does not exist */
    Span queries, keys;
    int row;        /* the warp's first token */
    uint32_t first; /* the address of the team's first strip */
    bool is_last;   /* of the thread block's tasks */
} Team;

INLINE bool has_strip(const Team *t, Span side) {
    return t->head < t->params->attention.schedule.heads && t->row < side.length;
}

/* The matrix at `column` of the strip that has `token`. */
INLINE Matrix matrix_at(const Team *t, int token, int column) {
    return Matrix{t->first + (uint32_t)token / 16 * STRIP_BYTES, 16, 0, column};
}

INLINE Matrix input_at(const Team *t, int input, int token, int column) {
    return matrix_at(t, token, input * QK_DIM + column);
}

/* Starts to load the warp's strip of one input, with zeros past its ends. */
INLINE void load_strip(const Team *t, int input, int head) {
    const int lanes = min32(QK_DIM, BOX_COLUMNS) / PIECE_COLUMNS; /* for a row */
    const View *view = &t->params->inputs[input];
    Span side = input == SHORT_K || input == SHORT_V ? t->keys : t->queries;
    if (!has_strip(t, side))
        return;
    int own_row = lane_index() / lanes, own_column = lane_index() % lanes * PIECE_COLUMNS;
    int rows = side.length - t->row - own_row;
    int columns = t->params->attention.input_dims[input >= SHORT_V] - own_column;
    const char *from =
        view_row(view, side.batch, side.start + t->row + own_row, head) + 2 * own_column;
    UNROLLED_FOR (int row = 0; row < 16; row += 32 / lanes, from += 32 / lanes * view->token_stride)
        UNROLLED_FOR (int column = 0; column < QK_DIM; column += BOX_COLUMNS)
            copy_piece_async(address_of(moved(input_at(t, input, t->row, column), row - row % 8, 0),
                                        row % 8 + own_row, own_column),
                             from + 2 * column, row < rows && column < columns);
}

/* dots [16, TILE_COLUMNS] = the warp's rows of `left` times the keys of `right` from `column` on.
 * Past the last strip of keys, that one stands in. */
INLINE void find_dots(const Team *t, float *dots, int left, int right, int column) {
    UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
        dots[i] = 0;
    UNROLLED_FOR (int k = 0; k < QK_DIM; k += 16) {
        Operand rows = load_left_along(input_at(t, left, t->row, k), NULL), keys[2];
        UNROLLED_FOR (int key = 0; key < TILE_COLUMNS; key += 16) {
            load_right_along(keys, input_at(t, right, min32(column + key, t->keys.length - 1), k));
            multiply_add(dots + key / 2, &rows, keys, 16);
        }
    }
}

/* sums [16, width] += left times the matrices from `right` on. */
INLINE void add_product(float *sums, const Operand *left, Matrix right, int width) {
    UNROLLED_FOR (int column = 0; column < width; column += 16) {
        Operand rights[2];
        load_right_across(rights, moved(right, 0, column));
        multiply_add(sums + column / 2, left, rights, 16);
    }
}

/* For the warp's queries in one head. Its column is still to be set. */
INLINE BlockInfo start_info(const Team *t, int head) {
    const Visibility *rules = &t->params->attention.schedule.rules;
    BlockInfo info = {{t->sequence, head, t->row, t->queries.length,
                       grid_of(PART, rules, t->queries.length, t->keys.length)}};
    complete_block_info(&t->params->modifiers, &info);
    return info;
}

INLINE WarpBlock block_of(const Team *t, const BlockInfo *info) {
    return WarpBlock{&t->params->modifiers, info, t->params->block_kind};
}

INLINE TileKeys keys_of_strip(const Team *t, const BlockInfo *info) {
    return keys_of_tile(&t->params->attention.schedule.rules, info->site.grid.origin + t->row,
                        min32(t->queries.length - t->row, 16), t->keys.length);
}

INLINE void mask(const Team *t, const BlockInfo *info, bool meets_edge, float *block,
                 float hidden) {
    mask_mod(block, hidden, block_of(t, info), NULL,
             Edge{meets_edge,
                  &t->params->attention.schedule.rules,
                  info->site.grid,
                  {t->row + row_of_side(0), t->row + row_of_side(1)},
                  info->column,
                  PART == FORWARD ? 16 : t->queries.length - t->row});
}

/* Of one of the lane's two rows, among the queries or the keys. */
INLINE RowPlace own_place(const Team *t, Span side, int head, int which) {
    int token = t->row + row_of_side(which);
    return RowPlace{{side.batch, side.start + token, head}, token < side.length};
}

INLINE void write_strip(const Team *t, int output, int dim, Span side, int head, int first,
                        const float *sums, int width, const float factor[2]) {
    const Elements *to = &t->params->outputs[output];
    const RowPlace rows[2] = {own_place(t, side, head, 0), own_place(t, side, head, 1)};
    write_rows(&to->view, PART == FORWARD && to->dtype == IS_F32, dim, rows, first, sums, width,
               factor);
}

INLINE void attend(const Team *t);

INLINE void work_through_tasks(const ShortParams *params) {
    const Schedule *schedule = &params->attention.schedule;
    const uint32_t tasks = schedule->sequences * params->tasks_of_sequence;
    const int warp = uniform(threadIdx.x / 32);
    let_next_kernel_start();
    await_previous_kernel();
    for (uint32_t task = blockIdx.x; task < tasks; task += gridDim.x) {
        int sequence = task / params->tasks_of_sequence;
        int first_head = (task - sequence * params->tasks_of_sequence) * params->heads_in_task;
        Team t = {params, sequence, 0, Span{sequence, 0, schedule->rows.tokens},
                  Span{sequence, 0, schedule->columns.tokens}};
        if (params->is_ragged) { /* which takes a tenth of a task's instructions */
            t.queries = sequence_span(&schedule->rows, sequence);
            t.keys = sequence_span(&schedule->columns, sequence);
        }
        if (max32(t.queries.length, t.keys.length) > LONGEST_SHORT)
            continue;
        int team = params->team ? params->team : team_for(t.queries.length, t.keys.length);
        int team_log2 = team / 2, member = warp & (team - 1);
        t.row = 16 * member;
        t.first = shared_address(strips) + (warp - member) * STRIP_BYTES;
        t.is_last = tasks - task <= gridDim.x;
        ROLLED_FOR (int head = 0; head < params->heads_in_task; head += WARPS >> team_log2) {
            t.head = first_head + head + (warp >> team_log2);
            attend(&t);
        }
    }
}

#endif
