/* Where a warpgroup's sums go: aside while they grow too long, and out when they are complete. */
#ifndef CATTN_CUDA_KERNELS_SM90_OUTPUTS_CUH
#define CATTN_CUDA_KERNELS_SM90_OUTPUTS_CUH

#include "cuda/kernels/sm90/consumer.cuh"

/* A thread's sums for both outputs lie in one array. */
#define SUMS_AT(which) ((which)*OUTPUT_DIM(0) / 2)
#define SUMS (SUMS_AT(OUTPUTS - 1) + OUTPUT_DIM(OUTPUTS - 1) / 2)

INLINE void clear_sums(float *sums) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] = 0;
    pin_floats(sums, SUMS);
}

/* This thread's i-th float in the workspace. It has SUMS, and one more for each of its two rows. */
INLINE float *aside(const Consumer *c, int i) {
    float *of_block = c->params->aside + blockIdx.x * ASIDE_FLOATS(TILE_ROWS, 2 * SUMS);
    return of_block + (threadIdx.x - GROUP_THREADS) + i * GROUPS * GROUP_THREADS;
}

INLINE void set_sums_aside(const Consumer *c, float *sums) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        *aside(c, i) = sums[i];
    clear_sums(sums);
}

INLINE void add_sums_back(const Consumer *c, float *sums, const float factor[2]) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] = fmaf(*(volatile float *)aside(c, i), factor[side_of(i)], sums[i]);
    pin_floats(sums, SUMS);
}

/* A 16-bit output goes to the buffer, for the group's producer to send off. A mean of values
 * is within their range, but the rounding of its weights could carry it past the end of fp16's. */
INLINE void write_to_buffer(const Consumer *c, int which, const float *sums,
                            const float factor[2]) {
    UNROLLED_FOR (int column = 0; column < OUTPUT_DIM(which); column += 16) {
        uint32_t pairs[4];
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            int i = column / 2 + 2 * pair;
            float low = sums[i] * factor[side_of(i)], high = sums[i + 1] * factor[side_of(i)];
            pairs[pair] = PART == FORWARD && DTYPE_IS_FP16 ? pack_pair_clamped(low, high)
                                                           : pack_pair(low, high);
        }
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

/* An fp32 output would not fit there. A quad's pairs make up a 32-byte sector, so go directly. */
INLINE void write_fp32(const Consumer *c, int which, const float *sums, const float factor[2]) {
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float *row = own_row(c, &c->params->outputs_fp32[which], side);
        int columns = row ? c->params->output_dims[which] - lane_column() : 0;
        UNROLLED_FOR (int i = 2 * side; i < OUTPUT_DIM(which) / 2; i += 4)
            if (column_of(i) < columns)
                *(float2 *)(row + lane_column() + column_of(i)) =
                    make_float2(sums[i] * factor[side], sums[i + 1] * factor[side]);
    }
}

INLINE void write_output(const Consumer *c, int which, const float *sums, const float factor[2]) {
    if (c->params->outputs_fp32[0].data)
        write_fp32(c, which, sums + SUMS_AT(which), factor);
    else
        write_to_buffer(c, which, sums + SUMS_AT(which), factor);
}

#endif
