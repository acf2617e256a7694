/* Adds up the fp32 parts of a gradient in a fixed order, and rounds the sum to DTYPE. A thread
 * takes one piece. */
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/row_stats.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"

INLINE const char *find_piece(const GatherParams *params, Place place, uint32_t piece) {
    const uint32_t in_panel = PANEL_COLUMNS / PIECE_COLUMNS;
    const char *panel = view_row(&params->from, place.batch, 0, place.head * params->splits) +
                        piece / in_panel * params->from.dim_stride;
    if (params->order == INTERLEAVED)
        return panel + interleaved_offset(piece % in_panel, place.token);
    return panel + place.token * params->from.token_stride +
           swizzled_offset(piece % in_panel, params->order == SWIZZLED ? place.token : 0);
}

extern "C" __global__ void __launch_bounds__(GATHER_THREADS)
    KERNEL(const __grid_constant__ GatherParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    uint64_t thread = (uint64_t)blockIdx.x * GATHER_THREADS + threadIdx.x;
    uint64_t row = thread / params.threads_of_row;
    uint32_t piece = thread - row * params.threads_of_row;
    Place place = place_of_row(&params.extent, row);
    if (params.order == INTERLEAVED) { /* a warp takes four pieces of eight tokens */
        place.token = place.token * INTERLEAVED_TOKENS + lane_index() / 4;
        piece = piece / 32 * 4 + piece % 4;
    }
    if (row >= params.extent.rows || place.token >= params.tokens ||
        piece * PIECE_COLUMNS >= params.extent.dim)
        return;
    const char *from = find_piece(&params, place, piece);

    float scale = params.scale, sums[PIECE_COLUMNS] = {};
    if (DTYPE_IS_FP16 && params.row_stats.data)
        scale = without_dscore_scale(scale, *row_stat(&params.row_stats, place, DSCORE_SCALE));
#pragma unroll 4
    for (int split = 0; split < params.splits; split++, from += params.from.head_stride) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i += 4) {
            float4 four = ((const float4 *)from)[i / 4];
            sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
        }
    }
    if (DTYPE_IS_FP32) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            ((float *)view_place(&params.to, place))[piece * PIECE_COLUMNS + i] = sums[i] * scale;
        return;
    }
    uint32_t pairs[PIECE_COLUMNS / 2];
    UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i += 2)
        pairs[i / 2] = pack_pair(sums[i] * scale, sums[i + 1] * scale);
    ((uint4 *)view_place(&params.to, place))[piece] =
        make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}
