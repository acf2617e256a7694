/* Merges results over separate sets of keys by their LSEs. A few neighbouring lanes take a row, and
 * each of them a piece at a time. */
#include "cuda/abi/cache.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

INLINE float lse_of(const MergeParams *params, int part, Place place) {
    return *(const float *)view_place(&params->lses[part], place);
}

/* Returns the row's LSE. A part that saw no key is not read. */
INLINE float merge_pieces(const MergeParams *params, Place place, int first_column) {
    float largest = -INFINITY, sum = 0;
    for (int part = 0; part < params->count; part++)
        largest = fmaxf(largest, lse_of(params, part, place));
    for (int part = 0; part < params->count; part++) {
        float lse = lse_of(params, part, place);
        sum += lse == -INFINITY ? 0 : expf(lse - largest);
    }
    int dim = params->extent.dim;
    for (int column = first_column; column < dim; column += PIECE_COLUMNS << params->lanes_log2) {
        float merged[PIECE_COLUMNS] = {}, x[PIECE_COLUMNS];
        ROLLED_FOR (int part = 0; part < params->count; part++) {
            const Elements *out = &params->outs[part];
            float lse = lse_of(params, part, place);
            if (lse == -INFINITY)
                continue;
            read_elements(out, view_place(&out->view, place), column, dim - column, x);
            float share = expf(lse - largest) / sum;
            UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
                merged[i] = fmaf(share, x[i], merged[i]);
        }
        write_elements(&params->out, view_place(&params->out.view, place), column, dim - column,
                       merged);
    }
    return largest + logf(sum);
}

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    KERNEL(const __grid_constant__ MergeParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    int64_t row = ((int64_t)blockIdx.x * MERGE_THREADS + threadIdx.x) >> params.lanes_log2;
    int piece = threadIdx.x % (1 << params.lanes_log2);
    bool exists = row < params.extent.rows;
    Place place = place_of_row(&params.extent, row);
    float lse = exists ? merge_pieces(&params, place, piece * PIECE_COLUMNS) : 0;
    __syncwarp(); /* the result may replace the first part */
    if (exists && piece == 0 && params.lse.data)
        *(float *)view_place(&params.lse, place) = lse;
}
