/* A warp's matrix product, 16 terms at a time, in any DTYPE.
 *
 * The tensor cores read only 11 bits of a float. So an fp32 operand is split into a high and a low
 * part, and three of their four products give 22 bits. They also round towards zero, so each 16
 * terms are summed from nothing, the small ones first, and then added with proper rounding. */
#ifndef CATTN_CUDA_KERNELS_SM80_MULTIPLY_CUH
#define CATTN_CUDA_KERNELS_SM80_MULTIPLY_CUH

#include "cuda/abi/params.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/mma.cuh"

#define HALVES (ELEMENT_BYTES / 2) /* instructions that 16 terms take */

/* A left operand [16, 16] has four words in each half, and a right one [16, 8] two. */
typedef struct Operand {
    uint32_t high[HALVES][4], low[HALVES][4];
} Operand;

/* One side's high part is rounded, so that the product which is left out has no bias. */
INLINE void set_left(Operand *left, int half, int i, uint32_t word) {
    left->high[half][i] = DTYPE_IS_FP32 ? word + 0x1000 : word;
    if (DTYPE_IS_FP32)
        left->low[half][i] = rest_of_tf32(word, left->high[half][i]);
}

/* Word i of two neighbouring right operands. For q.k and dout.v it `rounds` too, so that a score
 * has the same bits in both passes, whichever of its tensors is on the left. */
INLINE void set_right(Operand right[2], int half, int i, uint32_t word, bool rounds) {
    uint32_t high = right[i / 2].high[half][i % 2] = DTYPE_IS_FP32 && rounds ? word + 0x1000 : word;
    if (DTYPE_IS_FP32)
        right[i / 2].low[half][i % 2] = rest_of_tf32(word, high);
}

/* How many of a product's columns to take together. In fp32 each eight are a chain of six
 * instructions, which needs others beside it. */
#define MOST_AT_ONCE (DTYPE_IS_FP32 ? 32 : 16)
#define AT_ONCE(columns) ((columns) < MOST_AT_ONCE ? (columns) : MOST_AT_ONCE)

/* sums [16, columns] += left rights, for up to MOST_AT_ONCE columns. */
INLINE void multiply_add(float *sums, const Operand *left, const Operand *rights, int columns) {
    float terms[MOST_AT_ONCE / 2] = {};
    UNROLLED_FOR (int link = 0; link < (DTYPE_IS_FP32 ? 6 : 1); link++) {
        int half = link % HALVES;
        /* With keys as rows the operands change places, and the order of the terms must not. */
        bool left_is_low = link / 2 == (ROWS_ARE_KEYS(PART) ? 1 : 0);
        bool right_is_low = link / 2 == (ROWS_ARE_KEYS(PART) ? 0 : 1);
        UNROLLED_FOR (int i = 0; i < columns / 8; i++) {
            if (DTYPE_IS_FP32)
                mma_tf32(terms + 4 * i, left_is_low ? left->low[half] : left->high[half],
                         right_is_low ? rights[i].low[half] : rights[i].high[half]);
            else
                mma_pairs(sums + 4 * i, left->high[0], rights[i].high[0]);
        }
    }
    UNROLLED_FOR (int i = 0; i < columns / 2 && DTYPE_IS_FP32; i++)
        sums[i] += terms[i];
}

/* The same for eight columns of fp32, with only what the right operand's two parts lack. */
INLINE void multiply_add_last_bits(float *sums, const Operand *left, const Operand *right) {
    float terms[4] = {};
    UNROLLED_FOR (int half = 0; half < HALVES; half++) {
        const uint32_t *low = right->low[half];
        const uint32_t last[] = {rest_of_tf32(low[0], low[0]), rest_of_tf32(low[1], low[1])};
        mma_tf32(terms, left->high[half], last);
    }
    UNROLLED_FOR (int i = 0; i < 4; i++)
        sums[i] += terms[i];
}

#endif
