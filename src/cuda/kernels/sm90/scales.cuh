/* How a warpgroup applies the scales of FP8 inputs.
 *
 * Only q k^T is multiplied in FP8. The tensor cores keep about 14 bits of such a sum, which is
 * ample for a head's columns but not for a long row of keys. So the weights meet the values in
 * DTYPE. That also spares the weights a rounding to three bits, and the values a transposition.
 */
#ifndef CATTN_CUDA_KERNELS_SM90_SCALES_CUH
#define CATTN_CUDA_KERNELS_SM90_SCALES_CUH

#include "cuda/kernels/sm90/consumer.cuh"

#include <float.h>

enum { KEYS, VALUES };

/* Of k_scale or v_scale, if the task's keys all have the same. */
INLINE float scale_of_sequence(const Consumer *c, const View *scales) {
    Rows rows = c->task->rows;
    if (!scales->data || has_blocks(fp8_params(c->params), scales) || rows.count <= 0 ||
        c->task->blocks <= 0)
        return 1;
    return *(const float *)view_row(scales, c->task->sequence, 0,
                                    rows.head / c->params->work.sharers);
}

/* All that a row's scores share costs the softmax nothing. It needs that to be above 0. */
INLINE void find_row_scales(const Consumer *c, float scale_log2[2]) {
    const Sm90Fp8Params *params = fp8_params(c->params);
    Rows rows = c->task->rows;
    float common = c->params->scale_log2 * scale_of_sequence(c, &params->k_scale);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        int row = c->row + row_of_side(side),
            block = (rows.token + row) >> params->scale_block_log2;
        float own =
            params->q_scale.data && row < rows.count
                ? *(const float *)view_row(&params->q_scale, c->task->sequence, block, rows.head)
                : 1;
        scale_log2[side] = common * own < FLT_MIN ? FLT_MIN : common * own; /* NaN stays */
    }
}

/* Before the warp releases the block of keys. A cache's scales come with its values. */
INLINE void scale_by_keys(const Consumer *c, float *scores) {
    const Sm90Fp8Params *params = fp8_params(c->params);
    if (!has_blocks(params, &params->k_scale))
        return;
    if (WIDENS)
        await_block(c, VALUES, c->step);
    scale_columns(scores, TILE_COLUMNS, c->shared->floats[c->step % STREAM_STAGES][0]);
    __syncwarp();
}

#endif
