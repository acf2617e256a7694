/* On Hopper, TMA can bring the bias. */
#ifndef CATTN_CUDA_KERNELS_LOAD_TMA_BIAS_CUH
#define CATTN_CUDA_KERNELS_LOAD_TMA_BIAS_CUH

#include "cuda/kernels/load/tma_rows.cuh"
#include "cuda/kernels/score/bias.cuh"

/* Loads the block at (query, key), of which only what lies before `queries` and `keys` is used.
 * Beside a bias, packed heads leave no row unused. */
INLINE void load_bias(uint32_t to, const TensorMap *map, const TensorMap *blank,
                      const Modifiers *modifiers, const Packing *packing, int sequence, int head,
                      int query, int key, int queries, int keys, uint32_t barrier) {
    const int tokens = tokens_in(packing, BIAS_QUERIES);
    const bool is_wide = !PROVIDES(HAS_NARROW_BIAS) || has(modifiers, HAS_WIDE_BIAS);
    Rows rows = {sequence, query, head, min32(queries - query, tokens), key << is_wide};
    barrier_arrive_expecting(barrier, TILE_BYTES(BIAS_QUERIES, BIAS_KEYS << is_wide));
    load_boxes(to, BIAS_QUERIES, BoxShape{tokens, BIAS_QUERIES}, BIAS_KEYS << is_wide, map, rows,
               (keys - key) << is_wide, blank, barrier);
}

#endif
