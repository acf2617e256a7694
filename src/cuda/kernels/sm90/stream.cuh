/* The warp that streams a tile's columns into shared memory, block by block. */
#ifndef CATTN_CUDA_KERNELS_SM90_STREAM_CUH
#define CATTN_CUDA_KERNELS_SM90_STREAM_CUH

#include "cuda/kernels/sm90/survey.cuh"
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
                    shared_address(&shared->floats[step % STREAM_STAGES][which][query]),
                    (const float *)(first + which * prepared->dim_stride) + query,
                    query < queries.count);
        }
}

INLINE void load_key_scales(const Sm90Fp8Params *params, Shared *shared, Rows keys, uint32_t step) {
    UNROLLED_FOR (int base = 0; base < TILE_COLUMNS; base += 32) {
        int key = base + lane_index(), block = (keys.token + key) >> params->scale_block_log2;
        if (key < TILE_COLUMNS && has_blocks(params, &params->k_scale))
            copy_float_async(shared_address(&shared->floats[step % STREAM_STAGES][0][key]),
                             view_row(&params->k_scale, keys.batch, block, keys.head),
                             key < keys.count);
    }
}

INLINE void arrive_as_lane(uint32_t barrier) {
    if (FOR_RACECHECK) {
        await_own_copies();
        barrier_arrive(barrier);
    } else {
        arrive_after_copies(barrier);
    }
}

/* By one lane, for each group whose verdict asks for it. */
INLINE void load_biases(const AttentionParams *params, Shared *shared, uint32_t step) {
    const Note *note = &shared->notes[step % NOTES];
    const Site *site = &note->site;
    uint32_t full = full_barrier(RING(shared->stream_gates[1]), step);
    ROLLED_FOR (int group = 0; group < BIAS_LOADS; group++) {
        int row = site->row + group * GROUP_ROWS;
        uint32_t verdict = verdict_of_group(note->verdicts, group);
        if (!has(modifiers_of(params), HAS_MAPPED_BIAS) || !(verdict & MUST_READ(OF_BIAS)))
            barrier_arrive(full);
        else if (ROWS_ARE_KEYS(PART))
            load_bias(bias_address(shared, group, step), &whole_params(params)->bias,
                      &maps_of(params)->blank, site->sequence, site->head, note->column, row,
                      site->grid.columns, site->rows, full);
        else
            load_bias(bias_address(shared, group, step), &whole_params(params)->bias,
                      &maps_of(params)->blank, site->sequence, site->head, row, note->column,
                      site->rows, site->grid.columns, full);
    }
}

INLINE void load_block(const AttentionParams *params, Shared *shared, Rows block, uint32_t step) {
    UNROLLED_FOR (int which = 0; which < 2; which++) {
        Ring ring = RING(shared->stream_gates[which]);
        await_free(ring, step);
        if (lane_index() == 0)
            load_rows(streamed_address(shared, which, step), TILE_COLUMNS, STORED_DIM(which),
                      &maps_of(params)->streamed[which], block, params->input_dims[which],
                      &maps_of(params)->blank, full_barrier(ring, step));
        if (ROWS_ARE_KEYS(PART) && which == 0)
            load_prepared(&params->prepared, shared, block, step);
        if (FEATURES == FP8 && which == 0)
            load_key_scales(fp8_params(params), shared, block, step);
        if (STREAMING_LANES_ARRIVE && which == 0)
            arrive_as_lane(full_barrier(ring, step));
        if (FEATURES == BIASED && which == 1 && lane_index() == 0)
            load_biases(params, shared, step);
        __syncwarp();
    }
}

/* Releasing a tile lets the next be picked. That is done this far before its end: early enough for
 * the next rows to arrive in time, and late enough that blocks claim work as they need it. Pages
 * take longer, since they must be looked up. */
#define LEAD_COLUMNS (IS_PAGED ? 384 : 128)

typedef struct Stream {
    uint32_t round, step; /* tiles and blocks so far */
    bool holds_tile;      /* in the lane that arrives for the warp */
} Stream;

INLINE void release_tile(Shared *shared, Stream *stream, bool now) {
    if (stream->holds_tile && now) {
        release(RING(shared->tile_gates), stream->round);
        stream->holds_tile = false;
    }
}

INLINE void stream_plain_tile(const AttentionParams *params, Shared *shared, Stream *stream) {
    const Work *work = &params->work;
    const Tile *tile = &shared->tile;
    int end = tile->columns.start + tile->seen.end, columns = tile->seen.end - tile->seen.begin;
    Rows block = {tile->columns.batch, 0,
                  ROWS_ARE_KEYS(PART) ? tile->head * work->repeats : tile->head / work->sharers};
    __syncwarp();
    await_inputs(params);
    for (int heads_left = repeats_of(work); heads_left > 0; heads_left--, block.head++) {
        for (int left = columns;; left -= TILE_COLUMNS) {
            release_tile(shared, stream, heads_left == 1 && left <= LEAD_COLUMNS);
            if (left <= 0)
                break;
            block.token = end - left;
            block.count = min32(left, TILE_COLUMNS);
            load_block(params, shared, block, stream->step++);
        }
    }
}

