/* How a warp holds 16 rows of a matrix in registers, for the tensor cores.
 *
 * The four lanes of a quad share two rows, lane / 4 and lane / 4 + 8. Of each eight columns a lane
 * has two neighbours in both rows, so n columns take n / 2 floats a lane. Rounded and packed in
 * order, eight such floats are the left operand of the next product: weights never leave registers.
 */
#ifndef CATTN_CUDA_KERNELS_FRAGMENT_CUH
#define CATTN_CUDA_KERNELS_FRAGMENT_CUH

#include "base/freestanding.h"

#define ALL_LANES 0xffffffffU
#define UNROLLED_FOR _Pragma("unroll") for

INLINE int lane_index(void) {
    return threadIdx.x % 32;
}

/* Which of the lane's two rows holds element i, and where that row is among the warp's 16. */
INLINE int side_of(int i) {
    return i / 2 % 2;
}

INLINE int row_of_side(int side) {
    return lane_index() / 4 + 8 * side;
}

/* Element i is in column lane_column() + column_of(i). The second term is known when compiling. */
INLINE int lane_column(void) {
    return lane_index() % 4 * 2;
}

INLINE int column_of(int i) {
    return i / 4 * 8 + i % 2;
}

/* Multiplies a matrix [16, columns] by a factor for each column. */
INLINE void scale_columns(float *matrix, int columns, const float *factors) {
    UNROLLED_FOR (int i = 0; i < columns / 2; i += 4) {
        float2 pair = *(const float2 *)(factors + lane_column() + column_of(i));
        matrix[i] *= pair.x, matrix[i + 1] *= pair.y;
        matrix[i + 2] *= pair.x, matrix[i + 3] *= pair.y;
    }
}

INLINE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

INLINE float quad_sum(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

INLINE double warp_sum(double x) {
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

INLINE bool any_lane(bool condition) {
    return __any_sync(ALL_LANES, condition);
}

/* Tells the compiler that all lanes hold the same value, so it may use the warp's scalar unit. */
INLINE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

#endif
