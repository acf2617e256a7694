/* Dequantises an FP8 tensor to DTYPE, and applies its scales. A thread takes one piece. */
#include "cuda/abi/fp8.h"
#include "cuda/kernels/storage/e4m3.cuh"
#include "cuda/ptx/barrier.cuh"

/* With zeros past the row's end. */
INLINE uint2 read_piece(const DequantizeParams *params, const char *row, int column) {
    if (params->from.has_whole_pieces)
        return *(const uint2 *)(row + column);
    uint32_t words[2] = {};
    UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
        if (column + i < params->extent.dim)
            words[i / 4] |= (uint32_t)(uint8_t)row[(column + i) * params->from.view.dim_stride]
                            << i % 4 * 8;
    return make_uint2(words[0], words[1]);
}

INLINE float scale_at(const DequantizeParams *params, Place place) {
    if (!params->scale.data)
        return 1;
    int sequence = params->scale.batch_stride ? sequence_of_token(&params->side, params->sequences,
                                                                  place.batch, place.token)
                                              : 0;
    return *(const float *)view_row(&params->scale, sequence,
                                    place.token >> params->scale_block_log2, place.head);
}

extern "C" __global__ void __launch_bounds__(DEQUANTIZE_THREADS)
    KERNEL(const __grid_constant__ DequantizeParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    uint32_t pieces = CEIL_DIV(params.extent.dim, PIECE_COLUMNS);
    uint64_t thread = (uint64_t)blockIdx.x * DEQUANTIZE_THREADS + threadIdx.x,
             row = thread / pieces;
    if (row >= params.extent.rows)
        return;
    uint32_t piece = thread - row * pieces;
    Place place = place_of_row(&params.extent, row);
    uint2 fp8 = read_piece(&params, view_place(&params.from.view, place), piece * PIECE_COLUMNS);
    ((uint4 *)view_place(&params.to, place))[piece] =
        dequantize_and_scale_eight(fp8, scale_at(&params, place));
}
