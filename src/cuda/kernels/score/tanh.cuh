/* The instruction for tanh has too few bits for the LSE, and would share its unit with exp2, which
 * is the busiest. */
#ifndef CATTN_CUDA_KERNELS_SCORE_TANH_CUH
#define CATTN_CUDA_KERNELS_SCORE_TANH_CUH

#include "cuda/abi/functions.h"
#include "cuda/ptx/warp.cuh"

#include <math.h>

/* Up to SMALL_FOR_TANH. It is minimax, to a relative error of 2e-7. */
INLINE float tanh_of_small(float x) {
    float square = x * x;
    float sum = fmaf(0.0151952035F, square, -0.0519477932F);
    sum = fmaf(sum, square, 0.133081729F);
    sum = fmaf(sum, square, -0.333323411F);
    return fmaf(sum, square, 1) * x;
}

INLINE float tanh_of_large(float x) {
    return fmaf(-2, fast_reciprocal(1 + fast_exp2(x * (float)(2 * M_LOG2E))), 1);
}

INLINE float tanh_of_any(float x) {
    float large = tanh_of_large(x);
    return fabsf(x) > SMALL_FOR_TANH ? large : tanh_of_small(x);
}

#endif
