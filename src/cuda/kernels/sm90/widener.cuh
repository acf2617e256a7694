/* The warpgroup that widens an FP8 cache's values, block by block, between the copy engine and the
 * tensor cores. Other values are widened by a kernel ahead of this one, but a cache is never
 * copied.
 */
#ifndef CATTN_CUDA_KERNELS_SM90_WIDENER_CUH
#define CATTN_CUDA_KERNELS_SM90_WIDENER_CUH

#include "cuda/kernels/sm90/survey.cuh"
#include "cuda/kernels/widening.cuh"

/* A thread takes 16 elements at a time. Neighbouring lanes have neighbouring rows, which the
 * swizzle spreads over the banks. */
INLINE void widen_values(uint32_t to, uint32_t from) {
    uint32_t own_row = threadIdx.x % GROUP_ROWS, own_column = threadIdx.x / GROUP_ROWS % 2 * 16;
    UNROLLED_FOR (int row = 0; row < TILE_COLUMNS; row += GROUP_ROWS) {
        UNROLLED_FOR (int column = 0; column < VALUE_DIM; column += 32) {
            uint4 narrow = load_piece(
                from + element_offset(TILE_COLUMNS, row, column / 2, own_row, own_column / 2));
            store_piece(to + element_offset(TILE_COLUMNS, row, column, own_row, own_column),
                        widen_eight(make_uint2(narrow.x, narrow.y)));
            store_piece(to + element_offset(TILE_COLUMNS, row, column + 8, own_row, own_column),
                        widen_eight(make_uint2(narrow.z, narrow.w)));
        }
    }
}

INLINE void widen_stream(const AttentionParams *params, Shared *shared) {
    Ring narrow = RING(shared->stream_gates[NARROW_VALUES]), wide = RING(shared->stream_gates[1]);
    for (uint32_t round = 0, step = 0;; round++) {
        await_full(RING(shared->tile_gates), round);
        if (shared->tile.head < 0)
            return;
        int blocks = blocks_of(params, &shared->tile);
        __syncwarp();
        release_as_warp(RING(shared->tile_gates), round);
        ROLLED_FOR (; blocks > 0; blocks--, step++) {
            await_full(narrow, step);
            await_free(wide, step);
            widen_values(streamed_address(shared, 1, step), narrow_address(shared, step));
            fence_async_proxy();
            __syncwarp();
            barrier_arrive_if(full_barrier(wide, step), arrives_for_warp());
            release_as_warp(narrow, step);
        }
    }
}

#endif
