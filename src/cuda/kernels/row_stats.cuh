/* The floats that the backward pass keeps for each query. helpers/prepare.cu finds them. */
#ifndef CATTN_CUDA_KERNELS_ROW_STATS_CUH
#define CATTN_CUDA_KERNELS_ROW_STATS_CUH

#include "base/remainders.h"
#include "cuda/abi/params.h"

#include <math.h>

INLINE float *row_stat(const View *row_stats, Place query, int which) {
    return (float *)(view_place(row_stats, query) + which * row_stats->dim_stride);
}

/* A query with a large LSE (base/remainders.h) has an LSE_LOG2 of -0, which no other has. */
#define MARK_OF_LARGE_LSE INT32_MIN

INLINE bool marks_large_lse(float lse_log2) {
    return (int32_t)__float_as_uint(lse_log2) == MARK_OF_LARGE_LSE;
}

/* ln(weight) of such a query's score, x * scale. A weight is at most 1, though another kernel's
 * rounding of the score, or a remainder that was not given, could say otherwise. */
INLINE float less_large_lse(float x, float scale, float lse, float remainder) {
    bool is_exact = has_exact_scores(lse);
    float above = fmaf(__fmul_rn(x, is_exact ? 1 : scale), is_exact ? scale : 1, -lse);
    return fminf(above - remainder, 0);
}

/* x divided by a DSCORE_SCALE, which is a power of two. */
INLINE float without_dscore_scale(float x, float dscore_scale) {
    return x * __uint_as_float(0x7f000000 - __float_as_uint(dscore_scale));
}

#endif
