/* The producer loop, which streams a tile's columns into shared memory. Its three steps know
 * nothing of each other:
 *
 *     which blocks    blocks.cuh    all in the rows' ranges, or those that a mask leaves
 *     the loader      loaders.cuh   dense or paged
 *     the storage     shared.cuh    as it is, or through storage/dequantizer.cuh
 */
#ifndef CATTN_CUDA_KERNELS_SM90_STREAM_CUH
#define CATTN_CUDA_KERNELS_SM90_STREAM_CUH

#include "cuda/kernels/sm90/blocks.cuh"
#include "cuda/kernels/sm90/loaders.cuh"

/* Called as late as can be, so that a first tile is worked out while the previous kernel ends. */
INLINE void await_inputs(const Sm90Params *params) {
    if (PART == FORWARD || params->attention.overlap != FOLLOWS_IN_PDL_CHAIN)
        await_previous_kernel();
}

/* Releasing a tile lets the next be picked. That is done this far before its end: early enough for
 * the next rows to arrive in time, and late enough that blocks claim work as they need it. Pages
 * take longer, since they must be looked up. */
#define LEAD_BLOCKS ((IS_PAGED ? 384 : 128) / TILE_COLUMNS)

/* Issuing the loads of small page boxes takes most of a block's time, so where there are two
 * STREAMERS each takes one tensor. */
typedef struct Stream {
    int index;            /* among the STREAMERS */
    uint32_t round, step; /* tiles and blocks so far */
    bool holds_tile;      /* in the lane that arrives for the warp */
} Stream;

INLINE void release_tile(Shared *shared, Stream *stream, bool now) {
    if (stream->holds_tile && now) {
        release(RING(shared->tile_mbarriers), stream->round);
        stream->holds_tile = false;
    }
}

INLINE void publish_block_info(Shared *shared, const BlockInfo *next_info, uint32_t step) {
    if (lane_index() < sizeof(BlockInfo) / 8)
        ((uint64_t *)&shared->infos[step % BLOCK_INFOS])[lane_index()] =
            ((const uint64_t *)next_info)[lane_index()];
    __syncwarp();
}

INLINE void load_block(const Sm90Params *params, Shared *shared, const Tile *tile, Loader *loader,
                       const Stream *stream) {
    const BlockInfo *next_info = &shared->streamers[stream->index].next_info;
    if (IS_MODIFIED && stream->index == 0)
        publish_block_info(shared, next_info, stream->step);
    UNROLLED_FOR (int which = 0; which < 2; which++) {
        if (STREAMERS == 2 && which != stream->index)
            continue;
        Ring ring = landing_ring(shared, which);
        uint32_t full = full_barrier(ring, stream->step);
        if (TRADES_BUFFERS) /* then the buffer was last the other tensor's */
            await_free(landing_ring(shared, 1 - which), stream->step);
        load_tensor(params, tile, loader, which, landing_address(shared, which, stream->step), ring,
                    stream->step);
        if (STREAMING_LANES_ARRIVE && which == 0)
            load_floats(params, shared, loader->block, stream->step, full);
        if (BIAS_LOADS && which == 1 && lane_index() == 0)
            load_biases(params, shared, next_info, stream->step, full);
        __syncwarp();
    }
}

/* The streamer releases the tile before it has finished with it, and so needs a copy: in registers,
 * or in shared memory where classifying blocks takes those. */
INLINE const Tile *copy_tile(const Sm90Params *params, Shared *shared, Streamer *own,
                             Tile *in_registers) {
    if (!IS_MODIFIED) {
        *in_registers = shared->tile;
    } else if (lane_index() == 0) {
        own->tile = shared->tile;
        own->site = site_of(&params->attention.schedule, &shared->tile);
    }
    __syncwarp();
    return IS_MODIFIED ? &own->tile : in_registers;
}

INLINE void stream_tile(const Sm90Params *params, Shared *shared, Stream *stream) {
    const Schedule *schedule = &params->attention.schedule;
    Streamer *own = &shared->streamers[stream->index];
    Tile copy;
    const Tile *tile = copy_tile(params, shared, own, &copy);
    int head =
        ROWS_ARE_KEYS(PART) ? tile->head * schedule->repeats : tile->head / schedule->sharers;
    await_inputs(params);
    ROLLED_FOR (int repeat = 0; repeat < repeats_of(schedule); repeat++) {
        Blocks blocks = start_blocks(params, tile, own, repeat);
        Loader loader = start_loader(tile, head + repeat);
        for (;; stream->step++) {
            release_tile(shared, stream,
                         repeat == repeats_of(schedule) - 1 && blocks.left <= LEAD_BLOCKS);
            if (blocks.left <= 0)
                break;
            next_block(params, tile, own, &blocks);
            seek(params, tile, &loader, blocks.column);
            load_block(params, shared, tile, &loader, stream);
        }
    }
    __syncwarp();
}

INLINE void stream_columns(const Sm90Params *params, Shared *shared, int index) {
    for (Stream stream = {STREAMERS == 2 ? index : 0};; stream.round++) {
        await_full(RING(shared->tile_mbarriers), stream.round);
        if (shared->tile.head < 0)
            return;
        stream.holds_tile = arrives_for_warp();
        stream_tile(params, shared, &stream);
    }
}

#endif
