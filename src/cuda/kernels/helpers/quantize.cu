/* Quantises a tensor to FP8. A few neighbouring lanes take a row. Each has a piece of it, or of a
 * row that is wider than a warp's pieces, one of each piece. */
#include "base/fp8.h"
#include "cuda/abi/fp8.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

#define WARP_WIDTH (32 * PIECE_COLUMNS)

/* For the pieces that any lane has. */
#define FOR_EACH_PIECE                                                                             \
    UNROLLED_FOR (int piece = 0; piece < MOST_PIECES; piece++)                                     \
        if (piece * WARP_WIDTH < params->extent.dim)

typedef float LaneColumns[MOST_PIECES][PIECE_COLUMNS];

INLINE int first_column(const QuantizeParams *params, int piece) {
    return piece * WARP_WIDTH + (lane_index() & ((1 << params->lanes_log2) - 1)) * PIECE_COLUMNS;
}

INLINE uint32_t round_four(const float *x, float factor) {
#if __CUDA_ARCH__ >= 890
    return round_to_e4m3_pair(x[0] * factor, x[1] * factor) |
           round_to_e4m3_pair(x[2] * factor, x[3] * factor) << 16;
#else
    uint32_t four = 0;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        four |= (uint32_t)round_to_e4m3(x[i] * factor) << 8 * i;
    return four;
#endif
}

INLINE void write_piece(const QuantizeParams *params, char *row, int column, int count,
                        const float *x, float factor) {
    const uint32_t words[] = {round_four(x, factor), round_four(x + 4, factor)};
    if (params->out.has_whole_pieces && count > 0) {
        *(uint2 *)(row + column) = make_uint2(words[0], words[1]);
        return;
    }
    UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
        if (i < count)
            row[(column + i) * params->out.view.dim_stride] = words[i / 4] >> i % 4 * 8;
}

INLINE void butterfly(float *a, float *b) {
    float sum = *a + *b;
    *b = *a - *b;
    *a = sum;
}

/* The fast Hadamard transform's stages: within a piece, across the lanes, and across a lane's
 * pieces. */
INLINE void rotate(const QuantizeParams *params, LaneColumns x) {
    int width = rotation_width(params->extent.dim);
    float norm = 1 / sqrtf(width);
    FOR_EACH_PIECE {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            x[piece][i] *= changes_sign(first_column(params, piece) + i) ? -norm : norm;
        UNROLLED_FOR (int distance = 1; distance < PIECE_COLUMNS; distance *= 2)
            UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
                if (distance < width && !(i & distance))
                    butterfly(&x[piece][i], &x[piece][i + distance]);
        ROLLED_FOR (int lanes = 1; lanes * PIECE_COLUMNS < min(width, WARP_WIDTH); lanes *= 2) {
            float sign = lane_index() & lanes ? -1 : 1;
            UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
                x[piece][i] =
                    fmaf(x[piece][i], sign, __shfl_xor_sync(ALL_LANES, x[piece][i], lanes));
        }
    }
    if (width > WARP_WIDTH) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            butterfly(&x[0][i], &x[1][i]);
    }
}

/* `dim` is 0 for a row that does not exist. Returns the size of the largest finite element. */
INLINE float find_row(const QuantizeParams *params, Place place, int dim, LaneColumns x) {
    const char *row = view_place(&params->input.view, place);
    FOR_EACH_PIECE {
        int column = first_column(params, piece);
        read_elements(&params->input, row, column, dim - column, x[piece]);
    }
    if (params->rotate)
        rotate(params, x);
    float largest = 0;
    FOR_EACH_PIECE {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++) {
            x[piece][i] = finite_or_nan(x[piece][i]);
            largest = fmaxf(largest, fabsf(x[piece][i]));
        }
    }
    for (int lanes = 1; lanes < 1 << params->lanes_log2; lanes *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, lanes));
    return largest;
}

/* Floats above 0 are in the order of their bits. Looking first spares most rows the atomic. */
INLINE void raise_scale(float *scale, float largest) {
    if (largest > 0 && scale_for(largest) > *(volatile float *)scale)
        atomicMax((uint32_t *)scale, __float_as_uint(scale_for(largest)));
}

/* Lanes whose row does not exist take part, since they trade numbers. */
INLINE void quantize_row(const QuantizeParams *params, Place place, bool exists) {
    int dim = exists ? params->extent.dim : 0;
    LaneColumns x = {};
    float largest = find_row(params, place, dim, x);
    if (!exists)
        return;
    bool is_first = first_column(params, 0) == 0;
    float *stored = (float *)view_row(&params->scale, place.batch,
                                      (uint32_t)place.token / params->scale_block, place.head);
    if (params->pass == RAISES_SCALES) {
        if (is_first)
            raise_scale(stored, largest);
        return;
    }
    /* In a block that raised nothing, each row finds the same scale for itself. */
    float raised = params->pass == SCALES_BLOCKS ? *(volatile float *)stored : 0;
    float scale = raised > 0 ? raised : scale_for(largest), factor = 1 / scale;
    if (is_first && raised == 0)
        *(volatile float *)stored = scale;
    FOR_EACH_PIECE {
        int column = first_column(params, piece);
        write_piece(params, view_place(&params->out.view, place), column, dim - column, x[piece],
                    factor);
    }
}

extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS)
    KERNEL(const __grid_constant__ QuantizeParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    int64_t row = ((int64_t)blockIdx.x * QUANTIZE_THREADS + threadIdx.x) >> params.lanes_log2;
    Place place = place_of_row(&params.extent, row);
    if (params.pass != CLEARS_SCALES)
        quantize_row(&params, place, row < params.extent.rows);
    else if (row < params.extent.rows)
        *(float *)view_place(&params.scale, place) = 0;
}
