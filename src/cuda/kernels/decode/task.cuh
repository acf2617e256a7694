/* The frame of a decode kernel, in either family. A task is one thread block's part of one tile,
 * and decode/split_kv.cuh says which those are. The kernel's own file defines `attend`. */
#ifndef CATTN_CUDA_KERNELS_DECODE_TASK_CUH
#define CATTN_CUDA_KERNELS_DECODE_TASK_CUH

#include "cuda/kernels/decode/snapshot.cuh"
#include "cuda/kernels/decode/split_kv.cuh"
#include "cuda/kernels/range_check.cuh"
#include "cuda/kernels/results.cuh"
#include "cuda/kernels/score/mask_mod.cuh"
#include "cuda/kernels/score/score_mod.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

#define OWN_VALUES (VALUE_DIM / PARTNERS)
#define PREFETCHED_KEYS 32

typedef struct Task {
    const DecodeParams *params;
    int partner, row; /* which share of the values' columns the warp sums, and its first row */
    const DecodeMaps *maps; /* on Hopper */
    uint32_t step;          /* blocks of keys so far, over all tasks, if the kernel counts them */
    Segment segment;
    Stretch stretch;
    Split split;
    PackedTile tile;
    int kv_head;
} Task;

/* ---- A task's scores ------------------------------------------------------------------------- */

/* One of a lane's two rows. One that does not exist stands for the tile's last token or head. */
typedef struct Row {
    Query query;
    OwnRow own;
} Row;

INLINE Row find_row(const Task *t, int side) {
    const DecodeParams *params = t->params;
    const Stretch *s = &t->stretch;
    Row row = {query_of_row(&params->outputs.partials, &t->tile, t->row + row_of_side(side))};
    row.own.index = t->tile.token - s->queries.start + min32(row.query.token, t->tile.tokens - 1);
    row.own.head = t->tile.head + min32(row.query.head, t->tile.heads - 1);
    if (has(&params->modifiers, HAS_ALIBI))
        row.own.slope = number_of_head(&params->modifiers.alibi, s->sequence, row.own.head);
    return row;
}

/* The keys whose scores modify_and_mask would leave as they are. */
INLINE Range plain_keys(const Task *t) {
    const DecodeParams *params = t->params;
    int queries = t->stretch.queries.length, keys = t->stretch.keys.length;
    int position = first_position(&params->rules, queries, keys);
    if (has(&params->modifiers, MODIFIED & ~HAS_TREE | PROGRAMMED) || params->sign != 1)
        return Range{};
    return unmasked_columns(&params->modifiers, visible_keys(&params->rules, position, keys),
                            visible_keys(&params->rules, position + queries - 1, keys), queries,
                            keys);
}

/* With so few rows, a mask or a bias is small beside the keys. So it is read with no summary. */
INLINE void modify_and_mask(const Task *t, const Row rows[2], float *scores, int column) {
    const DecodeParams *params = t->params;
    const Stretch *s = &t->stretch;
    const OwnRow first = rows[0].own, second = rows[1].own;
    Grid grid = grid_of(PART, &params->rules, s->queries.length, s->keys.length);
    const BlockInfo info = {{s->sequence, first.head, first.index, s->queries.length, grid},
                            column,
                            0,
                            first.slope,
                            {},
                            second.index,
                            second.head,
                            second.slope};
    const WarpBlock block = {&params->modifiers, &info, params->block_kind};
    score_mod(scores, block, Gradient{});
    apply_sign(scores, params->sign);
    mask_mod(scores, -INFINITY, block, NULL,
             Edge{true, &params->rules, grid, {first.index, second.index}, column, 16});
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
    Range seen = {max32(t->split.keys.begin, s->seen.begin), t->split.keys.end};
    return any_lane(finds_keys_out_of_range(&params->keys, &params->cache.pages,
                                            params->cache.lost_token, s->sequence, s->keys, seen,
                                            lane_index(), 32));
}

/* For an invariant result, runs end at fixed keys. A sum of weights that starts as NaN makes the
 * output and the LSE of the whole tile NaN. */
INLINE Sums start_sums(const Task *t) {
    const int longest = LONGEST_SUM(ELEMENT_BYTES), begin = t->split.keys.begin;
    Sums sums = {
        {}, softmax_start(), begin + longest - (t->params->cache.invariant ? begin % longest : 0)};
    sums.softmax.row_sum[0] = sums.softmax.row_sum[1] = keys_are_out_of_range(t) ? NAN : 0;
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
    const CombineParams *outputs = &t->params->outputs;
    Finished own = {{}, sums, t->partner * OWN_VALUES, outputs->padded_dim, value_scale};
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        own.rows[side] =
            RowPlace{place_of_query(&t->tile, rows[side].query), rows[side].query.exists};
        own.rows[side].place.head = rows[side].own.head;
    }
    float normalizer[2];
    finish_rows(&outputs->epilogue, softmax, t->params->scale, &own, false, normalizer);
    write_rows(&outputs->out.view, outputs->out.dtype == IS_F32, own.dim, own.rows, own.first, sums,
               OWN_VALUES, normalizer);
}

