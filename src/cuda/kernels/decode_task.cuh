/* The frame of a decode kernel, in either family. A task is one thread block's part of one tile,
 * and decode_shares.cuh says which those are. The kernel's own file defines `attend`. */
#ifndef CATTN_CUDA_KERNELS_DECODE_TASK_CUH
#define CATTN_CUDA_KERNELS_DECODE_TASK_CUH

#include "cuda/kernels/decode_rows.cuh"
#include "cuda/kernels/decode_shares.cuh"
#include "cuda/kernels/mask.cuh"
#include "cuda/kernels/modifiers.cuh"
#include "cuda/kernels/softmax.cuh"
#include "cuda/kernels/tree.cuh"
#include "cuda/ptx/barrier.cuh"

#define OWN_VALUES (VALUE_DIM / PARTNERS)

typedef struct Task {
    const DecodeParams *params;
    int partner, row; /* which share of the values' columns the warp sums, and its first row */
    uint32_t step;    /* blocks of keys so far, over all tasks, if the kernel counts them */
    const Stretch *stretch;
    Turn turn;
    DecodeTile tile;
    int kv_head;
} Task;

/* One of a lane's two rows. */
typedef struct Row {
    Query query;
    int index, position; /* of its token, in the sequence */
    Range seen;
    float slope;
} Row;

INLINE Row find_row(const Task *t, int side) {
    const DecodeParams *params = t->params;
    const Stretch *s = t->stretch;
    Row row = {query_of_row(&params->outputs, &t->tile, t->row + row_of_side(side))};
    row.index = t->tile.token - s->queries.start + min32(row.query.token, t->tile.tokens - 1);
    row.position = first_position(&params->rules, s->queries.length, s->keys.length) + row.index;
    row.seen = visible_keys(&params->rules, row.position, s->keys.length);
    if (has(&params->modifiers, HAS_ALIBI) && row.query.exists)
        row.slope =
            number_of_head(&params->modifiers.alibi, s->sequence, t->tile.head + row.query.head);
    return row;
}

INLINE void modify_and_mask(const Task *t, const Row rows[2], float *scores, int column) {
    const DecodeParams *params = t->params;
    const Stretch *s = t->stretch;
    if (has(&params->modifiers, HAS_SOFTCAP))
        take_tanh(scores, params->modifiers.scale);
    int first = column + lane_column();
    if (has(&params->modifiers, HAS_ALIBI)) {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[i] =
                with_alibi(scores[i], first_factor(&params->modifiers), rows[side_of(i)].slope,
                           rows[side_of(i)].position - first - column_of(i));
    }
    apply_sign(scores, params->sign);
    const int begin[2] = {rows[0].seen.begin - first, rows[1].seen.begin - first};
    const int end[2] = {rows[0].seen.end - first, rows[1].seen.end - first};
    hide_outside(scores, -INFINITY, begin, end);
    if (meets_tree(&params->cache, s->queries.length, s->keys.length, column)) {
        UNROLLED_FOR (int side = 0; side < 2; side++)
            hide_by_tree(scores, side, &params->cache, s->sequence, rows[side].index,
                         s->queries.length, s->keys.length, column);
    }
}

INLINE void write_outputs(const Task *t, const Row rows[2], const Softmax *softmax,
                          const float *sums, float value_scale) {
    const DecodeOutputs *outputs = &t->params->outputs;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Query query = rows[side].query;
        float sink = -INFINITY, factor[2], lse[2];
        if (outputs->sinks.view.data && query.exists)
            sink = number_of_head(&outputs->sinks, 0, t->tile.head + query.head);
        softmax_finish(softmax, t->params->scale, sink, factor, lse);
        factor[side] *= value_scale;
        int first = t->partner * OWN_VALUES,
            columns = query.exists ? outputs->padded_dim - first : 0;
        char *out = row_of_query(&outputs->out.view, &t->tile, query);
        if (DTYPE_IS_FP32 || outputs->out.is_fp32)
            write_fp32_row((float *)out + first, columns, sums, OWN_VALUES, side, factor[side]);
        else
            write_rounded_row((uint16_t *)out + first, columns, sums, OWN_VALUES, side, factor);
        if (outputs->lse.data && query.exists && lane_column() == 0 && t->partner == 0)
            *(float *)row_of_query(&outputs->lse, &t->tile, query) = lse[side];
    }
}

/* For join.cu, which divides by the sum of the weights. */
INLINE void write_partial(const Task *t, const Row rows[2], const Softmax *softmax,
                          const float *sums, float value_scale) {
    const DecodeOutputs *outputs = &t->params->outputs;
    uint32_t index = 2 * blockIdx.x + (t->turn.index == 0 ? BEGUN : CONTINUED);
    Partial *partial = &outputs->partials[index];
    if (threadIdx.x == 0)
        partial->tile = t->tile, partial->index = t->turn.index, partial->count = t->turn.count;
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        int row = t->row + row_of_side(side), first = t->partner * OWN_VALUES;
        float weight = quad_sum(softmax->sum[side]);
        if (lane_column() == 0 && t->partner == 0)
            partial->rows[row] = {softmax->reference[side] * t->params->scale, weight};
        write_fp32_row(row_of_partial(outputs, index, row) + first,
                       rows[side].query.exists ? outputs->padded_dim - first : 0, sums, OWN_VALUES,
                       side, value_scale);
    }
}

INLINE void write_results(const Task *t, const Row rows[2], const Softmax *softmax,
                          const float *sums, float value_scale) {
    if (t->turn.count == 1)
        write_outputs(t, rows, softmax, sums, value_scale);
    else
        write_partial(t, rows, softmax, sums, value_scale);
}

/* A stretch's tiles go token by token, and within that team by team. */
INLINE void place_tile(Task *t) {
    const DecodeParams *params = t->params;
    const Span *queries = &t->stretch->queries;
    uint32_t token = t->turn.tile / params->teams_of_token * params->tokens_in_tile;
    uint32_t team = params->outputs.team;
    uint32_t of_token = t->turn.tile % params->teams_of_token * team + blockIdx.x % team;
    int head = of_token % params->tiles_of_group * TILE_ROWS;
    t->kv_head = of_token / params->tiles_of_group;
    t->tile = DecodeTile{queries->batch, (int)(queries->start + token),
                         min32(queries->length - token, params->tokens_in_tile),
                         t->kv_head * params->group + head, min32(params->group - head, TILE_ROWS)};
}

INLINE void attend(Task *t);

INLINE void work_through_share(Task *t) {
    const DecodeParams *params = t->params;
    uint32_t team = params->outputs.team;
    let_next_kernel_start();
    await_previous_kernel();
    if (threadIdx.x == 0) {
        Partial *own = &params->outputs.partials[2 * blockIdx.x];
        own[CONTINUED].count = own[BEGUN].count = 0;
    }
    Share share = find_share(params, blockIdx.x / team, gridDim.x / team);
    for (; share.start < share.end; share.sequence++) {
        Stretch stretch = stretch_of(params, share.sequence);
        t->stretch = &stretch;
        for (uint32_t tile = first_tile(&share, &stretch); has_tile(&share, &stretch, tile);
             tile++) {
            t->turn = turn_of(&share, &stretch, tile, params->cache.invariant);
            place_tile(t);
            if (t->turn.count > 0)
                attend(t);
        }
        share.start += length_of(stretch);
    }
}

#endif
