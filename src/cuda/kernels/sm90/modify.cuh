/* From q.k to modified scores on Hopper, where the copy engine can bring the bias. */
#ifndef CATTN_CUDA_KERNELS_SM90_MODIFY_CUH
#define CATTN_CUDA_KERNELS_SM90_MODIFY_CUH

#include "cuda/kernels/modifiers.cuh"
#include "cuda/kernels/sm90/rows.cuh"

/* One group's block of the bias lies in shared memory as [queries, keys]. */
#define BIAS_QUERIES (ROWS_ARE_KEYS(PART) ? TILE_COLUMNS : GROUP_ROWS)
#define BIAS_KEYS (ROWS_ARE_KEYS(PART) ? GROUP_ROWS : TILE_COLUMNS)
#define BIAS_BYTES TILE_BYTES(BIAS_QUERIES, BIAS_KEYS)

/* Loads the block at (query, key), of which only what lies before `queries` and `keys` is used. */
INLINE void load_bias(uint32_t to, const TensorMap *map, const TensorMap *blank, int sequence,
                      int head, int query, int key, int queries, int keys, uint32_t barrier) {
    Rows rows = {sequence, query, head, min32(queries - query, BIAS_QUERIES), key};
    load_rows(to, BIAS_QUERIES, BIAS_KEYS, map, rows, keys - key, blank, barrier);
}

INLINE void add_loaded_bias(float *scores, float factor, uint32_t bias, int row_in_group) {
    UNROLLED_FOR (int column = 0; column < TILE_COLUMNS; column += 16) {
        uint32_t pairs[4];
        if (ROWS_ARE_KEYS(PART))
            load_matrix_transposed(pairs, bias + matrix_offset(BIAS_QUERIES, column, row_in_group));
        else
            load_matrix(pairs, bias + matrix_offset(BIAS_QUERIES, row_in_group, column));
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            int i = column / 2 + 2 * pair;
            float2 terms = unpack_pair(pairs[pair]);
            scores[i] = fmaf(scores[i], factor, terms.x);
            scores[i + 1] = fmaf(scores[i + 1], factor, terms.y);
        }
    }
}

/* Follows take_tanh, if there is a soft cap. With ALiBi or a bias this leaves the scores
 * themselves. Without, it leaves them short of their last factor, which the softmax applies for
 * free. */
INLINE void add_to_scores(float *scores, const Modifiers *modifiers, const Note *note,
                          uint32_t verdict, int row, uint32_t loaded_bias) {
    float factor = has(modifiers, HAS_SOFTCAP) ? modifiers->softcap : modifiers->scale;
    if (has(modifiers, HAS_ALIBI)) {
        add_alibi(scores, factor, note, row);
        factor = 1;
    }
    if (verdict & MUST_READ(OF_BIAS)) {
        if (has(modifiers, HAS_MAPPED_BIAS))
            add_loaded_bias(scores, factor, loaded_bias, row % GROUP_ROWS);
        else
            add_bias(scores, factor, &modifiers->bias, note, row);
    } else if (has(modifiers, HAS_BIAS)) {
        UNROLLED_FOR (int i = 0; i < TILE_COLUMNS / 2; i++)
            scores[i] *= factor;
    }
}

#endif
