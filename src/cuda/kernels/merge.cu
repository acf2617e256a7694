/* Merges results over separate sets of keys by their LSEs. A warp takes a row at a time, and each
 * of its lanes finds the weight of one part. */
#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

static_assert(MOST_MERGED == 32, "a part for each lane");
#define AT_ONCE 4 /* columns of a lane */

INLINE void merge_row(const MergeParams *params, Place place) {
    int lane = lane_index(), dim = params->extent.dim;
    float own =
        lane < params->count ? *(const float *)view_place(&params->lses[lane], place) : -INFINITY;
    float largest = warp_max(own), weight = own == -INFINITY ? 0 : expf(own - largest);
    float sum = warp_sum(weight);
    uint32_t counted = __ballot_sync(ALL_LANES, own != -INFINITY);
    for (int first = lane; first - lane < dim; first += 32 * AT_ONCE) {
        float merged[AT_ONCE] = {};
        for (uint32_t parts = counted; parts; parts &= parts - 1) {
            const Elements *part = &params->outs[__ffs(parts) - 1];
            float share = __shfl_sync(ALL_LANES, weight, __ffs(parts) - 1) / sum;
            UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
                if (first + 32 * i < dim)
                    merged[i] = fmaf(
                        share, read_element(part, view_place(&part->view, place), first + 32 * i),
                        merged[i]);
        }
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            if (first + 32 * i < dim)
                write_element(&params->out, view_place(&params->out.view, place), first + 32 * i,
                              merged[i]);
    }
    if (params->lse.data && lane == 0)
        *(float *)view_place(&params->lse, place) = largest + logf(sum);
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    KERNEL(const __grid_constant__ MergeParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    int warps = gridDim.x * (MERGE_THREADS / 32);
    for (int64_t row = (blockIdx.x * MERGE_THREADS + threadIdx.x) / 32; row < params.extent.rows;
         row += warps)
        merge_row(&params, place_of_row(&params.extent, row));
}
