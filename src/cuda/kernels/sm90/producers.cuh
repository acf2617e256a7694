/* The warps that feed an attention kernel's arithmetic. One streams the columns (stream.cuh). One
 * for each warpgroup brings its rows and takes its outputs away, and the first of those also picks
 * the tiles. */
#ifndef CATTN_CUDA_KERNELS_SM90_PRODUCERS_CUH
#define CATTN_CUDA_KERNELS_SM90_PRODUCERS_CUH

#include "cuda/kernels/score/mask_mod.cuh"
#include "cuda/kernels/sm90/stream.cuh"

/* Where a tile's first block begins. With pages that may be before the sequence does. */
INLINE int origin_of(const Sm90Params *params, const Tile *tile) {
    const PagedLoader *paged = &params->extras->paged;
    if (IS_INVARIANT)
        return aligned_origin(tile);
    return tile->seen.begin -
           (IS_PAGED ? rows_before(&paged->pages, paged->box_rows, tile->columns, tile->seen) : 0);
}

INLINE void pick_tile(const Sm90Params *params, Shared *shared, uint32_t round, int32_t *entry) {
    await_free(RING(shared->tile_mbarriers), round);
    if (PART != FORWARD ||
        schedule_is_ragged(
            &params->attention.schedule)) /* then even round 0 reads the tile queue */
        await_inputs(params);
    Tile *tile = &shared->tile;
    *tile = next_tile(&params->attention.schedule, round, entry);
    fit_to_sequence(&params->attention.schedule, tile);
    find_blocks(tile, origin_of(params, tile));
    barrier_arrive(full_barrier(RING(shared->tile_mbarriers), round));
}

/* By a whole warp. A block scan takes long, so its tile is claimed while the last is still
 * streamed. */
INLINE void pick_sparse_tile(const Sm90Params *params, Shared *shared, uint32_t round,
                             int32_t *entry) {
    await_inputs(params);
    if (lane_index() == 0) {
        shared->scan->tile = next_tile(&params->attention.schedule, round, entry);
        fit_to_sequence(&params->attention.schedule, &shared->scan->tile);
    }
    __syncwarp();
    if (shared->scan->tile.head >= 0)
        scan_tile(params, shared->scan);
    if (lane_index() == 0) {
        await_free(RING(shared->tile_mbarriers), round);
        shared->tile = shared->scan->tile;
        barrier_arrive(full_barrier(RING(shared->tile_mbarriers), round));
    }
}

INLINE Task task_of_group(const Sm90Params *params, const Tile *tile, int group) {
    const Visibility *rules = &params->attention.schedule.rules;
    Task task = {tile->head < 0 ? -1 : 0};
    const int tokens = tokens_of_group(params);
    task.row = tile->row + (IS_PAIRED ? 0 : group * tokens);
    task.rows =
        Rows{tile->rows.batch, tile->rows.start + task.row, tile->head,
             task.row < 0 || tile->head < 0 ? 0 : min32(tile->rows.length - task.row, tokens)};
    task.grid = grid_of(PART, rules, tile->rows.length, tile->columns.length);
    if (task.rows.count > 0) {
        Range first = visible_columns(PART, rules, task.grid, task.row);
        Range last = visible_columns(PART, rules, task.grid, task.row + task.rows.count - 1);
        Range own = {max32(first.begin, tile->seen.begin), min32(last.end, tile->seen.end)};
        /* The other signs are applied along with the mask. */
        if (params->attention.sign == 1 && (!SHARES_DSCORES || task.rows.count == GROUP_ROWS))
            task.unmasked = unmasked_columns(modifiers_of(params), first, last, tile->rows.length,
                                             tile->columns.length);
        if (is_sparse(params)) {
            task.skipped_before = min32(tile->runs[group].begin, tile->runs[group].end);
            task.blocks = tile->runs[group].end - task.skipped_before;
        } else if (own.begin < own.end) {
            task.skipped_before = (uint32_t)(own.begin - tile->first_column) / TILE_COLUMNS;
            task.first_column = tile->first_column + task.skipped_before * TILE_COLUMNS;
            task.blocks = blocks_between(task.first_column, own.end);
        }
    }
    if (SHARES_DSCORES && tile->head >= 0) {
        task.dq_sums =
            view_row(&params->attention.backward.dq_sums, tile->columns.batch, tile->columns.start,
                     tile->head * params->attention.schedule.repeats);
        task.skipped_before = 0;
        task.first_column = tile->first_column;
        task.blocks = tile->blocks;
    }
    if (ROWS_ARE_KEYS(PART)) {
        task.first_batch = tile->columns.batch;
        task.first_token = tile->columns.start;
    }
    if (HAS_SCALES)
        task.sequence = tile->sequence;
    if (IS_INVARIANT) {
        task.piece = tile->split.index;
        task.pieces = tile->split.count;
    }
    if (PART == FORWARD)
        task.partial = tile->split.count > 1 && tile->head >= 0 ? tile->split.partial + group : -1;
    else
        task.output_head = SHARES_DSCORES ? tile->head / params->attention.schedule.group_splits
                                          : output_head(tile);
    task.skipped_after = tile->blocks - task.skipped_before - task.blocks;
    return task;
}

/* Of k_scale or v_scale, if the task's keys all have the same. All of a tile's partials must agree
 * on it, even one with no blocks. */
INLINE float scale_of_sequence(const Sm90Params *params, const Task *task, const View *scales) {
    if (!scales->data || has_block_scales(params, scales) ||
        (task->blocks <= 0 && !leaves_partial(task)))
        return 1;
    return *(const float *)view_row(scales, task->sequence, 0,
                                    task->rows.head / params->attention.schedule.sharers);
}

