/* The warps that feed an attention kernel's arithmetic. One streams the columns. One for each
 * warpgroup brings its rows and takes its outputs away, and the first of those also picks the
 * tiles.
 */
#ifndef CATTN_CUDA_KERNELS_SM90_PRODUCERS_CUH
#define CATTN_CUDA_KERNELS_SM90_PRODUCERS_CUH

#include "cuda/kernels/sm90/shared.cuh"
#include "cuda/ptx/copy.cuh"

/* Called as late as can be, so that a first tile is worked out while the previous kernel ends. */
INLINE void await_inputs(const AttentionParams *params) {
    if (PART == FORWARD || params->overlap != FOLLOWS_IN_RELAY)
        await_previous_kernel();
}

INLINE void load_prepared(const View *prepared, Shared *shared, Rows queries, uint32_t step) {
    const char *first = view_row(prepared, queries.batch, queries.token, queries.head);
    UNROLLED_FOR (int which = 0; which < 2; which++)
        UNROLLED_FOR (int base = 0; base < TILE_COLUMNS; base += 32) {
            int query = base + lane_index();
            if (query < TILE_COLUMNS)
                copy_float_async(
                    shared_address(&shared->prepared[step % STREAM_STAGES][which][query]),
                    (const float *)(first + which * prepared->dim_stride) + query,
                    query < queries.count);
        }
    arrive_after_copies(full_barrier(RING(shared->stream_gates[0]), step));
}

INLINE void load_block(const AttentionParams *params, Shared *shared, Rows block, uint32_t step) {
    UNROLLED_FOR (int which = 0; which < 2; which++) {
        Ring ring = RING(shared->stream_gates[which]);
        await_free(ring, step);
        if (lane_index() == 0)
            load_rows(streamed_address(shared, which, step), TILE_COLUMNS, INPUT_DIM(which),
                      &params->streamed[which], block, params->input_dims[which], &params->blank,
                      full_barrier(ring, step));
        if (ROWS_ARE_KEYS(PART) && which == 0)
            load_prepared(&params->prepared, shared, block, step);
        __syncwarp();
    }
}

/* Releasing a tile lets the next be picked. That is done this far before its end: early enough for
 * the next rows to arrive in time, and late enough that blocks claim work as they need it. */
#define LEAD_COLUMNS 128

INLINE void stream_columns(const AttentionParams *params, Shared *shared) {
    const Work *work = &params->work;
    for (uint32_t round = 0, step = 0;; round++) {
        await_full(RING(shared->tile_gates), round);
        const Tile *tile = &shared->tile;
        if (tile->head < 0)
            return;
        int end = tile->columns.start + tile->seen.end, columns = tile->seen.end - tile->seen.begin;
        Rows block = {tile->columns.batch, 0,
                      ROWS_ARE_KEYS(PART) ? tile->head * work->repeats
                                          : tile->head / work->sharers};
        bool holding = lane_index() == 0;
        __syncwarp();
        await_inputs(params);
        for (int heads_left = repeats_of(work); heads_left > 0; heads_left--, block.head++) {
            for (int left = columns;; left -= TILE_COLUMNS) {
                if (holding && heads_left == 1 && left <= LEAD_COLUMNS) {
                    release(RING(shared->tile_gates), round);
                    holding = false;
                }
                if (left <= 0)
                    break;
                block.token = end - left;
                block.count = min32(left, TILE_COLUMNS);
                load_block(params, shared, block, step++);
            }
        }
    }
}

INLINE void pick_tile(const AttentionParams *params, Shared *shared, uint32_t round,
                      int32_t *entry) {
    await_free(RING(shared->tile_gates), round);
    if (PART != FORWARD || work_is_ragged(&params->work)) /* then even round 0 reads the agenda */
        await_inputs(params);
    shared->tile = next_tile(&params->work, round, entry);
    barrier_arrive(full_barrier(RING(shared->tile_gates), round));
}

INLINE int blocks_between(int begin, int end) {
    return CEIL_DIV((uint32_t)(end - begin), TILE_COLUMNS);
}

