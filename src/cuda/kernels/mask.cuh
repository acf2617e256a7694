/* Hides the scores of keys that a query does not see. */
#ifndef CATTN_CUDA_KERNELS_MASK_CUH
#define CATTN_CUDA_KERNELS_MASK_CUH

#include "base/visible.h"
#include "cuda/kernels/fragment.cuh"

#include <math.h>

/* scores: [16, TILE_KEYS], for the queries from `position` on and the keys from `key` on. Scores
 * are replaced, not added to, so a NaN in a hidden key goes no further. */
INLINE void mask_scores(float *scores, const Visibility *rules, int position, int key, int keys) {
    int begin[2], end[2];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        Range seen = visible_keys(rules, position + row_of_side(side), keys);
        begin[side] = seen.begin - key - lane_column();
        end[side] = seen.end - key - lane_column();
    }
    if (any_lane(begin[1] > 0)) {
        UNROLLED_FOR (int i = 0; i < TILE_KEYS / 2; i++)
            scores[i] = column_of(i) < begin[side_of(i)] ? -INFINITY : scores[i];
    }
    if (any_lane(end[0] <= column_of(TILE_KEYS / 2 - 1))) {
        UNROLLED_FOR (int i = 0; i < TILE_KEYS / 2; i++)
            scores[i] = column_of(i) >= end[side_of(i)] ? -INFINITY : scores[i];
    }
}

#endif