INLINE void write_partial(const Task *t, const Row rows[2], const Softmax *softmax,
                          const float *sums, float value_scale) {
    const Partials *partials = &t->params->outputs.partials;
    uint32_t index = 2 * blockIdx.x + (t->split.index == 0 ? BEGUN : CONTINUED);
    if (threadIdx.x == 0)
        partials->headings[index] = Heading{t->tile, t->split.index, t->split.count, value_scale};
    UNROLLED_FOR (int side = 0; side < 2; side++)
        softmax_leave_partial(softmax, t->params->scale, sums, side, partials, index,
                              rows[side].query, t->partner * OWN_VALUES);
}

INLINE void write_results(const Task *t, const Row rows[2], Sums *sums, float value_scale) {
    add_back(t, sums);
    if (t->split.count == 1)
        write_outputs(t, rows, &sums->softmax, sums->values, value_scale);
    else
        write_partial(t, rows, &sums->softmax, sums->values, value_scale);
}

/* ---- From task to task ----------------------------------------------------------------------- */

/* A stretch's tiles go token by token, and within that team by team. */
INLINE void place_tile(Task *t) {
    const DecodeParams *params = t->params;
    const Span *queries = &t->stretch.queries;
    uint32_t token = t->split.tile / params->teams_of_token * params->tokens_in_tile;
    uint32_t team = params->outputs.team;
    uint32_t of_token = t->split.tile % params->teams_of_token * team + blockIdx.x % team;
    int head = of_token % params->tiles_of_group * TILE_ROWS;
    t->kv_head = of_token / params->tiles_of_group;
    t->tile = PackedTile{queries->batch, (int)(queries->start + token),
                         min32(queries->length - token, params->tokens_in_tile),
                         t->kv_head * params->group + head, min32(params->group - head, TILE_ROWS)};
}

/* False if the segment has no more. */
INLINE bool next_task(Task *t, const Batch *batch) {
    Segment *segment = &t->segment;
    while (segment->start < segment->end) {
        if (has_tile(segment, &t->stretch)) {
            t->split = split_of(segment, &t->stretch, segment->tile++, t->params->cache.invariant);
            if (t->split.count == 0)
                continue;
            place_tile(t);
            return true;
        }
        segment->start += length_of(t->stretch);
        segment->tile = 0;
        int next = t->stretch.sequence + 1;
        if (segment->start >= segment->end || next == t->params->sequences)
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
    int begin = max32(t->split.keys.begin, s->seen.begin),
        end = min32(begin + PREFETCHED_KEYS, t->split.keys.end);
    ROLLED_FOR (int key = begin + threadIdx.x; key < end; key += blockDim.x) {
        Slot slot =
            find_slot(pages, pages->table ? s->sequence : s->keys.batch, s->keys.start + key);
        ROLLED_FOR (int which = 0; which < 2 - params->v_is_k && page_exists(pages, slot.page);
                    which++) {
            const char *row = view_row(&params->streamed[which], slot.page, slot.row, t->kv_head);
            int bytes = params->input_dims[which] *
                        (params->cache.storage == UNQUANTIZED ? ELEMENT_BYTES : 1);
            ROLLED_FOR (int byte = 0; byte < bytes; byte += 128)
                prefetch_line(row + byte);
        }
    }
}

INLINE bool start_segment(Task *t, const Batch *batch) {
    uint32_t team = t->params->outputs.team;
    t->segment = find_segment(t->params, batch, blockIdx.x / team, gridDim.x / team, &t->stretch);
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
        found = start_segment(t, &copy);
        if (found)
            prefetch_keys(t);
    }
    await_previous_kernel();
    forget_early_reads();
    if (guesses && !uniform(__syncthreads_or(differs(snapshot[0], &batch->queries, sequences) |
                                             differs(snapshot[1], &batch->keys, sequences))))
        return found;
    return start_segment(t, batch);
}

INLINE void attend(Task *t);

/* `unused` is shared memory that `attend` has yet to need. */
INLINE void work_through_segment(Task *t, void *unused) {
    const Batch batch = {t->params->queries, t->params->keys};
    let_next_kernel_start();
    bool found = first_task(t, &batch, (Snapshot *)unused);
    if (threadIdx.x == 0) {
        Heading *own = &t->params->outputs.partials.headings[2 * blockIdx.x];
        own[CONTINUED] = own[BEGUN] = Heading{};
    }
    for (; found; found = next_task(t, &batch))
        attend(t);
}

#endif
