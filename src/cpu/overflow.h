/* Values near the largest float can overflow a row's running output, although the result, which is
 * their weighted mean, is finite. Such a row goes through its keys again with a row_max that starts
 * above its scores, so that its weights add up to less than 1. */
#ifndef CATTN_CPU_OVERFLOW_H
#define CATTN_CPU_OVERFLOW_H

#include "cpu/tiles.h"

/* No number of fp16 values, or of blocks with fp16 scales, adds up to the largest float. */
static inline bool can_overflow(const Problem *problem) {
    return problem->v.dtype != CATTN_F16 && !has_quant_blocks(problem->v.dtype);
}

/* What to add to such a row's largest score. */
float cattn_headroom(const Head *head, Scale scale);

/* Clears the softmax's state of a tile that has seen all its keys, and gives the rows that have
 * overflowed their headroom. The others will get the same bits again. The strides are those of
 * tile->output. */
void cattn_restart_overflowed_rows(const Head *head, Scale scale, QueryTile *tile,
                                   int64_t row_stride, int64_t column_stride);

#endif
