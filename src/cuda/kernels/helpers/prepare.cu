/* Runs before the backward's attention kernels. It leaves each query's row statistics, so that
 * weight = exp2(q.k * scale_log2 - lse_log2) and dscore = weight * (dout.v - delta). In fp16 it
 * also leaves the norms of dout and V, for dscore_scale.cu. */
#define PART BACKWARD_DKV /* out takes the place of V, on the left */

#include "base/remainders.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/row_stats.cuh"
#include "cuda/kernels/sm80/multiply.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

#define LANES PREPARE_LANES
#define MOST_SHARES 8

INLINE float sum_of_lanes(float x) {
    UNROLLED_FOR (int distance = 1; distance < LANES; distance *= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

INLINE float unrounded(float out, uint32_t remainder) {
    return __uint_as_float(with_remainder(__float_as_uint(out), remainder, DTYPE_IS_FP16));
}

/* Of one query's out and dout, whose rows are padded to whole pieces with zeros. */
typedef struct Pieces {
    uint4 out, dout;
    uint2 remainders;
} Pieces;

/* A query's out.dout, and in fp16 its dout.dout. */
typedef struct Dots {
    float with_out, with_itself;
} Dots;

INLINE void add_product(Dots *dots, float dout, float out) {
    dots->with_out = fmaf(dout, out, dots->with_out);
    if (DTYPE_IS_FP16)
        dots->with_itself = fmaf(dout, dout, dots->with_itself);
}

INLINE void add_products(Dots *dots, Pieces pieces, bool has_remainders) {
    const uint32_t outs[] = {pieces.out.x, pieces.out.y, pieces.out.z, pieces.out.w};
    const uint32_t douts[] = {pieces.dout.x, pieces.dout.y, pieces.dout.z, pieces.dout.w};
    UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS / 2; i++) {
        float2 out = unpack_pair(outs[i]), dout = unpack_pair(douts[i]);
        uint32_t remainders = (i < 2 ? pieces.remainders.x : pieces.remainders.y) >> i % 2 * 16;
        if (has_remainders)
            out = make_float2(unrounded(out.x, remainders), unrounded(out.y, remainders >> 8));
        add_product(dots, dout.x, out.x);
        add_product(dots, dout.y, out.y);
    }
}

/* This lane's share of them. It asks for two pieces before it waits for either, and a query's
 * lanes together ask for whole cache lines. */
INLINE Dots dots_of_halves(const PrepareParams *params, Place query, bool has_remainders) {
    enum { IN_FLIGHT = 2 };
    const uint4 *out = (const uint4 *)view_place(&params->out, query);
    const uint4 *dout = (const uint4 *)view_place(&params->dout, query);
    const uint2 *remainders = (const uint2 *)view_place(&params->out_remainder, query);
    const int count = CEIL_DIV(params->extent.dim, PIECE_COLUMNS);
    Dots dots = {};
    ROLLED_FOR (int first = threadIdx.x % LANES * IN_FLIGHT; first < count;
                first += IN_FLIGHT * LANES) {
        Pieces pieces[IN_FLIGHT] = {};
        UNROLLED_FOR (int i = 0, at = first; i < IN_FLIGHT; i++, at++)
            if (at < count)
                pieces[i] = Pieces{out[at], dout[at], has_remainders ? remainders[at] : uint2{}};
        UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++)
            add_products(&dots, pieces[i], has_remainders);
    }
    return dots;
}

/* The same with an out in fp32. */
INLINE Dots dots_of_mixed(const PrepareParams *params, Place query) {
    const Elements outs = {params->out, IS_F32, true};
    const Elements douts = {params->dout, DTYPE_IS_FP16 ? IS_F16 : IS_BF16, true};
    Dots dots = {};
    for (int column = threadIdx.x % LANES * PIECE_COLUMNS; column < params->extent.dim;
         column += LANES * PIECE_COLUMNS) {
        float out[PIECE_COLUMNS], dout[PIECE_COLUMNS];
        read_elements(&outs, view_place(&params->out, query), column, PIECE_COLUMNS, out);
        read_elements(&douts, view_place(&params->dout, query), column, PIECE_COLUMNS, dout);
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            add_product(&dots, dout[i], out[i]);
    }
    return dots;
}

/* Looking at the LSE first delays the loads, which pays only in a padded batch. */
INLINE Dots dots_of_query(const PrepareParams *params, Place query, float lse) {
    Dots own = params->has_padding && lse == -INFINITY ? Dots{}
               : params->out_dtype == IS_F32           ? dots_of_mixed(params, query)
               : params->out_remainder.data            ? dots_of_halves(params, query, true)
                                                       : dots_of_halves(params, query, false);
    return Dots{sum_of_lanes(own.with_out), DTYPE_IS_FP16 ? sum_of_lanes(own.with_itself) : 0};
}

INLINE float norm_of(const Elements *tensor, Place place, int dim) {
    float squares = 0;
    for (int column = threadIdx.x % LANES * PIECE_COLUMNS; column < dim;
         column += LANES * PIECE_COLUMNS) {
        float x[PIECE_COLUMNS];
        read_elements(tensor, view_place(&tensor->view, place), column, dim - column, x);
        UNROLLED_FOR (int i = 0; i < PIECE_COLUMNS; i++)
            squares = column + i < dim ? fmaf(x[i], x[i], squares) : squares;
    }
    return sqrtf(sum_of_lanes(squares));
}

