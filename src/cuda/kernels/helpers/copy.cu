/* Copies between any two strided views, for layouts that the fast loads and stores cannot serve.
 * A warp takes a row at a time. */
#include "cuda/abi/params.h"
#include "cuda/ptx/barrier.cuh"

extern "C" __global__ void __launch_bounds__(COPY_THREADS)
    KERNEL(const __grid_constant__ CopyParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    int warps = gridDim.x * (COPY_THREADS / 32);
    for (int64_t row = (blockIdx.x * COPY_THREADS + threadIdx.x) / 32; row < params.extent.rows;
         row += warps) {
        Place place = place_of_row(&params.extent, row);
        char *to_row = view_place(&params.to, place);
        const char *from_row = view_place(&params.from, place);
        for (int column = threadIdx.x % 32; column < params.padded_dim; column += 32) {
            bool exists = column < params.extent.dim;
            char *to = to_row + column * params.to.dim_stride;
            const char *from = from_row + column * params.from.dim_stride;
            if (params.element_bytes == 4)
                *(uint32_t *)to = exists ? *(const uint32_t *)from : 0;
            else if (params.element_bytes == 2)
                *(uint16_t *)to = exists ? *(const uint16_t *)from : 0;
            else
                *to = exists ? *from : 0;
        }
    }
}
