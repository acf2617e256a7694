/* The warpgroup that dequantises an FP8 cache, block by block, between TMA and the tensor cores. It
 * takes the values, and the keys too unless the queries are in FP8. Where the scales go by blocks,
 * it applies the values' and fetches the keys', which the consumers apply to the scores. */
#ifndef CATTN_CUDA_KERNELS_STORAGE_DEQUANTIZER_CUH
#define CATTN_CUDA_KERNELS_STORAGE_DEQUANTIZER_CUH

#include "cuda/kernels/sm90/shared.cuh"
#include "cuda/kernels/storage/e4m3.cuh"

/* A thread has a row in each GROUP_ROWS of a block. Neighbouring lanes have neighbouring rows,
 * which the swizzle spreads over the banks. */
#define OWN_ROWS CEIL_DIV(TILE_COLUMNS, GROUP_ROWS)

/* What the look-up of a tile's scales needs. Rows count along the sequence's line in the cache. */
typedef struct ScaleSite {
    int sequence, head;
    int start; /* the row of key 0 */
    Range seen;
} ScaleSite;

/* Of a block: those of this thread's values, and of one key. */
typedef struct Scales {
    float values[OWN_ROWS], key;
} Scales;

INLINE float find_scale(const Sm90Params *params, const View *scales, const ScaleSite *site,
                        int key) {
    const Pages *pages = &params->extras->paged.pages;
    if (!scales->data || key < site->seen.begin || key >= site->seen.end)
        return 1;
    Slot slot =
        slot_of_scale(pages, site->sequence, find_slot(pages, site->sequence, site->start + key));
    return page_exists(pages, slot.page)
               ? *(const float *)view_row(scales, slot.page, slot.row, site->head)
               : 1;
}

INLINE Scales find_scales(const Sm90Params *params, const ScaleSite *site, int column) {
    const Fp8Scales *all = &params->extras->scales;
    Scales scales;
    UNROLLED_FOR (int i = 0; i < OWN_ROWS; i++)
        scales.values[i] =
            find_scale(params, &all->v, site, column + i * GROUP_ROWS + threadIdx.x % GROUP_ROWS);
    scales.key = find_scale(params, &all->k, site, column + threadIdx.x % TILE_COLUMNS);
    return scales;
}

/* A thread takes 16 elements at a time. Its loads run well ahead, since they get only what the
 * tensor cores leave of shared memory's bandwidth. */
INLINE void dequantize_tensor(Shared *shared, int which, uint32_t step, const float *scales) {
    uint32_t from = fp8_address(shared, which, step), to = streamed_address(shared, which, step);
    uint32_t own_row = threadIdx.x % GROUP_ROWS, own_column = threadIdx.x / GROUP_ROWS % 2 * 16;
    const int across = INPUT_DIM(which) / 32, count = OWN_ROWS * across, ahead = scales ? 1 : 3;
    uint4 pieces[OWN_ROWS * QK_DIM / 32];
    UNROLLED_FOR (int piece = -ahead; piece < count; piece++) {
        const int next = piece + ahead;
        if (next < count)
            pieces[next] =
                load_piece(from + element_offset(TILE_COLUMNS, next / across * GROUP_ROWS,
                                                 next % across * 16, own_row, own_column / 2));
        UNROLLED_FOR (int i = 0; i < 2 && piece >= 0; i++) {
            const uint4 four = pieces[piece];
            uint2 eight = i ? uint2{four.z, four.w} : uint2{four.x, four.y};
            store_piece(to + element_offset(TILE_COLUMNS, piece / across * GROUP_ROWS,
                                            piece % across * 32 + 8 * i, own_row, own_column),
                        scales ? dequantize_and_scale_eight(eight, scales[piece / across])
                               : dequantize_eight(eight, which == 0 && MULTIPLIES_IN_FP16));
        }
    }
}

/* `scales` is NULL unless they go by blocks. */
INLINE void dequantize_block(Shared *shared, uint32_t step, const Scales *scales) {
    UNROLLED_FOR (int which = FIRST_DEQUANTIZED; which < 2; which++) {
        Ring ring = RING(shared->stream_mbarriers[which]);
        await_free(ring, step);
        await_full(landing_ring(shared, which), step);
        dequantize_tensor(shared, which, step, which == 1 && scales ? scales->values : NULL);
        if (scales && which == FIRST_DEQUANTIZED && threadIdx.x % GROUP_THREADS < TILE_COLUMNS)
            shared->floats[step % STREAM_STAGES][threadIdx.x % TILE_COLUMNS] = scales->key;
        fence_async_proxy();
        __syncwarp();
        barrier_arrive_if(full_barrier(ring, step), arrives_for_warp());
        /* Only after the fence: an arrival can overtake a load, and then TMA overwrites its data.
         */
        release_as_warp(landing_ring(shared, which), step);
    }
}

INLINE void dequantize_stream(const Sm90Params *params, Shared *shared) {
    for (uint32_t round = 0, step = 0;; round++) {
        await_full(RING(shared->tile_mbarriers), round);
        const Tile *tile = &shared->tile;
        if (tile->head < 0)
            return;
        int blocks = tile->blocks, column = tile->first_column;
        const ScaleSite site = {tile->sequence, tile->head / params->attention.schedule.sharers,
                                tile->columns.start, tile->seen};
        __syncwarp();
        release_as_warp(RING(shared->tile_mbarriers), round);
        if (!params->extras->paged.pages.has_scale_blocks) {
            ROLLED_FOR (; blocks > 0; blocks--)
                dequantize_block(shared, step++, NULL);
            continue;
        }
        await_previous_kernel(); /* which may be the append that writes the scales */
        ROLLED_FOR (; blocks > 0; blocks--, column += TILE_COLUMNS) {
            if (is_sparse(params)) {
                await_full(landing_ring(shared, 0), step);
                column = shared->infos[step % BLOCK_INFOS].column;
            }
            Scales scales = find_scales(params, &site, column);
            dequantize_block(shared, step++, &scales);
        }
    }
}

#endif
