/* Latent attention (MLA) on Hopper, where many query heads share one row of keys, whose first
 * columns are also the values. That is enough arithmetic for each byte to need wgmma.
 *
 * The sums of 64 rows fill the registers of two warpgroups, each with half of the columns. The
 * first finds the weights. Each of its threads hands them to its twin in the second, which has time
 * left to load the keys. decode/task.cuh has the frame around them. */
#undef PART
#define PART FORWARD
#define IS_DECODE 1
#define PARTNERS 2

#include "cuda/kernels/decode/task.cuh"
#include "cuda/kernels/load/loose_rows.cuh"
#include "cuda/kernels/load/page_boxes.cuh"
#include "cuda/kernels/sm90/ring.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"

static_assert(TILE_ROWS == GROUP_ROWS && OWN_VALUES == 256, "not provided for");
#define STAGES 2

typedef struct Shared {
    char queries[TILE_BYTES(TILE_ROWS, QK_DIM)];
    char keys[STAGES][TILE_BYTES(TILE_COLUMNS, QK_DIM)];
    uint4 weights[WEIGHT_WORDS / 4][GROUP_THREADS];
    float4 softmax[GROUP_THREADS]; /* row_max and row_sum */
    Mbarriers mbarriers[STAGES];
    Mbarriers handover[1]; /* of the weights and the softmax */
} Shared;

static_assert(sizeof(Shared) <= SM90_SHARED_BYTES, "the tiles do not fit");
extern __shared__ __align__(1024) Shared shared[];

enum { QUERIES_LANDED = 1 }; /* a named barrier */

INLINE int first_column(const DecodeParams *params, Span keys, Range seen) {
    return seen.begin - rows_before(&params->cache.pages, params->box_rows, keys, seen);
}

INLINE bool has_loose_rows(const DecodeParams *params) {
    return params->box_rows == LOOSE_ROWS;
}

INLINE uint32_t keys_address(uint32_t step) {
    return shared_address(shared->keys[step % STAGES]);
}

/* ---- The first warpgroup --------------------------------------------------------------------- */

INLINE void load_queries(const Task *t, const Row rows[2]) {
    int own_column = lane_index() % 4 * PIECE_COLUMNS, dim = t->params->input_dims[0];
    UNROLLED_FOR (int side = 0; side < 2; side++) {
        const char *row = row_of_query(&t->params->q, &t->tile, rows[side].query);
        UNROLLED_FOR (int column = 0; column < QK_DIM; column += 4 * PIECE_COLUMNS)
            copy_piece_async(shared_address(shared->queries) +
                                 element_offset(TILE_ROWS, t->row + 8 * side, column,
                                                row_of_side(0), own_column),
                             row + (column + own_column) * ELEMENT_BYTES,
                             rows[side].query.exists && column < dim - own_column);
    }
    await_own_copies();
    fence_async_proxy();
    named_barrier_wait(QUERIES_LANDED, GROUP_THREADS);
}

INLINE void find_scores(const Task *t, float *scores, int column) {
    /* As in resident_rows, the second term is a 0 that ptxas cannot see. */
    uint32_t queries = wgmma_descriptor(
        shared_address(shared->queries) + ((column + LARGEST_PAGE_BOX) >> 31 << 4), 16);
    uint32_t keys = wgmma_descriptor(keys_address(t->step), 16);
    forget_floats(scores, TILE_COLUMNS / 2);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < QK_DIM; k += 16)
        WGMMA_FROM_SHARED(TILE_COLUMNS, scores, wgmma_advance(queries, column_offset(TILE_ROWS, k)),
                          wgmma_advance(keys, column_offset(TILE_COLUMNS, k)), 0, k > 0);
    wgmma_commit();
    await_products(0);
    pin_floats(scores, TILE_COLUMNS / 2);
}

INLINE void offer_weights(uint32_t step, const uint32_t *weights, const Softmax *softmax) {
    await_free(RING(shared->handover), step);
    UNROLLED_FOR (int i = 0; i < WEIGHT_WORDS; i += 4)
        shared->weights[i / 4][threadIdx.x] =
            make_uint4(weights[i], weights[i + 1], weights[i + 2], weights[i + 3]);
    shared->softmax[threadIdx.x] = make_float4(softmax->row_max[0], softmax->row_max[1],
                                               softmax->row_sum[0], softmax->row_sum[1]);
    __syncwarp();
    barrier_arrive_if(full_barrier(RING(shared->handover), step), arrives_for_warp());
}

/* ---- The second ------------------------------------------------------------------------------ */

/* The four warps share a block's page boxes. Of loose rows, each takes 16. */
INLINE int own_page_box(const Task *t) {
    return lane_index() * 4 + t->row / 16;
}

INLINE PageBox look_up_keys(const Task *t, int column) {
    Range wanted = {t->stretch.seen.begin, min32(column + TILE_COLUMNS, t->split.keys.end)};
    if (has_loose_rows(t->params))
        return PageBox{find_loose_row(&t->params->cache.pages, t->stretch.sequence, t->stretch.keys,
                                      column + t->row + lane_index() % 16, wanted)};
    return find_page_box(&t->params->cache.pages, t->params->box_rows, own_page_box(t),
                         t->stretch.sequence, t->stretch.keys, column, wanted);
}

