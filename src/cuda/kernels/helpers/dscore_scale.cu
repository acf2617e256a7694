/* Keeps the dscores of a backward pass within fp16, whatever the loss scale.
 *
 *     |dscore| = weight * |dout.v - delta| <= |dout| |v| + |delta|
 *
 * A team of threads takes the largest of each term over one KV head of one sequence. If the bound
 * passes fp16's range, it gives all their queries the DSCORE_SCALE that brings it back. */
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/row_stats.cuh"
#include "cuda/ptx/barrier.cuh"

#include <float.h>
#include <math.h>

#define LARGEST_FP16 65504.0F

/* Among this thread's share of a span. An infinity or a NaN spoils its gradients at any scale. */
INLINE float largest_of(const float *first, int count, int team) {
    float largest = 0;
#pragma unroll 8
    for (int i = threadIdx.x % team; i < count; i += team)
        largest = fmaxf(largest, fabsf(first[i]) <= FLT_MAX ? fabsf(first[i]) : 0);
    return largest;
}

/* Floats that are not negative have the order of their bits. */
INLINE float largest_in_team(float own, int team) {
    static_assert(DSCORE_SCALE_THREADS == 32 * 32, "a lane reads what one warp found");
    __shared__ uint32_t of_warps[32];
    uint32_t largest = __reduce_max_sync(ALL_LANES, __float_as_uint(own));
    if (team == 32)
        return __uint_as_float(largest);
    __syncthreads();
    if (lane_index() == 0)
        of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(ALL_LANES, of_warps[lane_index()]));
}

INLINE void choose_scale(const DscoreScaleParams *params, int sequence, int kv_head) {
    Span queries = sequence_span(&params->queries, sequence);
    Span keys = sequence_span(&params->keys, sequence);
    const View *row_stats = &params->row_stats;
    const int team = params->team, first_head = kv_head * params->group;
    float dout = 0, delta = 0;
    ROLLED_FOR (int head = first_head; head < first_head + params->group; head++) {
        const Place first = {queries.batch, queries.start, head};
        dout = fmaxf(dout, largest_of(row_stat(row_stats, first, DOUT_NORM), queries.length, team));
        delta = fmaxf(delta, largest_of(row_stat(row_stats, first, DELTA), queries.length, team));
    }
    const char *norms = view_row(&params->value_norms, keys.batch, keys.start, kv_head);
    float value = largest_in_team(largest_of((const float *)norms, keys.length, team), team);
    dout = largest_in_team(dout, team);
    delta = largest_in_team(delta, team);

    float bound = fminf(fmaf(dout * params->dropout_factor, value, delta), FLT_MAX);
    if (bound <= LARGEST_FP16)
        return;
    float scale = __uint_as_float(__float_as_uint(LARGEST_FP16 / bound) & 0x7f800000);
    ROLLED_FOR (int head = first_head; head < first_head + params->group; head++)
        ROLLED_FOR (int i = threadIdx.x % team; i < queries.length; i += team)
            *row_stat(row_stats, Place{queries.batch, queries.start + i, head}, DSCORE_SCALE) =
                scale;
}

extern "C" __global__ void __launch_bounds__(DSCORE_SCALE_THREADS)
    KERNEL(const __grid_constant__ DscoreScaleParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    int64_t teams_in_block = DSCORE_SCALE_THREADS / params.team;
    for (int64_t head = blockIdx.x * teams_in_block + threadIdx.x / params.team;
         head < (int64_t)params.sequences * params.kv_heads; head += gridDim.x * teams_in_block)
        choose_scale(&params, head / params.kv_heads, head % params.kv_heads);
}
