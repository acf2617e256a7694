/* How a warpgroup applies the scales of FP8 inputs.
 *
 * Only q k^T is multiplied in FP8. The tensor cores keep about 14 bits of such a sum, which is
 * ample for a head's columns but not for a long row of keys. So the weights meet the values in
 * DTYPE. That also spares the weights a rounding to three bits, and the values a transposition.
 */
#ifndef CATTN_CUDA_KERNELS_STORAGE_SCALES_CUH
#define CATTN_CUDA_KERNELS_STORAGE_SCALES_CUH

#include "cuda/kernels/sm90/consumer.cuh"
#include "cuda/ptx/convert.cuh"

#include <float.h>

/* Divides one of the lane's two rows of queries by a power of two, which it returns, so that their
 * largest lies just within fp16. Then all down to 2^-31 of that keep the bits that bf16 gave them.
 */
INLINE float convert_row_to_fp16(uint32_t *queries, int side) {
    float largest = 0x1p-100F;
    UNROLLED_FOR (int i = side; i < QK_DIM / 4; i += 2) {
        float2 pair = unpack_pair(queries[i]);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
    uint32_t unit = (__float_as_uint(quad_max(largest)) & 0x7f800000) - (14 << 23);
    float inverse = __uint_as_float((254U << 23) - unit);
    UNROLLED_FOR (int i = side; i < QK_DIM / 4; i += 2) {
        float2 pair = unpack_pair(queries[i]);
        queries[i] = round_to_f16(pair.x * inverse) | (uint32_t)round_to_f16(pair.y * inverse)
                                                          << 16;
    }
    return __uint_as_float(unit);
}

/* All that a row's scores share costs the softmax nothing. It needs that to be above 0. */
INLINE void find_row_scales(const Consumer *c, uint32_t *queries, float scale_log2[2]) {
    const Fp8Scales *scales = &c->params->extras->scales;
    float common = c->params->attention.scale_log2 * c->task->scales[KEYS];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        RowPlace row = own_place(c, side);
        float own =
            IS_FP8 && scales->q.data && row.exists
                ? *(const float *)view_row(&scales->q, c->task->sequence,
                                           row.place.token >> scales->block_log2, row.place.head)
                : 1;
        if (MULTIPLIES_IN_FP16 && !DTYPE_IS_FP16)
            own = convert_row_to_fp16(queries, side);
        scale_log2[side] = common * own >= 0 ? fmaxf(common * own, FLT_MIN) : NAN;
    }
}

/* Before the warp releases the block of keys. */
INLINE void scale_by_keys(const Consumer *c, float *scores) {
    if (has_block_scales(c->params, &c->params->extras->scales.k)) {
        if (DEQUANTIZES && FIRST_DEQUANTIZED == VALUES)
            await_block(c, VALUES, c->step);
        scale_columns(scores, TILE_COLUMNS, c->shared->floats[c->step % STREAM_STAGES]);
        __syncwarp();
    } else if (!FOLDS_SCALES) {
        const float scale = c->task->scales[KEYS];
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[i] *= scale;
    }
}

#endif