/* Waits until the group has finished a task, and sends off its outputs. */
INLINE void store_outputs(const Sm90Params *params, Shared *shared, int group, uint32_t round) {
    await_free(RING(shared->task_mbarriers[group]), round + RESIDENT_STAGES);
    const Task *task = &shared->tasks[group][round % RESIDENT_STAGES];
    Rows rows = task->rows;
    if (rows.count <= 0 || leaves_partial(task) || params->attention.outputs_fp32[0].data)
        return;
    UNROLLED_FOR (int which = 0; which < OUTPUTS; which++)
        store_rows(resident_address(shared, group, round) + RESIDENT_AT(which),
                   tokens_of_group(params), OUTPUT_DIM(which),
                   &params->outputs[output_of(group, which)], rows,
                   params->attention.output_dims[output_of(group, which)]);
    tma_await_stores();
}

/* What a task needs from global memory, or leaves there. */
INLINE void complete_task(const Sm90Params *params, Task *task, const float *dscore_scale,
                          ColumnSplit split) {
    if (PART != FORWARD && DTYPE_IS_FP16)
        task->dscore_scale = dscore_scale ? *dscore_scale : 1;
    if (PART != FORWARD && params->attention.schedule.queue->large_lse == LARGE_LSE_SEEN)
        task->unmasked = Range{};
    if (HAS_SCALES) {
        task->scales[0] = scale_of_sequence(params, task, &params->extras->scales.k);
        task->scales[1] = scale_of_sequence(params, task, &params->extras->scales.v);
    }
    Rows rows = task->rows;
    if (leaves_partial(task) && !IS_INVARIANT)
        params->attention.partials.headings[task->partial] = heading_of(
            PackedTile{rows.batch, rows.token, rows.count, rows.head, packing_of(params)->heads},
            split, value_scale_of(params, task));
}

/* In pieces, since the producers have no registers for all of it. */
INLINE void copy_task(Task *to, const Task *from) {
    ROLLED_FOR (int i = 0; i < sizeof(Task) / sizeof(uint4); i++)
        store_piece(shared_address(to) + i * sizeof(uint4),
                    load_piece(shared_address(from) + i * sizeof(uint4)));
}

INLINE Rows resident_rows_of(const Sm90Params *params, const Task *task) {
    Rows rows = task->rows;
    rows.head /= ROWS_ARE_KEYS(PART) ? params->attention.schedule.group_splits : 1;
    return rows;
}

/* By one lane. The buffer may still be `occupied` by an earlier task. Returns the tile's blocks, or
 * -1 when the work is done. */
INLINE int start_task(const Sm90Params *params, Shared *shared, int group, uint32_t round,
                      bool occupied) {
    Task *task = &shared->next_tasks[group];
    await_full(RING(shared->tile_mbarriers), round);
    *task = task_of_group(params, &shared->tile, group);
    const float *dscore_scale = find_dscore_scale(&params->attention, &shared->tile);
    const ColumnSplit split = shared->tile.split;
    release(RING(shared->tile_mbarriers), round);
    await_inputs(params);
    complete_task(params, task, dscore_scale, split);

    if (occupied) {
        UNROLLED_FOR (int which = 0; which < RESIDENTS && task->blocks > 0; which++)
            prefetch_rows(tokens_of_group(params), STORED_DIM(which),
                          &params->resident[resident_of(group, which)],
                          resident_rows_of(params, task),
                          resident_dim(&params->attention, resident_of(group, which)));
        store_outputs(params, shared, group, round - RESIDENT_STAGES);
    }
    copy_task(&shared->tasks[group][round % RESIDENT_STAGES], task);
    const Rows rows = resident_rows_of(params, task);
    const int blocks = task->blocks;
    UNROLLED_FOR (int which = 0; which < RESIDENTS; which++) {
        uint32_t full = full_barrier(RING(shared->task_mbarriers[group]), round);
        if (blocks > 0)
            load_packed_rows(resident_address(shared, group, round) + RESIDENT_AT(which),
                             tokens_of_group(params), packed_heads(packing_of(params)),
                             STORED_DIM(which), &params->resident[resident_of(group, which)], rows,
                             resident_dim(&params->attention, resident_of(group, which)),
                             &params->blank, full);
        else
            barrier_arrive(full);
    }
    return blocks < 0 ? -1 : task->skipped_before + blocks + task->skipped_after;
}

/* A tile with so few blocks takes less time than it does to pick the next and fetch its rows. So
 * then the picking goes first, and the previous outputs wait until their buffer is needed. With
 * wider heads only a single block is that brief. */
#define BRIEF_BLOCKS (QK_DIM <= 64 ? 512 / TILE_COLUMNS : 2)

/* A warp serves its own group, and the third too if that one's warp streams. Lanes other than the
 * first stay only for block scans. */
INLINE void serve_groups(const Sm90Params *params, Shared *shared, int own) {
    const bool scans = own == 0 && is_sparse(params);
    const int last = own + (GROUPS == 3 && STREAMERS == 2 && own == 1);
    int32_t entry = 0;
    bool occupied = false;
    for (int round = 0, blocks = scans || lane_index() == 0 ? 0 : -1; blocks >= 0; round++) {
        if (scans)
            pick_sparse_tile(params, shared, round, &entry);
        else if (own == 0)
            pick_tile(params, shared, round, &entry);
        if (!scans || lane_index() == 0) {
            ROLLED_FOR (int group = own; group <= last; group++)
                blocks = start_task(params, shared, group, round, occupied);
            occupied = RESIDENT_STAGES == 1 || (round > 0 && blocks >= 0 && blocks < BRIEF_BLOCKS);
            ROLLED_FOR (int group = own; group <= last && !occupied && round > 0; group++)
                store_outputs(params, shared, group, round - 1);
        }
        if (scans)
            blocks = uniform(blocks);
    }
}

#endif
