/* Calls a user's functions on a warp's block [16, WARP_COLUMNS], through ptx/markers.cuh. */
#ifndef CATTN_CUDA_KERNELS_SCORE_FUNCTIONS_CUH
#define CATTN_CUDA_KERNELS_SCORE_FUNCTIONS_CUH

#include "cuda/abi/functions.h"
#include "cuda/kernels/score/block_info.cuh"

#include <stddef.h>
#include <string.h>

#define ELEMENTS (WARP_COLUMNS / 2)
static_assert(!IS_PROGRAMMED || ELEMENTS <= 64, "the host declares so many registers");

/* A register's name must be a literal, so no loop can do this. */
// clang-format off
#define MOVE_ONE(move, name, array, i) \
    if (IS_PROGRAMMED && i < ELEMENTS) move(name, i, (array)[i % ELEMENTS]);
#define MOVE_TEN(tens, ...) \
    MOVE_ONE(__VA_ARGS__, tens##0) MOVE_ONE(__VA_ARGS__, tens##1) MOVE_ONE(__VA_ARGS__, tens##2) \
    MOVE_ONE(__VA_ARGS__, tens##3) MOVE_ONE(__VA_ARGS__, tens##4) MOVE_ONE(__VA_ARGS__, tens##5) \
    MOVE_ONE(__VA_ARGS__, tens##6) MOVE_ONE(__VA_ARGS__, tens##7) MOVE_ONE(__VA_ARGS__, tens##8) \
    MOVE_ONE(__VA_ARGS__, tens##9)
#define MOVE_BLOCK(...) do { \
    MOVE_TEN(, __VA_ARGS__) MOVE_TEN(1, __VA_ARGS__) MOVE_TEN(2, __VA_ARGS__) \
    MOVE_TEN(3, __VA_ARGS__) MOVE_TEN(4, __VA_ARGS__) MOVE_TEN(5, __VA_ARGS__) \
    MOVE_TEN(6, __VA_ARGS__) } while (0)
// clang-format on

/* A kernel that calls prepare_score_function says how many values it can hold from then on. */
#ifndef EARLY_REGISTERS
#define EARLY_REGISTERS 0
#endif

/* Like `has`, but the other kernels lose the branch so early that it cannot disturb their code. */
#define CALLS(modifiers, function) (IS_PROGRAMMED && has(modifiers, function))

#define CALL(name) MARKER(name, ELEMENTS, ROWS_ARE_KEYS(PART), EARLY_REGISTERS)

INLINE void read_function_params(void *to, uint64_t offset, int bytes) {
    UNROLLED_FOR (int at = 0; at < bytes; at += 8) {
        uint64_t word = parameter_word(offset + at);
        memcpy((char *)to + at, &word, 8);
    }
}

INLINE FunctionSummary function_summary(void) {
    FunctionSummary summary;
    read_function_params(&summary, offsetof(FunctionParams, summary), sizeof summary);
    return summary;
}

/* Whether the score function's derivative is other than 1. */
INLINE bool has_slope(void) {
    int answer = 0;
    if (IS_PROGRAMMED)
        GET_CONSTANT(has_slope, answer);
    return answer;
}

/* Of a backward pass's kernels, the one for dQ adds to the gradients of captured tensors. */
#define ADDS_TO_CAPTURED (IS_PROGRAMMED && (PART == BACKWARD_DQ || PART == BACKWARD_DQKV))

/* The reads of a captured tensor that this kernel finds a gradient for. */
INLINE int count_terms(void) {
    int count = 0;
    if (ADDS_TO_CAPTURED)
        GET_CONSTANT(terms, count);
    return count;
}

/* For one of a lane's rows, and with its first element in this column of the sequence. */
INLINE void put_arguments(const Site *site, int side, OwnRow row, int column) {
    int origin = parameter_word(offsetof(FunctionParams, takes_positions)) ? site->grid.origin : 0;
    row.index += ROWS_ARE_KEYS(PART) ? 0 : origin;
    PUT_INT(lane, 0, lane_index());
    PUT_INT(batch, 0, site->sequence);
    PUT_INT(column, 0, column + (ROWS_ARE_KEYS(PART) ? origin : 0));
    if (side == 0) {
        PUT_INT(head, 0, row.head);
        PUT_INT(row, 0, row.index);
    } else {
        PUT_INT(head, 1, row.head);
        PUT_INT(row, 1, row.index);
    }
}

INLINE void put_arguments_of(WarpBlock block) {
    UNROLLED_FOR (int side = 0; side < 2; side++)
        put_arguments(&block.info->site, side, own_row_of(block, side),
                      block.info->column + lane_column());
}

INLINE void prepare_score_function(WarpBlock block) {
    put_arguments_of(block);
    CALL(EARLY);
}

/* Of scores * factor. Unless `gradient` is NULL, it is multiplied by the derivative. */
INLINE void call_score_function(float *scores, float factor, float *gradient, WarpBlock block) {
    put_arguments_of(block);
    PUT_FLOAT(factor, 0, factor);
    MOVE_BLOCK(PUT_FLOAT, input, scores);
    if (gradient) {
        MOVE_BLOCK(PUT_FLOAT, gradient, gradient);
        CALL(SCORE_MOD_AND_SLOPE);
        MOVE_BLOCK(GET_FLOAT, gradient, gradient);
    } else {
        CALL(SCORE_MOD);
    }
    MOVE_BLOCK(GET_FLOAT, value, scores);
}

INLINE void call_mask_function(float *scores, float hidden, WarpBlock block) {
    put_arguments_of(block);
    PUT_FLOAT(hidden, 0, hidden);
    MOVE_BLOCK(PUT_FLOAT, value, scores);
    CALL(MASK_MOD);
    MOVE_BLOCK(GET_FLOAT, value, scores);
}

/* Bit b of word 2 w + side is set if the function shows the column 32 w + b past the lane's first.
 */
INLINE void find_mask_function_bits(uint32_t words[8], WarpBlock block) {
    put_arguments_of(block);
    CALL(MASK_BITS);
    GET_INT(bits, 0, words[0]);
    GET_INT(bits, 1, words[1]);
    GET_INT(bits, 2, words[2]);
    GET_INT(bits, 3, words[3]);
    GET_INT(bits, 4, words[4]);
    GET_INT(bits, 5, words[5]);
    GET_INT(bits, 6, words[6]);
    GET_INT(bits, 7, words[7]);
}

INLINE Cells cells_of_mask_function(int sequence) {
    const FunctionSummary summary = function_summary();
    Cells cells = summary.cells;
    cells.kinds += lines_before(&summary.queries, sequence) * cells.query_stride;
    cells.queries = cells.keys = SUMMARY_CELL; /* as they are, but known when compiling */
    cells.key_stride = 1;
    cells.are_booleans = false;
    return cells;
}

#endif
