/* From e4m3 to DTYPE, which holds each of its numbers exactly unless they are scaled. */
#ifndef CATTN_CUDA_KERNELS_STORAGE_E4M3_CUH
#define CATTN_CUDA_KERNELS_STORAGE_E4M3_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/warp.cuh"

INLINE uint32_t dequantize_pair(uint32_t four, int which, bool to_fp16) {
    uint32_t pair = e4m3_as_f16_pair(four, which);
    if (DTYPE_IS_FP16 || to_fp16)
        return pair;
    float2 wide = f16_pair_as_floats(pair);
    return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
}

INLINE uint4 dequantize_eight(uint2 eight, bool to_fp16 = false) {
    return make_uint4(dequantize_pair(eight.x, 0, to_fp16), dequantize_pair(eight.x, 1, to_fp16),
                      dequantize_pair(eight.y, 0, to_fp16), dequantize_pair(eight.y, 1, to_fp16));
}

INLINE uint4 dequantize_and_scale_eight(uint2 eight, float scale) {
    uint32_t pairs[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        float2 pair = f16_pair_as_floats(e4m3_as_f16_pair(i < 2 ? eight.x : eight.y, i % 2));
        pairs[i] = pack_pair(pair.x * scale, pair.y * scale);
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

#endif