INLINE void load_keys(const Task *t, PageBox page_box, int column, uint32_t step) {
    const DecodeParams *params = t->params;
    if (column >= t->split.keys.end)
        return;
    await_free(RING(shared->mbarriers), step);
    if (has_loose_rows(params)) {
        load_loose_rows(keys_address(step), t->row, 16, QK_DIM, &params->streamed[0],
                        &params->cache.pages, page_box.slot, t->kv_head, params->input_dims[0]);
        return announce_copies(full_barrier(RING(shared->mbarriers), step));
    }
    load_page_boxes(keys_address(step), QK_DIM, &t->maps->keys, &t->maps->late_keys,
                    &params->cache.pages, page_box, params->box_rows, t->kv_head, QK_DIM,
                    full_barrier(RING(shared->mbarriers), step));
}

/* Shrinks the sums as the first warpgroup has shrunk its own. */
INLINE void take_weights(uint32_t step, uint32_t *weights, Softmax *softmax, float scale_log2,
                         float *sums) {
    int twin = threadIdx.x - GROUP_THREADS;
    await_full(RING(shared->handover), step);
    UNROLLED_FOR (int i = 0; i < WEIGHT_WORDS; i += 4) {
        uint4 four = shared->weights[i / 4][twin];
        weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z,
        weights[i + 3] = four.w;
    }
    float4 now = shared->softmax[twin];
    __syncwarp();
    release_as_warp(RING(shared->handover), step);
    const float shrink[2] = {shrink_factor(softmax->row_max[0], now.x, scale_log2),
                             shrink_factor(softmax->row_max[1], now.y, scale_log2)};
    shrink_output(sums, shrink);
    softmax->row_max[0] = now.x, softmax->row_max[1] = now.y;
    softmax->row_sum[0] = now.z, softmax->row_sum[1] = now.w;
}

/* ---- Both ------------------------------------------------------------------------------------ */

INLINE void add_values(const Task *t, float *sums, uint32_t *weights) {
    uint32_t own = keys_address(t->step) + t->partner * TILE_BYTES(TILE_COLUMNS, OWN_VALUES);
    uint32_t values = wgmma_descriptor(own, TILE_COLUMNS * BOX_ROW_BYTES);
    pin_floats(sums, SUMS);
    pin_pairs(weights, WEIGHT_WORDS);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < TILE_COLUMNS; k += 16)
        WGMMA_FROM_REGISTERS(256, sums, weights + k / 4, wgmma_advance(values, k * BOX_ROW_BYTES),
                             1, true);
    wgmma_commit();
    await_products(0);
    pin_floats(sums, SUMS);
}

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void attend(Task *t) {
    const Range keys = {uniform(t->split.keys.begin), uniform(t->split.keys.end)},
                plain = plain_keys(t);
    const Row rows[2] = {find_row(t, 0), find_row(t, 1)};
    const float scale_log2 = t->params->scale_log2;
    const bool is_first = t->partner == 0;
    if (is_first)
        load_queries(t, rows);
    ROLLED_FOR (int stage = 0; stage < STAGES && !is_first; stage++) {
        int column = keys.begin + stage * TILE_COLUMNS;
        load_keys(t, look_up_keys(t, column), column, t->step + stage);
    }
    Sums sums = start_sums(t);
    for (int column = keys.begin; column < keys.end; column += TILE_COLUMNS, t->step++) {
        int ahead = column + STAGES * TILE_COLUMNS;
        PageBox page_box = is_first ? PageBox{} : look_up_keys(t, ahead);
        uint32_t weights[WEIGHT_WORDS];
        make_room(t, &sums, column);
        await_full(RING(shared->mbarriers), t->step);
        if (has_loose_rows(t->params))
            fence_async_proxy();
        if (is_first) {
            float scores[TILE_COLUMNS / 2];
            find_scores(t, scores, column);
            if (reaches_outside(plain, column))
                modify_and_mask(t, rows, scores, column);
            softmax_step(&sums.softmax, scores, has(&t->params->modifiers, HAS_ROW_MAX), scale_log2,
                         weights, sums.values);
            offer_weights(t->step, weights, &sums.softmax);
        } else {
            take_weights(t->step, weights, &sums.softmax, scale_log2, sums.values);
        }
        add_values(t, sums.values, weights);
        release_as_warp(RING(shared->mbarriers), t->step);
        if (!is_first)
            load_keys(t, page_box, ahead, t->step + STAGES);
    }
    write_results(t, rows, &sums, 1);
}

extern "C" __global__ void __launch_bounds__(SM90_DECODE_THREADS, 1)
    KERNEL(const __grid_constant__ Sm90DecodeParams params) {
    if (threadIdx.x == 0) {
        ring_init(RING(shared->mbarriers), has_loose_rows(&params.common) ? GROUP_THREADS : 4,
                  SM90_DECODE_THREADS / 32 * WARP_ARRIVALS);
        ring_init(RING(shared->handover), GROUP_ARRIVALS, GROUP_ARRIVALS);
        fence_async_proxy();
        tma_prefetch_map(&params.maps.keys);
    }
    __syncthreads();
    int warp = uniform(threadIdx.x / 32);
    Task task = {&params.common, warp / 4, warp % 4 * 16, &params.maps};
    work_through_segment(&task, shared->queries);
}