/* Issuing the loads of small slabs takes most of a block's time, so where there are two STREAMERS
 * each takes one tensor. Each lane looks up a slab, which may serve for several blocks. */
INLINE void stream_paged_tile(const AttentionParams *params, Shared *shared, Stream *stream,
                              int streamer) {
    const Sm90PagedParams *paged = paged_params(params);
    const Tile *tile = &shared->tile;
    const Span keys = tile->columns;
    const Range seen = tile->seen;
    int sequence = tile->sequence, head = tile->head / params->work.sharers,
        column = first_column_of(params, tile);
    __syncwarp();
    await_inputs(params);
    for (Slab slab = {{}, -1};;
         column += TILE_COLUMNS, slab.offset -= TILE_COLUMNS, stream->step++) {
        release_tile(shared, stream, seen.end - column <= LEAD_COLUMNS);
        if (column >= seen.end)
            break;
        if (!any_lane(slab.offset >= 0))
            slab = find_slab(&paged->pages, paged->slab_rows, lane_index(), sequence, keys, column,
                             seen);
        UNROLLED_FOR (int which = 0; which < 2; which++) {
            Ring ring = RING(shared->stream_gates[which ? NARROW_VALUES : 0]);
            if (STREAMERS == 2 && which != streamer)
                continue;
            await_free(ring, stream->step);
            load_slabs(WIDENS && which ? narrow_address(shared, stream->step)
                                       : streamed_address(shared, which, stream->step),
                       INPUT_DIM(which) / (IS_FP8 ? 2 : 1), &maps_of(params)->streamed[which],
                       &paged->late[which], &paged->pages, slab, paged->slab_rows, head,
                       params->input_dims[which], &maps_of(params)->blank,
                       full_barrier(ring, stream->step));
        }
    }
}

/* Sends the blocks of the draft's head that are not hidden, each with its note. */
INLINE void stream_noted_blocks(const AttentionParams *params, Shared *shared, Stream *stream,
                                bool is_last_head) {
    const Tile *tile = &shared->own_tile;
    int left = blocks_of(params, tile);
    ROLLED_FOR (int first = tile->seen.begin; left > 0; first += 32 * TILE_COLUMNS) {
        uint32_t verdicts = judge_blocks(params, &shared->own_site, first, tile->seen.end);
        ROLLED_FOR (uint32_t lanes = __ballot_sync(ALL_LANES, verdicts != ALL_HIDDEN);
                    lanes && left > 0; lanes &= lanes - 1, left--) {
            release_tile(shared, stream, is_last_head && left <= LEAD_COLUMNS / TILE_COLUMNS);
            int lane = __ffs(lanes) - 1, column = first + lane * TILE_COLUMNS;
            if (lane_index() == lane) {
                shared->draft.column = column;
                shared->draft.verdicts = verdicts;
            }
            __syncwarp();
            if (lane_index() < sizeof(Note) / 8)
                ((uint64_t *)&shared->notes[stream->step % NOTES])[lane_index()] =
                    ((const uint64_t *)&shared->draft)[lane_index()];
            __syncwarp();
            Rows block = {tile->columns.batch, tile->columns.start + column,
                          ROWS_ARE_KEYS(PART) ? shared->draft.site.head : tile->head,
                          min32(tile->seen.end - column, TILE_COLUMNS)};
            load_block(params, shared, block, stream->step++);
        }
    }
}

INLINE void stream_modified_tile(const AttentionParams *params, Shared *shared, Stream *stream) {
    int repeats = repeats_of(&params->work);
    if (lane_index() == 0) {
        shared->own_tile = shared->tile;
        shared->own_site = site_of(&params->work, &shared->tile);
        shared->own_tile.head = shared->own_site.head / params->work.sharers; /* to stream */
    }
    ROLLED_FOR (int repeat = 0; repeat < repeats; repeat++) {
        __syncwarp();
        if (lane_index() == 0) {
            shared->draft.site = shared->own_site;
            shared->draft.site.head += repeat;
            complete_note(modifiers_of(params), &shared->draft);
        }
        __syncwarp();
        stream_noted_blocks(params, shared, stream, repeat == repeats - 1);
    }
    __syncwarp();
    release_tile(shared, stream, true);
}

INLINE void stream_columns(const AttentionParams *params, Shared *shared, int streamer) {
    for (Stream stream = {};; stream.round++) {
        await_full(RING(shared->tile_gates), stream.round);
        if (shared->tile.head < 0)
            return;
        stream.holds_tile = arrives_for_warp();
        if (IS_MODIFIED) {
            await_inputs(params);
            stream_modified_tile(params, shared, &stream);
        } else if (IS_PAGED) {
            stream_paged_tile(params, shared, &stream, streamer);
        } else {
            stream_plain_tile(params, shared, &stream);
        }
    }
}

#endif
