/* Runs before the backward's attention kernels. It leaves two numbers for each query, so that
 * weight = exp2(q.k * scale_log2 - lse_log2) and dscore = weight * (dout.v - delta). */
#include "cuda/abi/params.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"

#include <math.h>

INLINE void load_eight(const char *row, bool is_fp32, int column, float2 values[4]) {
    if (is_fp32 || DTYPE_IS_FP32) {
        UNROLLED_FOR (int i = 0; i < 4; i++)
            values[i] = ((const float2 *)row)[column / 2 + i];
        return;
    }
    uint4 pairs = ((const uint4 *)row)[column / 8];
    values[0] = unpack_pair(pairs.x), values[1] = unpack_pair(pairs.y);
    values[2] = unpack_pair(pairs.z), values[3] = unpack_pair(pairs.w);
}

/* This lane's part of out.dout. Rows are padded to eight columns, with anything. */
INLINE float partial_dot(const PrepareParams *params, Place place) {
    const char *out = view_place(&params->out, place), *dout = view_place(&params->dout, place);
    int dim = params->extent.dim;
    float dot = 0;
    for (int column = threadIdx.x % PREPARE_LANES * 8; column < dim; column += PREPARE_LANES * 8) {
        float2 a[4], b[4];
        load_eight(dout, false, column, a);
        load_eight(out, params->out_is_fp32, column, b);
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            dot = column + 2 * i < dim ? fmaf(a[i].x, b[i].x, dot) : dot;
            dot = column + 2 * i + 1 < dim ? fmaf(a[i].y, b[i].y, dot) : dot;
        }
    }
    return dot;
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
    if (blockIdx.x == 0 && threadIdx.x < MOST_PARTS && params.agendas[threadIdx.x])
        params.agendas[threadIdx.x]->claimed = 0;

    int64_t thread = (int64_t)blockIdx.x * PREPARE_THREADS + threadIdx.x,
            row = thread / PREPARE_LANES;
    for (int64_t i = thread; i < params.dq_sums_bytes / sizeof(float4);
         i += (int64_t)gridDim.x * PREPARE_THREADS)
        ((float4 *)params.dq_sums)[i] = make_float4(0, 0, 0, 0);
    if (row >= params.extent.rows)
        return;

    Place place = place_of_row(&params.extent, row);
    float lse = *(const float *)view_place(&params.lse, place);
    float dlse = params.dlse.data ? *(const float *)view_place(&params.dlse, place) : 0;
    float dot = partial_dot(&params, place);
    uint32_t lanes = ((1U << PREPARE_LANES) - 1) << lane_index() / PREPARE_LANES * PREPARE_LANES;
    UNROLLED_FOR (int distance = 1; distance < PREPARE_LANES; distance *= 2)
        dot += __shfl_xor_sync(lanes, dot, distance);

    int which = threadIdx.x % PREPARE_LANES;
    float delta = lse == -INFINITY ? 0 : dot - dlse; /* such a query's dlse may be anything */
    if (which == LSE_LOG2 || which == DELTA)
        *(float *)(view_place(&params.prepared, place) + which * params.prepared.dim_stride) =
            which == DELTA ? delta : to_log2(lse);
}
