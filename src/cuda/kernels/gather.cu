/* Adds up the fp32 parts of a gradient in a fixed order, and rounds the sum to DTYPE. A thread
 * takes one piece. */
#include "cuda/abi/params.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"

extern "C" __global__ void __launch_bounds__(GATHER_THREADS)
    KERNEL(const __grid_constant__ GatherParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    uint32_t pieces = CEIL_DIV(params.extent.dim, PIECE_COLUMNS),
             pieces_in_strip = STRIP_COLUMNS / PIECE_COLUMNS;
    uint64_t thread = (uint64_t)blockIdx.x * GATHER_THREADS + threadIdx.x, row = thread / pieces;
    uint32_t piece = thread - row * pieces;
    if (row >= params.extent.rows)
        return;
    Place place = place_of_row(&params.extent, row);
    const char *from =
        view_row(&params.from, place.batch, place.token, place.head * params.splits) +
        piece / pieces_in_strip * params.from.dim_stride +
        piece_offset(piece % pieces_in_strip, params.swizzled ? place.token : 0);

    float sums[PIECE_COLUMNS] = {};
    for (int split = 0; split < params.splits; split++, from += params.from.head_stride) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i += 4) {
            float4 four = ((const float4 *)from)[i / 4];
            sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
        }
    }
    uint32_t pairs[PIECE_COLUMNS / 2];
    UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i += 2)
        pairs[i / 2] = pack_pair(sums[i] * params.scale, sums[i + 1] * params.scale);
    ((uint4 *)view_place(&params.to, place))[piece] =
        make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}
