/* The warps that feed an attention kernel's arithmetic. One streams the columns (stream.cuh). One
 * for each warpgroup brings its rows and takes its outputs away, and the first of those also picks
 * the tiles. */
#ifndef CATTN_CUDA_KERNELS_SM90_PRODUCERS_CUH
#define CATTN_CUDA_KERNELS_SM90_PRODUCERS_CUH

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/score/mask_mod.cuh"
#include "cuda/kernels/sm90/stream.cuh"

INLINE void pick_tile(const Sm90Params *params, Shared *shared, uint32_t round, int32_t *entry) {
    await_free(RING(shared->tile_mbarriers), round);
    if (PART != FORWARD ||
        schedule_is_ragged(
            &params->attention.schedule)) /* then even round 0 reads the tile queue */
        await_inputs(params);
    shared->tile = next_tile(&params->attention.schedule, round, entry);
    barrier_arrive(full_barrier(RING(shared->tile_mbarriers), round));
}

/* By a whole warp. A block scan takes long, so its tile is claimed while the last is still
 * streamed. */
INLINE void pick_sparse_tile(const Sm90Params *params, Shared *shared, uint32_t round,
                             int32_t *entry) {
    await_inputs(params);
    if (lane_index() == 0)
        shared->scan.tile = next_tile(&params->attention.schedule, round, entry);
    __syncwarp();
    if (shared->scan.tile.head >= 0)
        scan_tile(params, &shared->scan);
    if (lane_index() == 0) {
        await_free(RING(shared->tile_mbarriers), round);
        shared->tile = shared->scan.tile;
        barrier_arrive(full_barrier(RING(shared->tile_mbarriers), round));
    }
}

INLINE Task task_of_group(const Sm90Params *params, const Tile *tile, int group) {
    const Visibility *rules = &params->attention.schedule.rules;
    Task task = {tile->head < 0 ? -1 : 0};
    task.row = tile->row + (IS_PAIRED ? 0 : group * GROUP_ROWS);
    task.rows =
        Rows{tile->rows.batch, tile->rows.start + task.row, tile->head,
             task.row < 0 || tile->head < 0 ? 0 : min32(tile->rows.length - task.row, GROUP_ROWS)};
    task.grid = grid_of(PART, rules, tile->rows.length, tile->columns.length);
    int origin = first_column_of(params, tile);
    if (task.rows.count > 0) {
        Range first = visible_columns(PART, rules, task.grid, task.row);
        Range last = visible_columns(PART, rules, task.grid, task.row + task.rows.count - 1);
        /* The other signs are applied along with the mask. */
        if (params->attention.sign == 1 && (!SHARES_DSCORES || task.rows.count == GROUP_ROWS))
            task.unmasked = unmasked_columns(modifiers_of(params), first, last, tile->rows.length,
                                             tile->columns.length);
        if (is_sparse(params)) {
            task.skipped_before = min32(tile->runs[group].begin, tile->runs[group].end);
            task.blocks = tile->runs[group].end - task.skipped_before;
        } else if (first.begin < last.end) {
            task.skipped_before = (uint32_t)(first.begin - origin) / TILE_COLUMNS;
            task.first_column = origin + task.skipped_before * TILE_COLUMNS;
            task.blocks = blocks_between(task.first_column, last.end);
        }
    }
    if (SHARES_DSCORES && tile->head >= 0) {
        task.dq_sums =
            view_row(&params->attention.backward.dq_sums, tile->columns.batch, tile->columns.start,
                     tile->head * params->attention.schedule.repeats);
        task.skipped_before = 0;
        task.first_column = tile->seen.begin;
        task.blocks = blocks_between(tile->seen.begin, tile->seen.end);
    }
    if (ROWS_ARE_KEYS(PART)) {
        task.first_batch = tile->columns.batch;
        task.first_token = tile->columns.start;
    }
    if (HAS_SCALES)
        task.sequence = tile->sequence;
    task.skipped_after = blocks_of(params, tile) - task.skipped_before - task.blocks;
    return task;
}

