/* The warpgroup that widens an FP8 cache's values, block by block, between the copy engine and the
 * tensor cores. Other values are widened by a kernel ahead of this one, but a cache is never
 * copied. Where its scales go by blocks, this group also applies the values' and fetches the keys'.
 */
#ifndef CATTN_CUDA_KERNELS_SM90_WIDENER_CUH
#define CATTN_CUDA_KERNELS_SM90_WIDENER_CUH

#include "cuda/kernels/sm90/survey.cuh"
#include "cuda/kernels/widening.cuh"

/* A thread has a row in each GROUP_ROWS of a block. Neighbouring lanes have neighbouring rows,
 * which the swizzle spreads over the banks. */
#define OWN_ROWS CEIL_DIV(TILE_COLUMNS, GROUP_ROWS)

/* The part of a tile that is still to be widened. */
typedef struct Remainder {
    int sequence, head;
    int row;    /* of the sequence's line in the cache, where the next block begins */
    Range seen; /* likewise */
} Remainder;

/* Of the next block: those of this thread's values, and of one key. */
typedef struct Scales {
    float values[OWN_ROWS], key;
} Scales;

INLINE float find_scale(const Sm90Fp8Params *params, const View *scales, const Remainder *r,
                        int key) {
    const Pages *pages = &params->paged.pages;
    int row = r->row + key;
    if (!scales->data || row < r->seen.begin || row >= r->seen.end)
        return 1;
    Slot slot = slot_of_scale(pages, r->sequence, find_slot(pages, r->sequence, row));
    return page_exists(pages, slot.page)
               ? *(const float *)view_row(scales, slot.page, slot.row, r->head)
               : 1;
}

INLINE Scales find_scales(const Sm90Fp8Params *params, const Remainder *r) {
    Scales scales;
    UNROLLED_FOR (int i = 0; i < OWN_ROWS; i++)
        scales.values[i] =
            find_scale(params, &params->v_scale, r, i * GROUP_ROWS + threadIdx.x % GROUP_ROWS);
    scales.key = find_scale(params, &params->k_scale, r, threadIdx.x % TILE_COLUMNS);
    return scales;
}

/* A thread takes 16 elements at a time. */
INLINE void widen_values(uint32_t to, uint32_t from, bool are_scaled, const Scales *scales) {
    uint32_t own_row = threadIdx.x % GROUP_ROWS, own_column = threadIdx.x / GROUP_ROWS % 2 * 16;
    UNROLLED_FOR (int row = 0; row < TILE_COLUMNS; row += GROUP_ROWS) {
        UNROLLED_FOR (int column = 0; column < VALUE_DIM; column += 32) {
            uint4 narrow = load_piece(
                from + element_offset(TILE_COLUMNS, row, column / 2, own_row, own_column / 2));
            const uint2 eights[] = {{narrow.x, narrow.y}, {narrow.z, narrow.w}};
            UNROLLED_FOR (int i = 0; i < 2; i++)
                store_piece(
                    to + element_offset(TILE_COLUMNS, row, column + 8 * i, own_row, own_column),
                    are_scaled ? widen_and_scale_eight(eights[i], scales->values[row / GROUP_ROWS])
                               : widen_eight(eights[i]));
        }
    }
}

INLINE void widen_block(Shared *shared, uint32_t step, bool is_scaled, const Scales *scales) {
    Ring narrow = RING(shared->stream_gates[NARROW_VALUES]), wide = RING(shared->stream_gates[1]);
    await_full(narrow, step);
    await_free(wide, step);
    if (is_scaled && threadIdx.x % GROUP_THREADS < TILE_COLUMNS)
        shared->floats[step % STREAM_STAGES][0][threadIdx.x % TILE_COLUMNS] = scales->key;
    widen_values(streamed_address(shared, 1, step), narrow_address(shared, step), is_scaled,
                 scales);
    fence_async_proxy();
    __syncwarp();
    barrier_arrive_if(full_barrier(wide, step), arrives_for_warp());
    release_as_warp(narrow, step);
}

INLINE void widen_stream(const AttentionParams *params, Shared *shared) {
    for (uint32_t round = 0, step = 0;; round++) {
        await_full(RING(shared->tile_gates), round);
        const Tile *tile = &shared->tile;
        if (tile->head < 0)
            return;
        int blocks = blocks_of(params, tile), start = tile->columns.start;
        Remainder rest = {tile->sequence,
                          tile->head / params->work.sharers,
                          start + first_column_of(params, tile),
                          {start + tile->seen.begin, start + tile->seen.end}};
        __syncwarp();
        release_as_warp(RING(shared->tile_gates), round);
        if (!paged_params(params)->pages.has_scale_blocks) {
            ROLLED_FOR (; blocks > 0; blocks--)
                widen_block(shared, step++, false, NULL);
            continue;
        }
        await_previous_kernel(); /* which may be the append that writes the scales */
        ROLLED_FOR (; blocks > 0; blocks--, rest.row += TILE_COLUMNS) {
            Scales scales = find_scales(fp8_params(params), &rest);
            widen_block(shared, step++, true, &scales);
        }
    }
}

#endif
