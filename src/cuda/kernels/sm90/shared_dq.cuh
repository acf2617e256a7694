/* dQ in a kernel whose rows are keys, which saves computing the weights a second time.
 *
 * dQ sums over the keys of all groups, so the groups pool their dscores in shared memory. A block's
 * dQ is cut into squares of 64 queries by 64 columns, one for each group, which adds it to dq_sums.
 * It does so a block late, when the ping-pong has made sure that all dscores are there.
 */
#ifndef CATTN_CUDA_KERNELS_SM90_SHARED_DQ_CUH
#define CATTN_CUDA_KERNELS_SM90_SHARED_DQ_CUH

#include "cuda/kernels/sm90/consumer.cuh"

#define SQUARES_ACROSS (QK_DIM / 64)
#define SQUARE_FLOATS 32 /* of a thread */

/* Where a block has one square, both groups compute it, and each adds half of its rows. */
#define SQUARES (QK_DIM * TILE_COLUMNS / (64 * 64))
static_assert(!SHARES_DSCORES || (GROUPS == 2 && SQUARES <= 2), "each group must have one square");

INLINE int first_query_of_square(const Consumer *c) {
    return SQUARES == 1 ? 0 : c->group / SQUARES_ACROSS * 64;
}

#define ADDS_ITS_ROWS(c) (SQUARES > 1 || (c)->row / 32 == (c)->group)

INLINE void await_all_groups(void) {
    named_barrier_wait(1 + GROUPS, GROUPS * GROUP_THREADS);
}

/* The exchange holds the dscores of two blocks, each [keys, queries], and then the squares. */
INLINE uint32_t pool_of(const Consumer *c, uint32_t step) {
    return shared_address(c->shared->exchange) + step % 2 * POOL_BYTES;
}

/* While the group holds the ping-pong barrier. The others see them after a proxy fence and its next
 * pass. */
INLINE void pool_dscores(const Consumer *c, const uint32_t *packed) {
    uint32_t pool = pool_of(c, c->step);
    UNROLLED_FOR (int query = 0; query < TILE_COLUMNS; query += 16)
        store_matrix(pool + matrix_offset(TILE_ROWS, row_in_tile(c), query), packed + query / 4);
}

/* Starts square [64, 64] = dscores^T K, for the block before c->step. If there was none, the
 * product of whatever the pool holds is simply not added: that spares the loop a branch. */
INLINE void start_square(const Consumer *c, float *square) {
    uint32_t pool = pool_of(c, c->step - 1);
    uint32_t group_bytes = sizeof c->shared->resident[0];
    uint32_t dscores = wgmma_descriptor(pool + TILE_BYTES(TILE_ROWS, first_query_of_square(c)), 16);
    uint32_t keys = wgmma_descriptor(resident_rows(c) - c->group * group_bytes +
                                         TILE_BYTES(GROUP_ROWS, c->group % SQUARES_ACROSS * 64),
                                     16);
    wgmma_fence();
    UNROLLED_FOR (int key = 0; key < TILE_ROWS; key += 16) {
        uint32_t b =
            wgmma_advance(keys, key / GROUP_ROWS * group_bytes + key % GROUP_ROWS * BOX_ROW_BYTES);
        WGMMA_FROM_SHARED(64, square, wgmma_advance(dscores, key * BOX_ROW_BYTES), b, 1, key > 0);
    }
    wgmma_commit();
}

INLINE char *own_square_rows(const Consumer *c) {
    int row = row_in_tile(c);
    return c->shared->exchange + (2 * POOL_BYTES + row * PANEL_ROW_BYTES);
}

/* Puts the warp's rows of a finished square where TMA can take them from. Its block
 * starts at `query`. */
INLINE void stage_square(const Consumer *c, float *square, int query) {
    uint32_t token = c->task->first_token + query + row_of_side(0);
    char *own =
        own_square_rows(c) + row_of_side(0) * PANEL_ROW_BYTES + lane_column() * sizeof(float);
    tma_await_stores();
    __syncwarp();
    pin_floats(square, SQUARE_FLOATS);
    if (!ADDS_ITS_ROWS(c))
        return;
    UNROLLED_FOR (int i = 0; i < SQUARE_FLOATS; i += 2)
        *(float2 *)(own + 8 * side_of(i) * PANEL_ROW_BYTES + i / 16 * 128 +
                    swizzled_offset(i / 4 % 4, token)) = make_float2(square[i], square[i + 1]);
}

/* Adds those rows to dQ, up to the sequence's end. Its fence also serves the pooled dscores. */
INLINE void add_square(const Consumer *c, int query, bool exists) {
    const View *sums = &c->params->attention.backward.dq_sums;
    query += first_query_of_square(c) + c->row;
    char *to = c->task->dq_sums + c->repeat * sums->head_stride +
               c->group % SQUARES_ACROSS * sums->dim_stride + (int64_t)query * PANEL_ROW_BYTES;
    int rows = ADDS_ITS_ROWS(c) && exists ? clamp32(c->task->grid.columns - query, 0, 16) : 0;
    fence_async_proxy();
    __syncwarp();
    tma_add_floats(to, shared_address(own_square_rows(c)), rows * PANEL_ROW_BYTES);
}

/* The last block has no next one to wait for. */
INLINE void finish_dq(const Consumer *c, float *square) {
    await_all_groups();
    start_square(c, square);
    await_products(0);
    stage_square(c, square, c->column);
    add_square(c, c->column, true);
    await_all_groups(); /* no group may replace its keys while another reads them */
    tma_await_stores();
}

#endif
