/* A warp's block [16, WARP_COLUMNS] of weights, or of their gradients, as the left operand of the
 * next product: rounded to DTYPE, and in words. */
#ifndef CATTN_CUDA_KERNELS_WEIGHTS_CUH
#define CATTN_CUDA_KERNELS_WEIGHTS_CUH

#include "cuda/kernels/variant.cuh"

#define WEIGHT_WORDS (WARP_COLUMNS * ELEMENT_BYTES / 8)

/* Elements i and i + 1. */
INLINE void put_weights(uint32_t *weights, int i, float low, float high) {
    if (DTYPE_IS_FP32)
        weights[i] = __float_as_uint(low), weights[i + 1] = __float_as_uint(high);
    else
        weights[i / 2] = pack_pair(low, high);
}

INLINE void drop_unless(bool kept, uint32_t *weights, int i) {
    if (!kept && DTYPE_IS_FP32)
        weights[i] = 0;
    else if (!kept)
        weights[i / 2] &= i % 2 ? 0x0000ffff : 0xffff0000;
}

#endif
