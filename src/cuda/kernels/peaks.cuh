/* Each row's true maximum, beside a softmax whose row_max may lag behind it. A lane keeps the peaks
 * of its own scores, and the softmax catches up with them at its end. */
#ifndef CATTN_CUDA_KERNELS_PEAKS_CUH
#define CATTN_CUDA_KERNELS_PEAKS_CUH

#include "cuda/kernels/softmax.cuh"

/* Hopper takes the maximum of three integers at once. Floats compare as integers do unless all are
 * negative, and none of those can be the peak of a row whose row_max is not. */
INLINE void raise_peaks(float peaks[2], const Softmax *softmax, const float *scores) {
    if (any_lane(fminf(softmax->row_max[0], softmax->row_max[1]) < 0)) {
        UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i++)
            peaks[side_of(i)] = fmaxf(peaks[side_of(i)], scores[i]);
        return;
    }
    UNROLLED_FOR (int i = 0; i < WARP_COLUMNS / 2; i += 2)
        peaks[side_of(i)] =
            __int_as_float(__vimax3_s32(__float_as_int(peaks[side_of(i)]),
                                        __float_as_int(scores[i]), __float_as_int(scores[i + 1])));
}

INLINE void catch_up_with_peaks(Softmax *softmax, const float peaks[2], float *output,
                                float scale_log2) {
    float shrink[2];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        float peak = fmaxf(softmax->row_max[side], quad_max(peaks[side]));
        shrink[side] = shrink_factor(softmax->row_max[side], peak, scale_log2);
        softmax->row_max[side] = peak;
        softmax->row_sum[side] *= shrink[side];
    }
    shrink_output(output, shrink);
}

#endif
