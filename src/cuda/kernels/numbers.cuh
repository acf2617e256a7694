/* Single elements of a tensor that may be in fp32 or in DTYPE. */
#ifndef CATTN_CUDA_KERNELS_NUMBERS_CUH
#define CATTN_CUDA_KERNELS_NUMBERS_CUH

#include "cuda/abi/modifiers.h"
#include "cuda/ptx/warp.cuh"

INLINE float load_number(const char *from, bool is_fp32) {
    return is_fp32 || DTYPE_IS_FP32 ? *(const float *)from : unpack_pair(*(const uint16_t *)from).x;
}

INLINE void store_number(char *to, bool is_fp32, float value) {
    if (is_fp32 || DTYPE_IS_FP32)
        *(float *)to = value;
    else
        *(uint16_t *)to = pack_pair(value, 0);
}

INLINE float number_of_head(const Numbers *numbers, int sequence, int head) {
    return load_number(view_row(&numbers->view, sequence, 0, head), numbers->is_fp32);
}

#endif
