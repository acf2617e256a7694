/* How a warpgroup applies the scales of FP8 inputs.
 *
 * Only q k^T is multiplied in FP8. The tensor cores keep about 14 bits of such a sum, which is
 * ample for a head's columns but not for a long row of keys. So the weights meet the values in
 * DTYPE. That also spares the weights a rounding to three bits, and the values a transposition.
 */
#ifndef CATTN_CUDA_KERNELS_STORAGE_SCALES_CUH
#define CATTN_CUDA_KERNELS_STORAGE_SCALES_CUH

#include "cuda/kernels/sm90/consumer.cuh"

#include <float.h>

enum { KEYS, VALUES };

#define HAS_SCALES (IS_FP8 || DEQUANTIZES)

/* Of k_scale or v_scale, if the task's keys all have the same. */
INLINE float scale_of_sequence(const Consumer *c, const View *scales) {
    Rows rows = c->task->rows;
    if (!scales->data || has_block_scales(c->params, scales) || rows.count <= 0 ||
        c->task->blocks <= 0)
        return 1;
    return *(const float *)view_row(scales, c->task->sequence, 0,
                                    rows.head / c->params->attention.schedule.sharers);
}

/* All that a row's scores share costs the softmax nothing. It needs that to be above 0. */
INLINE void find_row_scales(const Consumer *c, float scale_log2[2]) {
    const Fp8Scales *scales = &c->params->extras->scales;
    Rows rows = c->task->rows;
    float common = c->params->attention.scale_log2 * scale_of_sequence(c, &scales->k);
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        int row = c->row + row_of_side(side), block = (rows.token + row) >> scales->block_log2;
        float own = IS_FP8 && scales->q.data && row < rows.count
                        ? *(const float *)view_row(&scales->q, c->task->sequence, block, rows.head)
                        : 1;
        scale_log2[side] = common * own >= 0 ? fmaxf(common * own, FLT_MIN) : NAN;
    }
}

/* Before the warp releases the block of keys. `of_sequence` is their scale if they all have one and
 * the softmax cannot take it. */
INLINE void scale_by_keys(const Consumer *c, float *scores, float of_sequence) {
    if (has_block_scales(c->params, &c->params->extras->scales.k)) {
        if (DEQUANTIZES && FIRST_DEQUANTIZED == VALUES)
            await_block(c, VALUES, c->step);
        scale_columns(scores, TILE_COLUMNS, c->shared->floats[c->step % STREAM_STAGES]);
        __syncwarp();
    } else if (!FOLDS_SCALES) {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[i] *= of_sequence;
    }
}

#endif
