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
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        RowPlace own = own_place(w, row, side);
        if (PART != FORWARD)
            own.place.head = output_head(w->tile);
        char *to = view_place(&w->params->outputs[which], own.place);
        int columns = own.exists ? params->output_dims[which] - column : 0;
        if (DTYPE_IS_FP32 || params->outputs_fp32[0].data)
            write_fp32_row((float *)to + column, columns, sums, width, side, factor[side]);
        else
            write_rounded_row((uint16_t *)to + column, columns, sums, width, side, factor);
    }
}

#endif
