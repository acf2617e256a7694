/* How the operands of a warp's matrix products get into its registers. */
#ifndef CATTN_CUDA_KERNELS_SM80_OPERANDS_CUH
#define CATTN_CUDA_KERNELS_SM80_OPERANDS_CUH

#include "cuda/kernels/load/async_rows.cuh"
#include "cuda/kernels/sm80/multiply.cuh"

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

INLINE void load_right_along(Operand right[2], Matrix m) {
    UNROLLED_FOR (int half = 0; half < HALVES; half++) {
        uint32_t words[4];
        load_matrix(words,
                    m.tile + mirrored_offset(m.tile_rows, m.row, UNITS(m.column) + 16 * half));
        UNROLLED_FOR (int i = 0; i < 4; i++)
            set_right(right, half, i, words[i], true);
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
