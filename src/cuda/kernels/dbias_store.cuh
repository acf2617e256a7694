/* A finished tile of dbias leaves by way of shared memory, which lets a warp write neighbouring
 * keys. */
#ifndef CATTN_CUDA_KERNELS_DBIAS_STORE_CUH
#define CATTN_CUDA_KERNELS_DBIAS_STORE_CUH

#include "cuda/kernels/dbias.cuh"
#include "cuda/ptx/barrier.cuh"

typedef float Staging[DBIAS_TILE][DBIAS_TILE];

INLINE void await_both_groups(void) {
    named_barrier_wait(1, GROUPS * GROUP_THREADS);
}

/* The swizzle spreads a warp's stores over the banks. */
INLINE float *sum_at(Staging staging, int row, int column) {
    return &staging[row][column ^ row % 4 * 8];
}

/* Adds up each of the tile's columns into the first row, or each row into the first column. */
INLINE void fold(Staging staging, int thread, bool columns) {
    if (thread < DBIAS_TILE) {
        float sum = 0;
        for (int i = 0; i < DBIAS_TILE; i++)
            sum += columns ? *sum_at(staging, i, thread) : *sum_at(staging, thread, i);
        *(columns ? sum_at(staging, 0, thread) : sum_at(staging, thread, 0)) = sum;
    }
    await_both_groups();
}

/* `dtype` is that of dbias, given apart so that the caller can make it a constant. */
INLINE void store_column(char *to, int64_t row_stride, int32_t dtype, Staging staging,
                         int first_row, int rows, int column) {
    const Elements dbias = {{}, dtype};
#pragma unroll 16
    for (int row = first_row; row < rows; row += GROUPS, to += GROUPS * row_stride)
        write_element(&dbias, to, 0, *sum_at(staging, row, column));
}

/* To the tile at the block info's site and column. */
INLINE void store_sums(const DbiasParams *params, const BlockInfo *info, const float *sums,
                       Staging staging, int row_of_warp) {
    int thread = row_of_warp / 16 * 32 + lane_index();
    await_both_groups();
    UNROLLED_FOR (int i = 0; i < FLOATS; i += 2)
        *(float2 *)(sum_at(staging, row_of_warp + row_of_side(0),
                           lane_column() + column_of(i) % 32) +
                    8 * side_of(i) * DBIAS_TILE + column_of(i) / 32 * 32) =
            make_float2(sums[i], sums[i + 1]);
    await_both_groups();
    if (is_broadcast(params, QUERY_AXIS))
        fold(staging, thread, true);
    if (is_broadcast(params, KEY_AXIS))
        fold(staging, thread, false);

    const View *dbias = &params->dbias.view;
    const Site *site = &info->site;
    int column = thread % DBIAS_TILE, key = info->column + column;
    int rows = key < params->shape[KEY_AXIS]
                   ? min32(params->shape[QUERY_AXIS] - site->row, DBIAS_TILE)
                   : 0;
    int row = thread / DBIAS_TILE;
    char *to =
        view_row(dbias, site->sequence, site->row + row, site->head) + key * dbias->dim_stride;
    if (params->dbias.dtype == IS_F32)
        store_column(to, dbias->token_stride, IS_F32, staging, row, rows, column);
    else if (params->dbias.dtype == IS_F16)
        store_column(to, dbias->token_stride, IS_F16, staging, row, rows, column);
    else
        store_column(to, dbias->token_stride, IS_BF16, staging, row, rows, column);
}

#endif