/* The warp multiplies its eight outs by its eight douts, and each quad keeps its own of the
 * diagonal. */
INLINE float share_of_dot(const PrepareParams *params, const uint32_t *out, const uint32_t *dout,
                          int first) {
    int end = min32(first + params->share, params->extent.dim), own = lane_index() / 4;
    float dots[4] = {};
    for (int column = first; column < end; column += 16) {
        Operand left = {}, right[2];
        UNROLLED_FOR (int i = 0; i < 2 * HALVES; i++) {
            int at = column + 4 * i + lane_index() % 4;
            set_left(&left, i / 2, i % 2 * 2, at < end ? out[at] : 0);
            set_right(right, i / 2, i % 2, at < end ? dout[at] : 0, true);
        }
        multiply_add(dots, &left, right, 8);
    }
    return __shfl_sync(ALL_LANES, own % 2 ? dots[1] : dots[0], 4 * own + own / 2);
}

/* In fp32, with the very roundings of dout.v: by shares, which are added in pairs. Where a query's
 * output is one key's value, the two then cancel exactly, as they should. */
INLINE float dot_of_floats(const PrepareParams *params, Place query) {
    const char *out = view_place(&params->out, query), *dout = view_place(&params->dout, query);
    float dots[MOST_SHARES];
    UNROLLED_FOR (int i = 0; i < MOST_SHARES; i++)
        dots[i] =
            share_of_dot(params, (const uint32_t *)out, (const uint32_t *)dout, i * params->share);
    UNROLLED_FOR (int distance = 1; distance < MOST_SHARES; distance *= 2)
        UNROLLED_FOR (int i = 0; i < MOST_SHARES; i += 2 * distance)
            dots[i] += dots[i + distance];
    return dots[0];
}

/* A warp stays whole, so the last one may repeat the last row. */
INLINE bool warp_has_rows(const Extent *extent, int64_t row) {
    return row - lane_index() / LANES < extent->rows;
}

INLINE Place place_or_last(const Extent *extent, int64_t row) {
    return place_of_row(extent, min64(row, extent->rows - 1));
}

INLINE float optional_float(const View *view, Place query) {
    return view->data ? *(const float *)view_place(view, query) : 0;
}

/* A query that saw no key must give weights of 0, and its dout and dlse may be anything. */
INLINE void find_row_stats(const PrepareParams *params, int64_t row) {
    Place query = place_or_last(&params->extent, row);
    float lse = *(const float *)view_place(&params->lse, query);
    float dlse = optional_float(&params->dlse, query);
    Dots dots =
        DTYPE_IS_FP32 ? Dots{dot_of_floats(params, query)} : dots_of_query(params, query, lse);

    bool is_large = is_large_lse(lse) && params->has_inverse, saw_keys = lse != -INFINITY;
    const float stats[ROW_STATS] = {is_large   ? __uint_as_float(MARK_OF_LARGE_LSE)
                                    : saw_keys ? fmaf(lse, (float)M_LOG2E, 0)
                                               : INFINITY,
                                    saw_keys ? dots.with_out - dlse : 0,
                                    lse,
                                    is_large ? optional_float(&params->lse_remainder, query) : 0,
                                    1,
                                    saw_keys ? sqrtf(dots.with_itself) : 0};

    /* A query's lanes take turns to write. */
    int lane = threadIdx.x % LANES;
    if (is_large && lane < MOST_LAUNCHES && params->queues[lane])
        params->queues[lane]->large_lse = LARGE_LSE_SEEN;
    UNROLLED_FOR (int first = 0; first < ROW_STATS_OF(DTYPE_IS_FP16); first += LANES) {
        int which = first + lane;
        float own = stats[first];
        UNROLLED_FOR (int i = first + 1; i < first + LANES && i < ROW_STATS; i++)
            own = which == i ? stats[i] : own;
        bool is_needed = is_large || (which != LARGE_LSE && which != LSE_REMAINDER);
        if (row < params->extent.rows && which < ROW_STATS_OF(DTYPE_IS_FP16) && is_needed)
            *row_stat(&params->row_stats, query, which) = own;
    }
}

INLINE void find_value_norm(const PrepareParams *params, int64_t row) {
    Place key = place_or_last(&params->of_values, row);
    float norm = norm_of(&params->v, key, params->of_values.dim);
    if (row < params->of_values.rows && threadIdx.x % LANES == 0)
        *(float *)view_place(&params->value_norms, key) = norm;
}

extern "C" __global__ void __launch_bounds__(PREPARE_THREADS)
    KERNEL(const __grid_constant__ PrepareParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    if (blockIdx.x == 0 && threadIdx.x < MOST_LAUNCHES && params.queues[threadIdx.x])
        params.queues[threadIdx.x]->claimed = 0;

    int64_t thread = (int64_t)blockIdx.x * PREPARE_THREADS + threadIdx.x, row = thread / LANES;
    for (int64_t i = thread; i < params.sums_bytes / sizeof(float4);
         i += (int64_t)gridDim.x * PREPARE_THREADS)
        ((float4 *)params.sums)[i] = make_float4(0, 0, 0, 0);
    if (warp_has_rows(&params.extent, row))
        find_row_stats(&params, row);
    if (DTYPE_IS_FP16 && warp_has_rows(&params.of_values, row))
        find_value_norm(&params, row);
}
