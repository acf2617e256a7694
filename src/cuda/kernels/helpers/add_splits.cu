/* Adds up the splits of a small dbias in a fixed order. A thread takes one element. */
#include "cuda/abi/params.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/ptx/barrier.cuh"

extern "C" __global__ void __launch_bounds__(ADD_SPLITS_THREADS)
    KERNEL(const __grid_constant__ AddSplitsParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    int dim = params.extent.dim, elements = params.extent.rows * dim;
    int element = blockIdx.x * ADD_SPLITS_THREADS + threadIdx.x;
    if (element >= elements)
        return;
    float sum = 0;
#pragma unroll 16
    for (int split = 0; split < params.splits; split++)
        sum += params.from[split * elements + element];
    char *row = view_place(&params.to.view, place_of_row(&params.extent, element / dim));
    write_element(&params.to, row, element % dim, sum);
}
