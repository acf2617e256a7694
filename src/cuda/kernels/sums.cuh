/* The sums that a warp keeps for 16 rows, and where they go: aside while they grow too long, and
 * out when they are complete. */
#ifndef CATTN_CUDA_KERNELS_SUMS_CUH
#define CATTN_CUDA_KERNELS_SUMS_CUH

#include "cuda/kernels/packing.cuh"

/* A lane's sums for both outputs lie in one array. A JVP kernel has four more after those. */
#define SUMS_OF(which) (OUTPUT_DIM(which) / PARTNERS / 2)
#define SUMS_AT(which) ((which)*SUMS_OF(0))
#define SUMS (SUMS_AT(OUTPUTS - 1) + SUMS_OF(OUTPUTS - 1) + 4 * IS_JVP)

INLINE void clear_sums(float *sums) {
    UNROLLED_FOR (int i = 0; i < SUMS; i++)
        sums[i] = 0;
}

/* A lane's floats in the workspace, for the index-th 16 rows that its thread block keeps: its sums,
 * and then the softmax's, 32 floats apart. */
INLINE float *find_aside(float *aside, int index) {
    uint32_t strip = blockIdx.x * (TILE_ROWS / 16 * (IS_PAIRED ? 2 : PARTNERS)) + index;
    return aside + strip * ASIDE_FLOATS(16, 2 * SUMS) + lane_index();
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

/* Whether that output is a mean of values. */
#define IS_MEAN(which) (PART == FORWARD && (which) == 0)

/* Rounds elements i and i + 1. */
INLINE uint32_t round_sums(const float *sums, int i, const float factor[2], bool is_mean) {
    float low = sums[i] * factor[side_of(i)], high = sums[i + 1] * factor[side_of(i)];
    return is_mean ? pack_mean(low, high) : pack_pair(low, high);
}

/* Writes, or `adds`, the first `columns` of one side of sums [16, width]. A quad's pairs make up a
 * 32-byte sector, so they can go directly. */
INLINE void write_fp32_row(float *row, int columns, const float *sums, int width, int side,
                           float factor, bool adds = false) {
    UNROLLED_FOR (int i = 2 * side; i < width / 2; i += 4) {
        float *to = row + lane_column() + column_of(i);
        float2 pair = make_float2(sums[i] * factor, sums[i + 1] * factor);
        if (column_of(i) < columns - lane_column() && adds)
            add_two_floats(to, pair);
        else if (column_of(i) < columns - lane_column())
            *(float2 *)to = pair;
    }
}

/* The same in DTYPE, where neighbouring lanes trade pairs, to fill a sector. */
INLINE void write_rounded_row(uint16_t *row, int columns, const float *sums, int width, int side,
                              const float factor[2], bool is_mean) {
    bool odd = lane_index() % 2;
    int own_column = odd * 8 + lane_column() / 4 * 4;
    UNROLLED_FOR (int column = 0; column < width; column += 16) {
        uint32_t left = round_sums(sums, column / 2 + 2 * side, factor, is_mean);
        uint32_t right = round_sums(sums, column / 2 + 4 + 2 * side, factor, is_mean);
        uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
        if (column < columns - own_column)
            *(uint2 *)(row + own_column + column) =
                odd ? make_uint2(traded, right) : make_uint2(left, traded);
    }
}

/* Writes sums [16, width] to the lane's two rows of a tensor that is `dim` wide, from column
 * `first` on. */
INLINE void write_rows(const View *view, bool is_fp32, int dim, const RowPlace rows[2], int first,
                       const float *sums, int width, const float factor[2],
                       bool is_mean = IS_MEAN(0)) {
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        char *to = view_place(view, rows[side].place);
        int columns = rows[side].exists ? dim - first : 0;
        if (DTYPE_IS_FP32 || is_fp32)
            write_fp32_row((float *)to + first, columns, sums, width, side, factor[side]);
        else
            write_rounded_row((uint16_t *)to + first, columns, sums, width, side, factor, is_mean);
    }
}

#endif
