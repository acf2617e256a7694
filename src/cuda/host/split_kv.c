#include "cuda/host/split_kv.h"

#include "cuda/host/launch.h"

#define COMBINED_AT_ONCE 512 /* floats, by one warp */

Partials cattn_take_partials(Arena *arena, const Variant *variant, int64_t count,
                             int32_t heads_in_tile, int32_t rows_in_tile) {
    Partials partials = {.heads_in_tile = heads_in_tile, .rows_in_tile = rows_in_tile, .dim = 64};
    while (partials.dim < variant->value_dim)
        partials.dim *= 2;
    partials.headings = take(arena, count * (int64_t)sizeof(Heading));
    partials.rows =
        take(arena, count * rows_in_tile * (PREFACE + partials.dim) * (int64_t)sizeof(float));
    return partials;
}

FixedPartials cattn_take_fixed_partials(Arena *arena, const Variant *variant, int64_t count) {
    FixedPartials partials = {0};
    partials.arrivals = take(arena, count * WARPS_IN_SLOT * (int64_t)sizeof(uint32_t));
    partials.states =
        take(arena, count * ASIDE_FLOATS(GROUP_ROWS, variant->value_dim) * (int64_t)sizeof(float));
    return partials;
}

cattn_status cattn_launch_combine(const Variant *variant, CombineParams params, int32_t rows,
                                  int32_t warps, const Gpu *gpu, CUstream stream) {
    while (COMBINED_AT_ONCE << params.combiners_log2 < rows * params.partials.dim &&
           2 * params.slots << params.combiners_log2 <= warps * gpu->multiprocessors)
        params.combiners_log2++;
    int32_t blocks = CEIL_DIV(params.slots << params.combiners_log2, COMBINE_THREADS / 32);
    return cattn_launch(helper_for(COMBINE, variant->dtype), gpu, stream, blocks, &params);
}
