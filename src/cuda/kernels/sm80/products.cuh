/* The two products of a warp's rows with a block. Each operand that is loaded from the block serves
 * all strips, which is what spares shared memory's bandwidth. */
#ifndef CATTN_CUDA_KERNELS_SM80_PRODUCTS_CUH
#define CATTN_CUDA_KERNELS_SM80_PRODUCTS_CUH

#include "cuda/kernels/sm80/operands.cuh"
#include "cuda/kernels/weights.cuh"

#define EACH_STRIP UNROLLED_FOR (int strip = 0; strip < STRIPS; strip++)

/* Each strip's dots [16, WARP_COLUMNS] += rows block^T, over `dim` elements. */
INLINE void add_dots(float dots[STRIPS][WARP_COLUMNS / 2], uint32_t rows, const uint32_t *held,
                     uint32_t block, int dim) {
    const int at_once = AT_ONCE(WARP_COLUMNS);
    UNROLLED_FOR (int k = 0; k < dim; k += 16) {
        Operand left[STRIPS], rights[at_once / 8];
        EACH_STRIP left[strip] = load_left_along(Matrix{rows, TILE_ROWS, 16 * strip, k},
                                                 held ? held + strip * UNITS(dim) / 4 : NULL);
        UNROLLED_FOR (int column = 0; column < WARP_COLUMNS; column += at_once) {
            UNROLLED_FOR (int i = 0; i < at_once; i += 16)
                load_right_along(rights + i / 8, Matrix{block, TILE_COLUMNS, column + i, k});
            EACH_STRIP multiply_add(dots[strip] + column / 2, &left[strip], rights, at_once);
        }
    }
}

/* Each strip's sums [16, dim] += its weights [16, TILE_COLUMNS] block. */
INLINE void add_sums(float *sums[STRIPS], const uint32_t *weights[STRIPS], uint32_t block,
                     int dim) {
    UNROLLED_FOR (int k = 0; k < TILE_COLUMNS; k += 16) {
        Operand left[STRIPS], rights[MOST_AT_ONCE / 8];
        EACH_STRIP left[strip] = weights_as_left(weights[strip] + UNITS(k) / 4);
        UNROLLED_FOR (int column = 0; column < dim; column += MOST_AT_ONCE) {
            UNROLLED_FOR (int i = 0; i < MOST_AT_ONCE; i += 16)
                load_right_across(rights + i / 8, Matrix{block, TILE_COLUMNS, k, column + i});
            EACH_STRIP multiply_add(sums[strip] + column / 2, &left[strip], rights, MOST_AT_ONCE);
        }
    }
}

#endif