INLINE Task task_of_group(const AttentionParams *params, const Tile *tile, int group) {
    const Visibility *rules = &params->work.rules;
    Task task = {tile->head < 0 ? -1 : 0};
    task.row = tile->row + group * GROUP_ROWS;
    task.rows =
        Rows{tile->rows.batch, tile->rows.start + task.row, tile->head,
             task.row < 0 || tile->head < 0 ? 0 : min32(tile->rows.length - task.row, GROUP_ROWS)};
    task.grid = grid_of(PART, rules, tile->rows.length, tile->columns.length);
    if (task.rows.count > 0) {
        Range first = visible_columns(PART, rules, task.grid, task.row);
        Range last = visible_columns(PART, rules, task.grid, task.row + task.rows.count - 1);
        /* The other signs are applied along with the mask. */
        if (params->sign == 1 && (!SHARES_DSCORES || task.rows.count == GROUP_ROWS))
            task.unmasked = Range{last.begin, first.end};
        if (first.begin < last.end) {
            task.skipped_before = (uint32_t)(first.begin - tile->seen.begin) / TILE_COLUMNS;
            task.first_column = tile->seen.begin + task.skipped_before * TILE_COLUMNS;
            task.blocks = blocks_between(task.first_column, last.end);
        }
    }
    if (SHARES_DSCORES && tile->head >= 0) {
        task.dq_sums = view_row(&params->dq_sums, tile->columns.batch, tile->columns.start,
                                tile->head * params->work.repeats);
        task.first_token = tile->columns.start;
        task.skipped_before = 0;
        task.first_column = tile->seen.begin;
        task.blocks = blocks_between(tile->seen.begin, tile->seen.end);
    }
    task.skipped_after =
        blocks_between(tile->seen.begin, tile->seen.end) - task.skipped_before - task.blocks;
    return task;
}

/* Waits until the group has finished a task, and sends off its outputs. */
INLINE void store_outputs(const AttentionParams *params, Shared *shared, int group,
                          uint32_t round) {
    await_free(RING(shared->task_gates[group]), round + RESIDENT_STAGES);
    Rows rows = shared->tasks[group][round % RESIDENT_STAGES].rows;
    if (rows.count <= 0 || params->outputs_fp32[0].data)
        return;
    UNROLLED_FOR (int which = 0; which < OUTPUTS; which++)
        store_rows(resident_address(shared, group, round) + RESIDENT_AT(which), GROUP_ROWS,
                   OUTPUT_DIM(which), &params->outputs[which], rows);
    tma_await_stores();
}

INLINE void serve_group(const AttentionParams *params, Shared *shared, int group) {
    int32_t entry = 0;
    for (uint32_t round = 0;; round++) {
        if (group == 0)
            pick_tile(params, shared, round, &entry);
        await_full(RING(shared->tile_gates), round);
        Task task = task_of_group(params, &shared->tile, group);
        release(RING(shared->tile_gates), round);
        Rows rows = task.rows;
        rows.head /= ROWS_ARE_KEYS(PART) ? params->work.splits : 1;
        await_inputs(params);

        if (RESIDENT_STAGES == 1 && round > 0) { /* the one buffer is still in use */
            UNROLLED_FOR (int which = 0; which < RESIDENTS && task.blocks > 0; which++)
                prefetch_rows(GROUP_ROWS, INPUT_DIM(which), &params->resident[which], rows);
            store_outputs(params, shared, group, round - 1);
        }
        shared->tasks[group][round % RESIDENT_STAGES] = task;
        UNROLLED_FOR (int which = 0; which < RESIDENTS; which++) {
            uint32_t full = full_barrier(RING(shared->task_gates[group]), round);
            if (task.blocks > 0)
                load_rows(resident_address(shared, group, round) + RESIDENT_AT(which), GROUP_ROWS,
                          INPUT_DIM(which), &params->resident[which], rows,
                          params->input_dims[which], &params->blank, full);
            else
                barrier_arrive(full);
        }
        if (RESIDENT_STAGES == 2 && round > 0)
            store_outputs(params, shared, group, round - 1);
        if (task.blocks < 0)
            return;
    }
}

#endif
