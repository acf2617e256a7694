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
            pairs[pair] = round_sums(sums, column / 2 + 2 * pair, factor);
        store_matrix(c->buffer + RESIDENT_AT(which) + matrix_offset(GROUP_ROWS, c->row, column),
                     pairs);
    }
}

/* The address in a view of one of this lane's two rows, or NULL if the task has no such row. */
INLINE float *own_row(const Consumer *c, const View *view, int side) {
    Rows rows = c->task->rows;
    int row = c->row + row_of_side(side);
    return row < rows.count ? (float *)view_row(view, rows.batch, rows.token + row, rows.head)
                            : NULL;
}

/* An fp32 output would not fit there. */
INLINE void write_fp32(const Consumer *c, int which, const float *sums, const float factor[2]) {
    int output = output_of(c->group, which);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float *row = own_row(c, &c->params->attention.outputs_fp32[output], side);
        write_fp32_row(row, row ? c->params->attention.output_dims[output] : 0, sums,
                       OUTPUT_DIM(which), side, factor[side]);
    }
}

INLINE void write_output(const Consumer *c, int which, const float *sums, const float factor[2]) {
    if (c->params->attention.outputs_fp32[0].data)
        write_fp32(c, which, sums + SUMS_AT(which), factor);
    else
        write_to_buffer(c, which, sums + SUMS_AT(which), factor);
}

#endif
