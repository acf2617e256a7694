/* The epilogue: how a warpgroup's sums leave its registers. */
#ifndef CATTN_CUDA_KERNELS_SM90_OUTPUTS_CUH
#define CATTN_CUDA_KERNELS_SM90_OUTPUTS_CUH

#include "cuda/kernels/sm90/consumer.cuh"
#include "cuda/kernels/sums.cuh"

INLINE float *aside_of(const Consumer *c) {
    return find_aside(c->params->attention.aside, row_in_tile(c) / 16);
}

/* A 16-bit output goes to the buffer, for the group's producer to send off. */
INLINE void write_to_buffer(const Consumer *c, int which, const float *sums,
                            const float factor[2]) {
    UNROLLED_FOR (int column = 0; column < OUTPUT_DIM(which); column += 16) {
        uint32_t pairs[4];
        UNROLLED_FOR (int pair = 0; pair < 4; pair++)
            pairs[pair] = round_sums(sums, column / 2 + 2 * pair, factor, IS_MEAN(which));
        store_matrix(c->buffer + RESIDENT_AT(which) + matrix_offset(GROUP_ROWS, c->row, column),
                     pairs);
    }
}

/* An fp32 output would not fit there. The kernel with five products has one only for
 * splits, which it adds to one another. */
INLINE void write_fp32(const Consumer *c, int which, const float *sums, const float factor[2]) {
    int output = output_of(c->group, which);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        RowPlace own = own_place(c, side);
        if (PART != FORWARD)
            own.place.head = c->task->output_head;
        write_fp32_row((float *)view_place(&c->params->attention.outputs_fp32[output], own.place),
                       own.exists ? c->params->attention.output_dims[output] : 0, sums,
                       OUTPUT_DIM(which), side, factor[side], SHARES_DSCORES);
    }
}

INLINE void write_output(const Consumer *c, int which, const float *sums, const float factor[2]) {
    if (c->params->attention.outputs_fp32[0].data)
        write_fp32(c, which, sums + SUMS_AT(which), factor);
    else
        write_to_buffer(c, which, sums + SUMS_AT(which), factor);
}

#endif
