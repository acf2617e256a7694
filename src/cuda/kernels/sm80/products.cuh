/* The two products of a warp's rows with a block. Each operand that is loaded from the block serves
 * all strips, which is what spares shared memory's bandwidth. */
#ifndef CATTN_CUDA_KERNELS_SM80_PRODUCTS_CUH
#define CATTN_CUDA_KERNELS_SM80_PRODUCTS_CUH

#include "cuda/kernels/sm80/operands.cuh"
#include "cuda/kernels/weights.cuh"

#define EACH_STRIP UNROLLED_FOR (int strip = 0; strip < STRIPS; strip++)

/* Each strip's dots [16, WARP_COLUMNS] += rows block^T, over `dim` elements, which in the block are
 * those from `first` on. */
INLINE void add_dots(float dots[STRIPS][WARP_COLUMNS / 2], uint32_t rows, const uint32_t *held,
                     uint32_t block, int first, int dim) {
    const int at_once = AT_ONCE(WARP_COLUMNS);
    UNROLLED_FOR (int k = 0; k < dim; k += 16) {
        Operand left[STRIPS], rights[at_once / 8];
        EACH_STRIP left[strip] = load_left_along(Matrix{rows, TILE_ROWS, 16 * strip, k},
                                                 held ? held + strip * UNITS(dim) / 4 : NULL);
        UNROLLED_FOR (int column = 0; column < WARP_COLUMNS; column += at_once) {
            UNROLLED_FOR (int i = 0; i < at_once; i += 16)
                load_right_along(rights + i / 8,
                                 Matrix{block, TILE_COLUMNS, column + i, first + k});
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

/* In fp32, add_sums leaves out the last two bits of each element of the block. Among many terms
 * those are lost anyway, but a row with one dominant weight should get its value whole. */
INLINE void add_last_bits(float *sums, const uint32_t *weights, uint32_t block, int dim) {
    UNROLLED_FOR (int k = 0; k < TILE_COLUMNS; k += 16) {
        Operand left = weights_as_left(weights + UNITS(k) / 4), rights[2];
        UNROLLED_FOR (int column = 0; column < dim; column += 16) {
            load_right_across(rights, Matrix{block, TILE_COLUMNS, k, column});
            UNROLLED_FOR (int i = 0; i < 2; i++)
                multiply_add_last_bits(sums + column / 2 + 4 * i, &left, &rights[i]);
        }
    }
}

/* Completes a lane's `count` dots, where PARTNERS warps each have a share of the head dimension.
 * Adding in pairs gives all partners the same bits, and so the same branches in the softmax. Where
 * they are a power of two, each may start with its own dots. A barrier of the whole block comes
 * before the next call. */
INLINE void add_partners(float *dots, int count, float4 *exchange, int warp) {
    float4 *of_lane = exchange + lane_index();
    UNROLLED_FOR (int i = 0; i < count; i += 4)
        of_lane[(warp * count + i) / 4 * 32] =
            make_float4(dots[i], dots[i + 1], dots[i + 2], dots[i + 3]);
    named_barrier_wait(WARPS > PARTNERS ? 1 + warp / PARTNERS : 1, 32 * PARTNERS);
    UNROLLED_FOR (int i = 0; i < count; i += 4) {
        const bool is_symmetric = (PARTNERS & (PARTNERS - 1)) == 0;
        float4 terms[PARTNERS] = {make_float4(dots[i], dots[i + 1], dots[i + 2], dots[i + 3])};
        UNROLLED_FOR (int j = is_symmetric; j < PARTNERS; j++)
            terms[j] =
                of_lane[((is_symmetric ? warp ^ j : warp - warp % PARTNERS + j) * count + i) / 4 *
                        32];
        UNROLLED_FOR (int distance = 1; distance < PARTNERS; distance *= 2)
            UNROLLED_FOR (int j = 0; j + distance < PARTNERS; j += 2 * distance) {
                float4 a = terms[j], b = terms[j + distance];
                terms[j] = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
            }
        dots[i] = terms[0].x, dots[i + 1] = terms[0].y, dots[i + 2] = terms[0].z,
        dots[i + 3] = terms[0].w;
    }
}

#endif
