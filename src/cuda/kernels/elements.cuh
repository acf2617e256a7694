/* Elements of a tensor whose dtype is known only when the kernel runs. */
#ifndef CATTN_CUDA_KERNELS_ELEMENTS_CUH
#define CATTN_CUDA_KERNELS_ELEMENTS_CUH

#include "cuda/abi/layout.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/convert.cuh"

INLINE float widen_16_bits(const Elements *tensor, uint16_t half) {
    float if_f16 = f16_as_float(half);
    return tensor->dtype == IS_F16 ? if_f16 : __uint_as_float((uint32_t)half << 16);
}

INLINE float read_element(const Elements *tensor, const char *row, int column) {
    const char *from = row + column * tensor->view.dim_stride;
    return tensor->dtype == IS_F32 ? *(const float *)from
                                   : widen_16_bits(tensor, *(const uint16_t *)from);
}

/* Of a tensor with one number for each sequence and head. */
INLINE float number_of_head(const Elements *tensor, int sequence, int head) {
    return read_element(tensor, view_row(&tensor->view, sequence, 0, head), 0);
}

/* A piece, of which only the first `count` columns exist. The others are 0. */
INLINE void read_elements(const Elements *tensor, const char *row, int column, int count,
                          float x[PIECE_COLUMNS]) {
    if (!tensor->has_whole_pieces || count <= 0) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            x[i] = i < count ? read_element(tensor, row, column + i) : 0;
    } else if (tensor->dtype == IS_F32) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i += 4) {
            float4 four = *(const float4 *)((const float *)row + column + i);
            x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
        }
    } else {
        uint4 piece = *(const uint4 *)((const uint16_t *)row + column);
        const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS / 2; i++) {
            float2 pair = tensor->dtype == IS_F16
                              ? f16_pair_as_floats(pairs[i])
                              : make_float2(__uint_as_float(pairs[i] << 16),
                                            __uint_as_float(pairs[i] & 0xffff0000));
            x[2 * i] = pair.x, x[2 * i + 1] = pair.y;
        }
    }
}

/* To nearest even, and at most 448 in size. Below 2^-6 the numbers are evenly spaced. */
INLINE uint8_t round_to_e4m3(float value) {
    float size = fminf(fabsf(value), 448);
    uint32_t bits = __float_as_uint(size);
    uint32_t code = size < 0x1p-6F ? __float2uint_rn(size * 0x1p9F)
                                   : ((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20) - (120 << 3);
    return (value != value ? 0x7f : code) | ((__float_as_uint(value) >> 24) & 0x80);
}

INLINE uint32_t round_to_half(const Elements *tensor, float value) {
    return tensor->dtype == IS_F16 ? round_to_f16(value) : round_to_bf16(value);
}

/* To a tensor that is not in FP8. */
INLINE void write_element(const Elements *tensor, char *row, int column, float value) {
    char *to = row + column * tensor->view.dim_stride;
    if (tensor->dtype == IS_F32)
        *(float *)to = value;
    else
        *(uint16_t *)to = round_to_half(tensor, value);
}

/* The first `count` > 0 columns of a piece, to a tensor that is not in FP8. */
INLINE void write_elements(const Elements *tensor, char *row, int column, int count,
                           const float x[PIECE_COLUMNS]) {
    if (!tensor->has_whole_pieces) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            if (i < count)
                write_element(tensor, row, column + i, x[i]);
    } else if (tensor->dtype == IS_F32) {
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i += 4)
            *(float4 *)((float *)row + column + i) =
                make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
    } else {
        uint32_t pairs[PIECE_COLUMNS / 2];
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS / 2; i++)
            pairs[i] = round_to_half(tensor, x[2 * i]) | round_to_half(tensor, x[2 * i + 1]) << 16;
        *(uint4 *)((uint16_t *)row + column) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}

#endif