/* Of k_scale or v_scale, if the task's keys all have the same. */
INLINE float scale_of_sequence(const Sm90Params *params, const Task *task, const View *scales) {
    if (!scales->data || has_block_scales(params, scales) || task->blocks <= 0)
        return 1;
    return *(const float *)view_row(scales, task->sequence, 0,
                                    task->rows.head / params->attention.schedule.sharers);
}

/* Waits until the group has finished a task, and sends off its outputs. */
INLINE void store_outputs(const Sm90Params *params, Shared *shared, int group, uint32_t round) {
    await_free(RING(shared->task_mbarriers[group]), round + RESIDENT_STAGES);
    Rows rows = shared->tasks[group][round % RESIDENT_STAGES].rows;
    if (rows.count <= 0 || params->attention.outputs_fp32[0].data)
        return;
    UNROLLED_FOR (int which = 0; which < OUTPUTS; which++)
        store_rows(resident_address(shared, group, round) + RESIDENT_AT(which), GROUP_ROWS,
                   OUTPUT_DIM(which), &params->outputs[output_of(group, which)], rows);
    tma_await_stores();
}

/* By one lane. False when the work is done. */
INLINE bool start_task(const Sm90Params *params, Shared *shared, int group, uint32_t round) {
    await_full(RING(shared->tile_mbarriers), round);
    Task task = task_of_group(params, &shared->tile, group);
    const float *dscore_scale = find_dscore_scale(&params->attention, &shared->tile);
    release(RING(shared->tile_mbarriers), round);
    Rows rows = task.rows;
    rows.head /= ROWS_ARE_KEYS(PART) ? params->attention.schedule.splits : 1;
    await_inputs(params);
    if (PART == FORWARD && task.blocks >= 0)
        task.sink = sink_of(&params->attention.epilogue, rows.head);
    if (PART != FORWARD && DTYPE_IS_FP16)
        task.dscore_scale = dscore_scale ? *dscore_scale : 1;
    if (HAS_SCALES) {
        task.scales[0] = scale_of_sequence(params, &task, &params->extras->scales.k);
        task.scales[1] = scale_of_sequence(params, &task, &params->extras->scales.v);
    }

    if (RESIDENT_STAGES == 1 && round > 0) { /* the one buffer is still in use */
        UNROLLED_FOR (int which = 0; which < RESIDENTS && task.blocks > 0; which++)
            prefetch_rows(GROUP_ROWS, STORED_DIM(which),
                          &params->resident[resident_of(group, which)], rows);
        store_outputs(params, shared, group, round - 1);
    }
    shared->tasks[group][round % RESIDENT_STAGES] = task;
    UNROLLED_FOR (int which = 0; which < RESIDENTS; which++) {
        uint32_t full = full_barrier(RING(shared->task_mbarriers[group]), round);
        if (task.blocks > 0)
            load_rows(resident_address(shared, group, round) + RESIDENT_AT(which), GROUP_ROWS,
                      STORED_DIM(which), &params->resident[resident_of(group, which)], rows,
                      params->attention.input_dims[resident_of(group, which)], &params->blank,
                      full);
        else
            barrier_arrive(full);
    }
    return task.blocks >= 0;
}

/* A warp serves its own group, and the third too if that one's warp streams. Lanes other than the
 * first stay only for block scans. */
INLINE void serve_groups(const Sm90Params *params, Shared *shared, int own) {
    bool scans = own == 0 && is_sparse(params), more = scans || lane_index() == 0;
    const int last = own + (GROUPS == 3 && STREAMERS == 2 && own == 1);
    int32_t entry = 0;
    for (uint32_t round = 0; more; round++) {
        if (scans)
            pick_sparse_tile(params, shared, round, &entry);
        else if (own == 0)
            pick_tile(params, shared, round, &entry);
        if (!scans || lane_index() == 0) {
            ROLLED_FOR (int group = own; group <= last; group++)
                more = start_task(params, shared, group, round);
            ROLLED_FOR (int group = own; group <= last && RESIDENT_STAGES == 2 && round > 0;
                        group++)
                store_outputs(params, shared, group, round - 1);
        }
        if (scans)
            more = uniform(more);
    }
}

#endif
