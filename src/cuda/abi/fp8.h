/* The parameters of the kernels that take tensors to FP8 and back. */
#ifndef CATTN_CUDA_ABI_FP8_H
#define CATTN_CUDA_ABI_FP8_H

#include "cuda/abi/params.h"

#define QUANTIZE_THREADS 256
#define MOST_PIECES 2 /* of a row, for one lane */

/* Neighbouring lanes share a block of one head. */
typedef struct QuantizeParams {
    Elements input, out;
    View scale;
    Extent blocks; /* with a block as its token */
    int32_t tokens, scale_block;
    int32_t lanes_log2; /* of a row */
    bool rotate;
} QuantizeParams;

#define WIDEN_THREADS 256

typedef struct WidenParams {
    View to; /* in DTYPE, with whole pieces */
    Elements from;
    View scale;
    Extent extent;
    Sequences side;
    int32_t sequences, scale_block_log2;
} WidenParams;

#endif
