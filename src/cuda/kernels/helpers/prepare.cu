/* Runs before the backward's attention kernels. It leaves two numbers for each query, so that
 * weight = exp2(q.k * scale_log2 - lse_log2) and dscore = weight * (dout.v - delta). */
#define PART BACKWARD_DKV /* out takes the place of V, on the left */

#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/sm80/multiply.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

#define LANES PREPARE_LANES(ELEMENT_BYTES)
#define MOST_SHARES 8

/* out.dout of this lane's query. Rows are padded to whole pieces, with anything. */
INLINE float dot_of_halves(const PrepareParams *params, const char *out, const char *dout) {
    const Elements outs = {params->out, params->out_dtype, true};
    const Elements douts = {params->dout, DTYPE_IS_FP16 ? IS_F16 : IS_BF16, true};
    int dim = params->extent.dim;
    float dot = 0;
    for (int column = threadIdx.x % LANES * PIECE_COLUMNS; column < dim;
         column += LANES * PIECE_COLUMNS) {
        float a[PIECE_COLUMNS], b[PIECE_COLUMNS];
        read_elements(&douts, dout, column, PIECE_COLUMNS, a);
        read_elements(&outs, out, column, PIECE_COLUMNS, b);
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            dot = column + i < dim ? fmaf(a[i], b[i], dot) : dot;
    }
    UNROLLED_FOR (int distance = 1; distance < LANES; distance *= 2)
        dot += __shfl_xor_sync(ALL_LANES, dot, distance);
    return dot;
}

/* The warp multiplies its eight outs by its eight douts, and each quad keeps its own of the
 * diagonal. */
INLINE float share_of_dot(const PrepareParams *params, const uint32_t *out, const uint32_t *dout,
                          int first) {
    int end = min32(first + params->share, params->extent.dim), own = lane_index() / 4;
    float dots[4] = {};
    for (int column = first; column < end; column += 16) {
        Operand left = {}, right[2];
        UNROLLED_FOR (int i = 0; i < 2 * HALVES; i++) {
            int at = column + 4 * i + lane_index() % 4;
            set_left(&left, i / 2, i % 2 * 2, at < end ? out[at] : 0);
            set_right(right, i / 2, i % 2, at < end ? dout[at] : 0, params->rounds_dout);
        }
        multiply_add(dots, &left, right, 8);
    }
    return __shfl_sync(ALL_LANES, own % 2 ? dots[1] : dots[0], 4 * own + own / 2);
}

/* In fp32, with the very roundings of dout.v: by shares, which are added in pairs. Where a query's
 * output is one key's value, the two then cancel exactly, as they should. */
INLINE float dot_of_floats(const PrepareParams *params, const char *out, const char *dout) {
    float dots[MOST_SHARES];
    UNROLLED_FOR (int i = 0; i < MOST_SHARES; i++)
        dots[i] =
            share_of_dot(params, (const uint32_t *)out, (const uint32_t *)dout, i * params->share);
    UNROLLED_FOR (int distance = 1; distance < MOST_SHARES; distance *= 2)
        UNROLLED_FOR (int i = 0; i < MOST_SHARES; i += 2 * distance)
            dots[i] += dots[i + distance];
    return dots[0];
}

/* A query that saw no key must give weights of 0. And where the LSE is so large that its rounding
 * could make a weight overflow, it is raised past all such errors. */
INLINE float to_log2(float lse) {
    float lse_log2 = lse * (float)M_LOG2E;
    if (lse_log2 == -INFINITY)
        return INFINITY;
    return fabsf(lse_log2) > 0x1p20F ? fmaf(fabsf(lse_log2), 0x1p-21F, lse_log2) : lse_log2;
}

extern "C" __global__ void __launch_bounds__(PREPARE_THREADS)
    KERNEL(const __grid_constant__ PrepareParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    if (blockIdx.x == 0 && threadIdx.x < MOST_LAUNCHES && params.queues[threadIdx.x])
        params.queues[threadIdx.x]->claimed = 0;

    int64_t thread = (int64_t)blockIdx.x * PREPARE_THREADS + threadIdx.x, row = thread / LANES;
    for (int64_t i = thread; i < params.dq_sums_bytes / sizeof(float4);
         i += (int64_t)gridDim.x * PREPARE_THREADS)
        ((float4 *)params.dq_sums)[i] = make_float4(0, 0, 0, 0);
    if (row - lane_index() / LANES >= params.extent.rows)
        return;

    /* A warp stays whole, so the last one may repeat the last query. */
    Place place = place_of_row(&params.extent, min64(row, params.extent.rows - 1));
    const char *out = view_place(&params.out, place), *dout = view_place(&params.dout, place);
    float lse = *(const float *)view_place(&params.lse, place);
    float dlse = params.dlse.data ? *(const float *)view_place(&params.dlse, place) : 0;
    float dot =
        DTYPE_IS_FP32 ? dot_of_floats(&params, out, dout) : dot_of_halves(&params, out, dout);

    int which = threadIdx.x % LANES;
    float delta = lse == -INFINITY ? 0 : dot - dlse; /* such a query's dlse may be anything */
    if (row < params.extent.rows && (which == LSE_LOG2 || which == DELTA))
        *(float *)(view_place(&params.row_stats, place) + which * params.row_stats.dim_stride) =
            which == DELTA ? delta : to_log2(lse);
}
