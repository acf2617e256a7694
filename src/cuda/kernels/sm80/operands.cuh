/* The operands of a warp's matrix products, 16 terms at a time, in any DTYPE.
 *
 * The tensor cores read only 11 bits of a float. So an fp32 operand is split into a high and a low
 * part, and three of their four products give 22 bits. They also round towards zero, so each 16
 * terms are summed from nothing, the small ones first, and then added with proper rounding. */
#ifndef CATTN_CUDA_KERNELS_SM80_OPERANDS_CUH
#define CATTN_CUDA_KERNELS_SM80_OPERANDS_CUH

#include "cuda/kernels/sm80/rows.cuh"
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

/* Word i of two neighbouring right operands. */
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
        UNROLLED_FOR (int i = 0; i < columns / 8; i++) {
            if (DTYPE_IS_FP32)
                mma_tf32(terms + 4 * i, link / 2 == 0 ? left->low[half] : left->high[half],
                         link / 2 == 1 ? rights[i].low[half] : rights[i].high[half]);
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

/* The corner of a 16 x 16 matrix in a tile of shared memory. The column counts elements. */
typedef struct Matrix {
    uint32_t tile;
    int tile_rows, row, column;
} Matrix;

INLINE Matrix moved(Matrix matrix, int down, int across) {
    return Matrix{matrix.tile, matrix.tile_rows, matrix.row + down, matrix.column + across};
}

INLINE uint32_t address_of(Matrix m, int own_row, int own_column) {
    return m.tile + element_offset(m.tile_rows, m.row, UNITS(m.column), own_row, UNITS(own_column));
}

/* ---- Two operands that are both summed along their rows -------------------------------------- */

/* With `held`, the words come from there. */
INLINE Operand load_left_along(Matrix m, const uint32_t *held) {
    Operand left;
    UNROLLED_FOR (int half = 0; half < HALVES; half++) {
        uint32_t words[4], unit = UNITS(m.column) + 16 * half;
        if (!held)
            load_matrix(words, m.tile + matrix_offset(m.tile_rows, m.row, unit));
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_left(&left, half, i, held ? held[unit / 4 + i] : words[i]);
    }
    return left;
}

/* This halves the error of the scores, which a small soft cap magnifies in the gradients. */
#define ROUNDS_BOTH_SIDES (PART != FORWARD && IS_MODIFIED)

INLINE void load_right_along(Operand right[2], Matrix m) {
    UNROLLED_FOR (int half = 0; half < HALVES; half++) {
        uint32_t words[4];
        load_matrix(words,
                    m.tile + mirrored_offset(m.tile_rows, m.row, UNITS(m.column) + 16 * half));
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_right(right, half, i, words[i], ROUNDS_BOTH_SIDES);
    }
}

/* ---- A right operand that is summed across its rows, and the left ones that go with it ---------
 *
 * No instruction transposes floats, so a lane fetches those one by one. Of each eight terms it
 * takes two neighbours, since that is how it holds the weights. */

INLINE void load_right_across(Operand right[2], Matrix m) {
    uint32_t words[4];
    if (!DTYPE_IS_FP32)
        load_matrix_transposed(words, m.tile + matrix_offset(m.tile_rows, m.row, m.column));
    UNROLLED_FOR (int half = 0; half < HALVES; half++) {
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            if (DTYPE_IS_FP32)
                words[i] = load_word(address_of(moved(m, 8 * half, i / 2 * 8),
                                                lane_column() + i % 2, row_of_side(0)));
            set_right(right, half, i, words[i], false);
        }
    }
}

/* From the words of 16 columns of weights. */
INLINE Operand weights_as_left(const uint32_t *weights) {
    Operand left;
    UNROLLED_FOR (int i = 0; i < 4 * HALVES; i++)
        set_left(&left, i / 4, DTYPE_IS_FP32 ? i % 2 * 2 + side_of(i) : i, weights[i]);
    return left;
}

/* The same from shared memory, where the matrix may lie transposed. */
INLINE Operand load_as_left(Matrix m, bool is_transposed) {
    uint32_t words[4 * HALVES];
    if (DTYPE_IS_FP32) {
        UNROLLED_FOR (int i = 0; i < 4 * HALVES; i++) {
            int row = 8 * side_of(i), column = i / 4 * 8, own_column = lane_column() + i % 2;
            words[i] = load_word(
                is_transposed ? address_of(moved(m, column, row), own_column, row_of_side(0))
                              : address_of(moved(m, row, column), row_of_side(0), own_column));
        }
    } else if (is_transposed) {
        load_matrix_transposed(words, m.tile + mirrored_offset(m.tile_rows, m.row, m.column));
    } else {
        load_matrix(words, m.tile + matrix_offset(m.tile_rows, m.row, m.column));
    }
    return weights_as_left(words);
}

#endif
