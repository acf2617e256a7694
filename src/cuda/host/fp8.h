/* FP8 inputs on a GPU: their scales, their dequantising, and their making. */
#ifndef CATTN_CUDA_HOST_FP8_H
#define CATTN_CUDA_HOST_FP8_H

#include "cuda/host/choose.h"

/* Whether a kernel is to take this problem's FP8 queries and keys as they lie. */
bool cattn_keeps_fp8(const Problem *problem, const Resources *resources);

Fp8Scales cattn_describe_scales(const Problem *problem);

/* Fills those of wide's q, k and v that are wider than fp8's. They have whole pieces. */
cattn_status cattn_launch_dequantize(const Problem *fp8, const Problem *wide, const Gpu *gpu,
                                     CUstream stream);

cattn_status cattn_launch_quantize(const Quantization *quantization, const Gpu *gpu,
                                   CUstream stream);

#endif
