/* The epilogue: how a warp's sums leave its registers. */
#ifndef CATTN_CUDA_KERNELS_SM80_OUTPUTS_CUH
#define CATTN_CUDA_KERNELS_SM80_OUTPUTS_CUH

#include "cuda/kernels/sm80/warp.cuh"
#include "cuda/kernels/sums.cuh"

INLINE float *aside_of(const Warp *w, int strip) {
    return find_aside(w->params->attention.aside, w->index * STRIPS + strip);
}

/* Writes sums [16, width] to an output, at `row` of the tile and from `column` on. */
INLINE void write_output(const Warp *w, int which, int row, int column, const float *sums,
                         int width, const float factor[2]) {
    const AttentionParams *params = &w->params->attention;
    RowPlace rows[2] = {own_place(w, row, 0), own_place(w, row, 1)};
    if (PART != FORWARD)
        rows[0].place.head = rows[1].place.head = output_head(w->tile);
    write_rows(&w->params->outputs[which], params->outputs_fp32[0].data, params->output_dims[which],
               rows, column, sums, width, factor, IS_MEAN(which));
}

#endif
