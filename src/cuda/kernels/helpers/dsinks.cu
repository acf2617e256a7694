/* The gradient of the sinks. A sink is a score with no value, so for each query its dscore is
 * -weight * delta. One thread block adds those up for a head, in a fixed order. */
#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/row_stats.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

INLINE float dscore_of_sink(const DsinksParams *params, float sink, int batch, int token) {
    const View *row_stats = &params->row_stats;
    const Place query = {batch, token, blockIdx.x};
    float lse = *(const float *)view_place(&params->lse, query);
    float exponent = marks_large_lse(*row_stat(row_stats, query, LSE_LOG2))
                         ? less_large_lse(sink, 1, lse, *row_stat(row_stats, query, LSE_REMAINDER))
                         : sink - lse;
    float delta = *row_stat(row_stats, query, DELTA);
    bool counts =
        lse != -INFINITY && (!is_ragged(&params->queries) ||
                             token_is_used(&params->queries, params->sequences, batch, token));
    return counts ? -(exponent > 0 ? 1 : __expf(exponent)) * delta : 0;
}

extern "C" __global__ void __launch_bounds__(DSINKS_THREADS)
    KERNEL(const __grid_constant__ DsinksParams params) {
    static_assert(DSINKS_THREADS == 32 * 32, "one warp adds up the warps' sums");
    __shared__ double of_warps[32];
    let_next_kernel_start();
    await_previous_kernel();
    float sink = number_of_head(&params.sinks, 0, blockIdx.x);
    int64_t tokens = params.queries.tokens;
    double sum = 0;
#pragma unroll 4
    for (int64_t query = threadIdx.x; query < params.batch * tokens; query += DSINKS_THREADS)
        sum += dscore_of_sink(&params, sink, query / tokens, query % tokens);

    sum = warp_sum(sum);
    if (lane_index() == 0)
        of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = warp_sum(of_warps[lane_index()]);
    if (threadIdx.x == 0)
        write_element(&params.dsinks, view_row(&params.dsinks.view, 0, 0, blockIdx.x), 0, sum);
}
