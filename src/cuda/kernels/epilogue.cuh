/* What the forward kernels do with an Epilogue. */
#ifndef CATTN_CUDA_KERNELS_EPILOGUE_CUH
#define CATTN_CUDA_KERNELS_EPILOGUE_CUH

#include "base/remainders.h"
#include "cuda/abi/modifiers.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/ptx/warp.cuh"

#include <math.h>

INLINE bool has_sink(const Epilogue *epilogue) {
    return epilogue->sinks.view.data;
}

/* A score of -infinity is no sink. */
INLINE float sink_of(const Epilogue *epilogue, int head) {
    return has_sink(epilogue) ? number_of_head(&epilogue->sinks, 0, head) : -INFINITY;
}

/* A problem has those only beside its LSE. */
INLINE bool has_remainders(const Epilogue *epilogue) {
    return epilogue->lse_remainder.data || epilogue->out_remainder.data;
}

/* For an epilogue that has one. */
INLINE void write_lse(const Epilogue *epilogue, Place query, Lse lse, bool may_have_remainder) {
    *(float *)view_place(&epilogue->lse, query) = lse.value;
    if (may_have_remainder && epilogue->lse_remainder.data)
        *(float *)view_place(&epilogue->lse_remainder, query) = lse.remainder;
}

/* A NaN among the scores shows only in the sum of their weights. */
INLINE void write_row_max(const Epilogue *epilogue, Place query, float row_max, float row_sum) {
    *(float *)view_place(&epilogue->row_max, query) = row_sum == row_sum ? row_max : row_sum;
}

/* The remainders of four elements of the output, in one word. */
INLINE uint32_t pack_remainders(float a, float b, float c, float d) {
    const float four[] = {a, b, c, d};
    uint32_t each[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
        each[i] = remainder_of(__float_as_uint(four[i]), DTYPE_IS_FP16);
    return __byte_perm(__byte_perm(each[0], each[1], 0x40), __byte_perm(each[2], each[3], 0x40),
                       0x5410);
}

/* A lane has two bytes of each of four pieces. Its quad trades those, until lane i has piece i. */
INLINE uint2 transpose_in_quad(uint32_t first_two, uint32_t last_two) {
    bool is_upper = lane_index() & 2, is_odd = lane_index() & 1;
    uint32_t traded = __shfl_xor_sync(ALL_LANES, is_upper ? first_two : last_two, 2);
    uint32_t low = is_upper ? traded : first_two, high = is_upper ? last_two : traded;
    uint32_t kept = __byte_perm(low, high, is_odd ? 0x7632 : 0x5410);
    traded = __shfl_xor_sync(ALL_LANES, __byte_perm(low, high, is_odd ? 0x5410 : 0x7632), 1);
    return make_uint2(__byte_perm(kept, traded, is_odd ? 0x1054 : 0x5410),
                      __byte_perm(kept, traded, is_odd ? 0x3276 : 0x7632));
}

/* For one side of sums [16, width], which are a query's output from column `first` on once they are
 * multiplied by `factor`. Only so many `columns` of them exist. */
INLINE void write_out_remainder(const Epilogue *epilogue, Place query, int first, int columns,
                                const float *sums, int width, int side, float factor) {
    if (DTYPE_IS_FP32 || !epilogue->out_remainder.data)
        return;
    int own = lane_index() % 4 * PIECE_COLUMNS;
    char *row = view_place(&epilogue->out_remainder, query) + first + own;
    UNROLLED_FOR (int column = 0; column < width; column += 4 * PIECE_COLUMNS) {
        uint32_t words[2];
        UNROLLED_FOR (int word = 0; word < 2; word++) {
            const float *x = sums + column / 2 + 8 * word + 2 * side;
            words[word] =
                pack_remainders(x[0] * factor, x[1] * factor, x[4] * factor, x[5] * factor);
        }
        uint2 piece = transpose_in_quad(words[0], words[1]);
        if (column < columns - own)
            *(uint2 *)(row + column) = piece;
    }
}

#endif
