/* The frame of a decode kernel, in either family. A task is one thread block's part of one tile,
 * and decode_shares.cuh says which those are. The kernel's own file defines `attend`. */
#ifndef CATTN_CUDA_KERNELS_DECODE_TASK_CUH
#define CATTN_CUDA_KERNELS_DECODE_TASK_CUH

#include "cuda/kernels/decode_rows.cuh"
#include "cuda/kernels/decode_shares.cuh"
#include "cuda/kernels/mask.cuh"
#include "cuda/kernels/modifiers.cuh"
#include "cuda/kernels/range_check.cuh"
#include "cuda/kernels/snapshot.cuh"
#include "cuda/kernels/softmax.cuh"
#include "cuda/kernels/tree.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

#define OWN_VALUES (VALUE_DIM / PARTNERS)
#define PREFETCHED_KEYS 32

typedef struct Task {
    const DecodeParams *params;
    int partner, row; /* which share of the values' columns the warp sums, and its first row */
    uint32_t step;    /* blocks of keys so far, over all tasks, if the kernel counts them */
    Share share;
    Stretch stretch;
    Turn turn;
    DecodeTile tile;
    int kv_head;
} Task;

/* ---- A task's scores ------------------------------------------------------------------------- */

/* One of a lane's two rows. */
typedef struct Row {
    Query query;
    int index, position; /* of its token, in the sequence */
    Range seen;
    float slope;
} Row;

INLINE Row find_row(const Task *t, int side) {
    const DecodeParams *params = t->params;
    const Stretch *s = &t->stretch;
    Row row = {query_of_row(&params->outputs, &t->tile, t->row + row_of_side(side))};
    row.index = t->tile.token - s->queries.start + min32(row.query.token, t->tile.tokens - 1);
    row.position = first_position(&params->rules, s->queries.length, s->keys.length) + row.index;
    row.seen = visible_keys(&params->rules, row.position, s->keys.length);
    if (has(&params->modifiers, HAS_ALIBI) && row.query.exists)
        row.slope =
            number_of_head(&params->modifiers.alibi, s->sequence, t->tile.head + row.query.head);
    return row;
}

/* The keys whose scores modify_and_mask would leave as they are. */
INLINE Range plain_keys(const Task *t) {
    const DecodeParams *params = t->params;
    int queries = t->stretch.queries.length, keys = t->stretch.keys.length;
    Range all =
        keys_of_tile(&params->rules, first_position(&params->rules, queries, keys), queries, keys)
            .all;
    if (queries <= params->cache.tree_size)
        all.end = min32(all.end, keys - queries);
    return has(&params->modifiers, HAS_SOFTCAP | HAS_ALIBI) || params->sign != 1 ? Range{} : all;
}

INLINE bool is_within(Range keys, int column) {
    return column >= keys.begin && column + TILE_COLUMNS <= keys.end;
}

INLINE void modify_and_mask(const Task *t, const Row rows[2], float *scores, int column) {
    const DecodeParams *params = t->params;
    const Stretch *s = &t->stretch;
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

/* ---- Its sums -------------------------------------------------------------------------------- */

typedef struct Sums {
    float values[SUMS];
    Softmax softmax;
    int limit; /* the key at which they must be set aside */
    bool some_aside;
} Sums;

INLINE bool keys_are_out_of_range(const Task *t) {
    const DecodeParams *params = t->params;
    const Stretch *s = &t->stretch;
    Range seen = {max32(t->turn.keys.begin, s->seen.begin), t->turn.keys.end};
    return any_lane(finds_keys_out_of_range(&params->keys, &params->cache.pages,
                                            params->cache.lost_token, s->sequence, s->keys, seen,
                                            lane_index(), 32));
}

/* For an invariant result, runs end at fixed keys. A sum of weights that starts as NaN makes the
 * output and the LSE of the whole tile NaN. */
INLINE Sums start_sums(const Task *t) {
    const int longest = LONGEST_SUM(ELEMENT_BYTES), begin = t->turn.keys.begin;
    Sums sums = {
        {}, softmax_start(), begin + longest - (t->params->cache.invariant ? begin % longest : 0)};
    sums.softmax.sum[0] = sums.softmax.sum[1] = keys_are_out_of_range(t) ? NAN : 0;
    return sums;
}

INLINE void add_back(const Task *t, Sums *sums) {
    if (sums->some_aside)
        softmax_add_back(&sums->softmax, sums->values,
                         find_aside(t->params->aside, threadIdx.x / 32), t->params->scale_log2);
}

/* Before the block at `column` is added. */
INLINE void make_room(const Task *t, Sums *sums, int column) {
    if (column < sums->limit)
        return;
    add_back(t, sums);
    softmax_set_aside(&sums->softmax, sums->values, find_aside(t->params->aside, threadIdx.x / 32));
    sums->some_aside = true;
    sums->limit += LONGEST_SUM(ELEMENT_BYTES);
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
    if (threadIdx.x == 0)
        outputs->headings[index] = Heading{t->tile, t->turn.index, t->turn.count, value_scale};
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float *row =
            outputs->partials + offset_of_partial(outputs, index, t->row + row_of_side(side));
        float weight = quad_sum(softmax->sum[side]);
        if (!rows[side].query.exists)
            continue;
        if (t->partner == 0)
            *(float2 *)(row + lane_column()) = {softmax->reference[side] * t->params->scale,
                                                weight};
        write_fp32_row(row + PREFACE + t->partner * OWN_VALUES, INT16_MAX, sums, OWN_VALUES, side,
                       1);
    }
}

