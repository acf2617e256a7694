/* The sums that a warp keeps for 16 rows, and where they go: aside while they grow too long, and
 * out when they are complete. */
#ifndef CATTN_CUDA_KERNELS_SUMS_CUH
#define CATTN_CUDA_KERNELS_SUMS_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/variant.cuh"

/* A lane's sums for both outputs lie in one array. */
#define SUMS_OF(which) (OUTPUT_DIM(which) / PARTNERS / 2)
#define SUMS_AT(which) ((which)*SUMS_OF(0))
#define SUMS (SUMS_AT(OUTPUTS - 1) + SUMS_OF(OUTPUTS - 1))

INLINE void clear_sums(float *sums) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] = 0;
}

/* A lane's floats in the workspace, for the index-th 16 rows that its thread block keeps: its sums,
 * and then the softmax's, 32 floats apart. */
INLINE float *find_aside(const AttentionParams *params, int index) {
    uint32_t strip = blockIdx.x * (TILE_ROWS / 16 * PARTNERS) + index;
    return params->aside + strip * ASIDE_FLOATS(16, 2 * SUMS) + lane_index();
}

INLINE void set_sums_aside(float *sums, float *aside) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        aside[32 * i] = sums[i];
    clear_sums(sums);
}

INLINE void add_sums_back(float *sums, const volatile float *aside, float first_factor,
                          float second_factor) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] = fmaf(aside[32 * i], side_of(i) ? second_factor : first_factor, sums[i]);
}

/* Rounds elements i and i + 1. A mean of values is within their range, but the rounding of its
 * weights could carry it past the end of fp16's. */
INLINE uint32_t round_sums(const float *sums, int i, const float factor[2]) {
    float low = sums[i] * factor[side_of(i)], high = sums[i + 1] * factor[side_of(i)];
    return PART == FORWARD && DTYPE_IS_FP16 ? pack_pair_clamped(low, high) : pack_pair(low, high);
}

/* Writes the first `columns` of one side of sums [16, width]. A quad's pairs make up a 32-byte
 * sector, so they can go directly. */
INLINE void write_fp32_row(float *row, int columns, const float *sums, int width, int side,
                           float factor) {
    UNROLLED_FOR (int i = 2 * side; i < width / 2; i += 4)
        if (column_of(i) < columns - lane_column())
            *(float2 *)(row + lane_column() + column_of(i)) =
                make_float2(sums[i] * factor, sums[i + 1] * factor);
}

#endif
