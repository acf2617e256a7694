/* The threads that feed the forward kernel's arithmetic: one streams keys and values, and one for
 * each warpgroup brings its queries and takes its output away. The first of those also picks the
 * tiles. Each works out what it can before it waits for the previous kernel on the stream. */
#ifndef CATTN_CUDA_KERNELS_SM90_FORWARD_PRODUCERS_CUH
#define CATTN_CUDA_KERNELS_SM90_FORWARD_PRODUCERS_CUH

#include "cuda/kernels/sm90/forward_shared.cuh"

INLINE void load_block(const ForwardParams *params, Shared *shared, Rows rows, uint32_t step) {
    Ring keys = RING(shared->key_gates), values = RING(shared->value_gates);
    await_free(keys, step);
    load_rows(shared_address(shared->keys[step % KEY_STAGES]), TILE_KEYS, QK_DIM, &params->k, rows,
              full_barrier(keys, step));
    await_free(values, step);
    load_rows(shared_address(shared->values[step % KEY_STAGES]), TILE_KEYS, VALUE_DIM, &params->v,
              rows, full_barrier(values, step));
}

/* Releasing a tile lets the next be picked. That is done this far before its end: early enough for
 * the next queries to arrive in time, and late enough that blocks claim work as they need it. */
#define LEAD_KEYS 128

INLINE void stream_keys(const ForwardParams *params, Shared *shared) {
    for (uint32_t round = 0, step = 0;; round++) {
        await_full(RING(shared->tile_gates), round);
        const Tile *tile = &shared->tile;
        if (tile->head < 0)
            return;
        Rows rows = {tile->keys.batch, tile->keys.start + tile->seen.begin,
                     tile->head / params->work.heads_per_kv_head};
        bool released = false;
        await_previous_kernel();
        for (int left = tile->seen.end - tile->seen.begin;; left -= TILE_KEYS) {
            if (left <= LEAD_KEYS && !released) {
                release(RING(shared->tile_gates), round);
                released = true;
            }
            if (left <= 0)
                break;
            rows.count = min32(left, TILE_KEYS);
            load_block(params, shared, rows, step++);
            rows.token += TILE_KEYS;
        }
    }
}

INLINE void pick_tile(const Work *work, Shared *shared, uint32_t round, int32_t *entry) {
    await_free(RING(shared->tile_gates), round);
    shared->tile = next_tile(work, round, entry);
    barrier_arrive(full_barrier(RING(shared->tile_gates), round));
}

INLINE Rows rows_of_group(const Tile *tile, int group) {
    int query = tile->query + group * GROUP_QUERIES;
    Rows rows = {tile->queries.batch, tile->queries.start + query, tile->head,
                 query < 0 || tile->head < 0 ? 0
                                             : min32(tile->queries.length - query, GROUP_QUERIES)};
    return rows;
}

INLINE Task task_of_group(const ForwardParams *params, const Tile *tile, int group) {
    const Visibility *rules = &params->work.rules;
    Task task = {tile->head < 0 ? -1 : 0};
    task.rows = rows_of_group(tile, group);
    task.keys = tile->keys.length;
    task.position = first_position(rules, tile->queries.length, task.keys) + tile->query +
                    group * GROUP_QUERIES;
    TileKeys seen = keys_of_tile(rules, task.position, task.rows.count, task.keys);
    if (task.rows.count > 0 && seen.some.begin < seen.some.end) {
        task.skipped_before = (uint32_t)(seen.some.begin - tile->seen.begin) / TILE_KEYS;
        task.first_key = tile->seen.begin + task.skipped_before * TILE_KEYS;
        task.blocks = blocks_in(Range{task.first_key, seen.some.end});
    }
    task.skipped_after = blocks_in(tile->seen) - task.skipped_before - task.blocks;
    if (params->sign == 1) /* the other signs are applied along with the mask */
        task.unmasked = seen.all;
    return task;
}

/* Waits until the group has finished a task, and sends off its output. */
INLINE void store_output(const ForwardParams *params, Shared *shared, int group, uint32_t round) {
    await_free(RING(shared->task_gates[group]), round + QUERY_STAGES);
    Rows rows = shared->tasks[group][round % QUERY_STAGES].rows;
    if (rows.count > 0 && !params->out_fp32.data)
        store_rows(shared_address(shared->queries[group][round % QUERY_STAGES]), GROUP_QUERIES,
                   VALUE_DIM, &params->out, rows);
}

INLINE void serve_group(const ForwardParams *params, Shared *shared, int group) {
    int32_t entry = 0;
    for (uint32_t round = 0;; round++) {
        if (group == 0)
            pick_tile(&params->work, shared, round, &entry);
        await_full(RING(shared->tile_gates), round);
        Task task = task_of_group(params, &shared->tile, group);
        release(RING(shared->tile_gates), round);
        await_previous_kernel();

        if (QUERY_STAGES == 1 && round > 0) { /* the one buffer is still in use */
            if (task.blocks > 0)
                prefetch_rows(GROUP_QUERIES, QK_DIM, &params->q, task.rows);
            store_output(params, shared, group, round - 1);
        }
        uint32_t full = full_barrier(RING(shared->task_gates[group]), round);
        shared->tasks[group][round % QUERY_STAGES] = task;
        if (task.blocks > 0)
            load_rows(shared_address(shared->queries[group][round % QUERY_STAGES]), GROUP_QUERIES,
                      QK_DIM, &params->q, task.rows, full);
        else
            barrier_arrive(full);
        if (QUERY_STAGES == 2 && round > 0)
            store_output(params, shared, group, round - 1);
        if (task.blocks < 0)
            return;
    }
}

#endif
