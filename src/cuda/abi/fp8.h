/* The parameters of the kernels that take tensors to FP8 and back. */
#ifndef CATTN_CUDA_ABI_FP8_H
#define CATTN_CUDA_ABI_FP8_H

#include "cuda/abi/params.h"

#define QUANTIZE_THREADS 256
#define MOST_PIECES 3 /* of a row, for one lane */

/* Rows with scales of their own take one pass, and blocks of rows the other three. */
enum { SCALES_ROWS, CLEARS_SCALES, RAISES_SCALES, SCALES_BLOCKS };

typedef struct QuantizeParams {
    Elements input, out;
    View scale;
    Extent extent; /* of the input, or of the scales that are cleared */
    int32_t pass, scale_block;
    int32_t lanes_log2; /* of a row */
    bool rotate;
} QuantizeParams;

#define DEQUANTIZE_THREADS 256

typedef struct DequantizeParams {
    View to; /* in DTYPE, with whole pieces */
    Elements from;
    View scale;
    Extent extent;
    Sequences side;
    int32_t sequences, scale_block_log2;
} DequantizeParams;

#endif
