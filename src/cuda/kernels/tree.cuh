/* The mask among a sequence's speculative drafts, which are its last keys. */
#ifndef CATTN_CUDA_KERNELS_TREE_CUH
#define CATTN_CUDA_KERNELS_TREE_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/variant.cuh"

#include <math.h>

/* Whether a tree mask has a say in the block at `column` of a sequence. */
INLINE bool meets_tree(const Cache *cache, int queries, int keys, int column) {
    return queries <= cache->tree_size && column + WARP_COLUMNS > keys - queries;
}

/* For one side of such a block, whose row is that of `query`. */
INLINE void hide_by_tree(float *scores, int side, const Cache *cache, int sequence, int query,
                         int queries, int keys, int column) {
    const char *row = view_row(&cache->tree, sequence, min32(query, queries - 1), 0);
    UNROLLED_FOR (int pair = 2 * side; pair < WARP_COLUMNS / 2; pair += 4) {
        UNROLLED_FOR (int i = pair; i < pair + 2; i++) {
            uint32_t draft = column + lane_column() + column_of(i) - (keys - queries);
            if (draft < queries && !row[draft * cache->tree.dim_stride])
                scores[i] = -INFINITY;
        }
    }
}

#endif