INLINE void write_results(const Task *t, const Row rows[2], Sums *sums, float value_scale) {
    add_back(t, sums);
    if (t->turn.count == 1)
        write_outputs(t, rows, &sums->softmax, sums->values, value_scale);
    else
        write_partial(t, rows, &sums->softmax, sums->values, value_scale);
}

/* ---- From task to task ----------------------------------------------------------------------- */

/* A stretch's tiles go token by token, and within that team by team. */
INLINE void place_tile(Task *t) {
    const DecodeParams *params = t->params;
    const Span *queries = &t->stretch.queries;
    uint32_t token = t->turn.tile / params->teams_of_token * params->tokens_in_tile;
    uint32_t team = params->outputs.team;
    uint32_t of_token = t->turn.tile % params->teams_of_token * team + blockIdx.x % team;
    int head = of_token % params->tiles_of_group * TILE_ROWS;
    t->kv_head = of_token / params->tiles_of_group;
    t->tile = DecodeTile{queries->batch, (int)(queries->start + token),
                         min32(queries->length - token, params->tokens_in_tile),
                         t->kv_head * params->group + head, min32(params->group - head, TILE_ROWS)};
}

/* False if the share has no more. */
INLINE bool next_task(Task *t, const Batch *batch) {
    Share *share = &t->share;
    while (share->start < share->end) {
        if (has_tile(share, &t->stretch)) {
            t->turn = turn_of(share, &t->stretch, share->tile++, t->params->cache.invariant);
            if (t->turn.count == 0)
                continue;
            place_tile(t);
            return true;
        }
        share->start += length_of(t->stretch);
        share->tile = 0;
        int next = t->stretch.sequence + 1;
        if (share->start >= share->end || next == t->params->sequences)
            break;
        t->stretch = of_lane(stretch_of(t->params, batch, next), 0);
    }
    return false;
}

/* Of a task that may be wrong. Like any other, it lies within the tensors. */
INLINE void prefetch_keys(const Task *t) {
    const DecodeParams *params = t->params;
    const Pages *pages = &params->cache.pages;
    const Stretch *s = &t->stretch;
    int begin = max32(t->turn.keys.begin, s->seen.begin),
        end = min32(begin + PREFETCHED_KEYS, t->turn.keys.end);
    ROLLED_FOR (int key = begin + threadIdx.x; key < end; key += blockDim.x) {
        Slot slot =
            find_slot(pages, pages->table ? s->sequence : s->keys.batch, s->keys.start + key);
        ROLLED_FOR (int which = 0; which < 2 - params->v_is_k && page_exists(pages, slot.page);
                    which++) {
            const char *row = view_row(&params->streamed[which], slot.page, slot.row, t->kv_head);
            int bytes =
                params->input_dims[which] * (params->cache.storage == WIDE ? ELEMENT_BYTES : 1);
            ROLLED_FOR (int byte = 0; byte < bytes; byte += 128)
                prefetch_line(row + byte);
        }
    }
}

INLINE bool start_share(Task *t, const Batch *batch) {
    uint32_t team = t->params->outputs.team;
    t->share = find_share(t->params, batch, blockIdx.x / team, gridDim.x / team, &t->stretch);
    return next_task(t, batch);
}

/* Finding the first task takes microseconds, and the lengths may still change until the previous
 * kernel has ended. But they seldom do. So a block that starts early works from a snapshot, and
 * keeps its result if that proves true. */
INLINE bool first_task(Task *t, const Batch *batch, Snapshot *snapshot) {
    int sequences = t->params->sequences;
    bool guesses = MAY_START_EARLY && sequences <= SNAPSHOT_SEQUENCES, found = false;
    if (guesses) {
        const Batch copy = {take_snapshot(snapshot[0], &batch->queries, sequences),
                            take_snapshot(snapshot[1], &batch->keys, sequences)};
        __syncthreads();
        found = start_share(t, &copy);
        if (found)
            prefetch_keys(t);
    }
    await_previous_kernel();
    forget_early_reads();
    if (guesses && !uniform(__syncthreads_or(differs(snapshot[0], &batch->queries, sequences) |
                                             differs(snapshot[1], &batch->keys, sequences))))
        return found;
    return start_share(t, batch);
}

INLINE void attend(Task *t);

/* `unused` is shared memory that `attend` has yet to need. */
INLINE void work_through_share(Task *t, void *unused) {
    const Batch batch = {t->params->queries, t->params->keys};
    let_next_kernel_start();
    bool found = first_task(t, &batch, (Snapshot *)unused);
    if (threadIdx.x == 0) {
        Heading *own = &t->params->outputs.headings[2 * blockIdx.x];
        own[CONTINUED] = own[BEGUN] = Heading{};
    }
    for (; found; found = next_task(t, &batch))
        attend(t);
}

#endif
