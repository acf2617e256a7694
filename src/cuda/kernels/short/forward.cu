/* The forward pass for short sequences. A warp has 16 queries of one head, and short/team.cuh has
 * the frame around it. */
#undef PART
#define PART FORWARD
#define IS_SHORT 1

#include "cuda/kernels/results.cuh"
#include "cuda/kernels/short/team.cuh"

/* The algorithm: for each block of keys, scores, modify, mask, online softmax, accumulate. */
INLINE void sum_up(const Team *t, Softmax *softmax, float *sums) {
    const AttentionParams *params = &t->params->attention;
    const Modifiers *modifiers = &t->params->modifiers;
    BlockInfo info = start_info(t, t->head);
    const TileKeys seen = keys_of_strip(t, &info);
    ROLLED_FOR (info.column = seen.some.begin & -TILE_COLUMNS; info.column < seen.some.end;
                info.column += TILE_COLUMNS) {
        float scores[TILE_COLUMNS / 2];
        uint32_t weights[WEIGHT_WORDS];
        find_dots(t, scores, SHORT_Q, SHORT_K, info.column);
        score_mod(scores, block_of(t, &info), Gradient{});
        apply_sign(scores, params->sign);
        mask(t, &info, reaches_outside(seen.all, info.column), scores, -INFINITY);
        softmax_step(softmax, scores, true, params->scale_log2, weights, sums);
        if (has(modifiers, HAS_DROPOUT))
            drop_weights(weights, modifiers, &info, 0);
        UNROLLED_FOR (int key = 0; key < TILE_COLUMNS; key += 16) {
            const Operand left = weights_as_left(weights + key / 4);
            if (info.column + key < t->keys.length)
                add_product(sums, &left, input_at(t, SHORT_V, info.column + key, 0), VALUE_DIM);
        }
    }
}

INLINE void attend(const Team *t) {
    const AttentionParams *params = &t->params->attention;
    int kv_head = (uint32_t)t->head / params->schedule.sharers;
    load_strip(t, SHORT_Q, t->head);
    load_strip(t, SHORT_K, kv_head);
    load_strip(t, SHORT_V, kv_head);
    await_loads();
    float sums[SUMS] = {}, normalizer[2];
    Softmax softmax = softmax_start();
    if (has_strip(t, t->queries))
        sum_up(t, &softmax, sums);
    __syncthreads();
    if (!has_strip(t, t->queries))
        return;
    const Finished own = {
        {own_place(t, t->queries, t->head, 0), own_place(t, t->queries, t->head, 1)},
        sums,
        0,
        params->input_dims[1],
        dropout_factor(&t->params->modifiers)};
    finish_rows(&params->epilogue, &softmax, params->scale, &own, false, normalizer);
    write_strip(t, 0, own.dim, t->queries, t->head, 0, sums, VALUE_DIM, normalizer);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(const __grid_constant__ ShortParams params) {
    work_through_tasks(&params);
}
