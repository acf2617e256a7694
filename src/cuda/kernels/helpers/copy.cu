/* Copies between any two strided views, for layouts that the fast loads and stores cannot serve.
 * A warp takes COPY_RUN columns of a row at a time. */
#include "cuda/abi/params.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"

/* It asks for all of its elements before it waits for any. */
INLINE void copy_run(const CopyParams *params, Place place, int first, int bytes) {
    const char *from = view_place(&params->from, place) + first * params->from.dim_stride;
    char *to = view_place(&params->to, place) + first * params->to.dim_stride;
    uint32_t elements[COPY_RUN / 32];
    UNROLLED_FOR (int i = 0; i < COPY_RUN / 32; i++, from += 32 * params->from.dim_stride)
        elements[i] = 32 * i >= params->extent.dim - first ? 0
                      : bytes == 4                         ? *(const uint32_t *)from
                      : bytes == 2                         ? *(const uint16_t *)from
                                                           : *(const uint8_t *)from;
    UNROLLED_FOR (int i = 0; i < COPY_RUN / 32; i++, to += 32 * params->to.dim_stride) {
        if (32 * i >= params->padded_dim - first)
            return;
        if (bytes == 4)
            *(uint32_t *)to = elements[i];
        else if (bytes == 2)
            *(uint16_t *)to = elements[i];
        else
            *(uint8_t *)to = elements[i];
    }
}

extern "C" __global__ void __launch_bounds__(COPY_THREADS)
    KERNEL(const __grid_constant__ CopyParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    const uint32_t runs = CEIL_DIV((uint32_t)params.padded_dim, COPY_RUN);
    for (uint64_t run = (blockIdx.x * COPY_THREADS + threadIdx.x) / 32;
         run < params.extent.rows * runs; run += gridDim.x * (COPY_THREADS / 32)) {
        uint64_t row = run / runs;
        Place place = place_of_row(&params.extent, row);
        int first = (run - row * runs) * COPY_RUN + lane_index();
        if (params.element_bytes == 4)
            copy_run(&params, place, first, 4);
        else if (params.element_bytes == 2)
            copy_run(&params, place, first, 2);
        else
            copy_run(&params, place, first, 1);
    }
}
