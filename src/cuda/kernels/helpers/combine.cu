/* Combines the partial results of split-KV. Each of a tile's partials has a warp or a few
 * here, and those share out the tile's elements. So all have the same to read, whether one tile was
 * split a hundred ways or a hundred were split in two. */
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/partials.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/warp.cuh"

#include <math.h>

/* Four columns of a row, summed with weights that are taken against `largest`. */
typedef struct Total {
    float largest, weight, columns[4];
} Total;

INLINE float share_of(float score, float largest) {
    return fast_exp2(score == largest ? 0 : (score - largest) * (float)M_LOG2E);
}

INLINE void raise_to(Total *total, float largest) {
    float share = share_of(total->largest, largest);
    total->largest = largest;
    total->weight *= share;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        total->columns[i] *= share;
}

/* Every `step`-th of a tile's partials, from `index` on. Its first is in `slot`. */
INLINE Total add_up(const CombineParams *outputs, uint32_t slot, int index, int step, int count,
                    int row, int column) {
    enum { AT_ONCE = 6 }; /* loads in flight */
    const Partials *partials = &outputs->partials;
    uint32_t in_slot = outputs->partials_in_slot;
    uint32_t stride = offset_of_partial(partials, in_slot * outputs->team, 0);
    uint32_t continued = offset_of_partial(partials, in_slot * slot, row);
    uint32_t begun = offset_of_partial(partials, in_slot * (slot + 1) - 1, row);
    Total total = {-INFINITY};
    ROLLED_FOR (; index < count; index += AT_ONCE * step) {
        float2 weighed[AT_ONCE];
        float4 four[AT_ONCE];
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
            int own = index + i * step;
            const float *from =
                partials->rows + (i == 0 && own == 0 ? begun : continued + own * stride);
            four[i] = own < count ? *(const float4 *)(from + PREFACE + column) : float4{};
            weighed[i] = own < count ? *(const float2 *)from : float2{-INFINITY};
        }
        float largest = total.largest;
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            largest = fmaxf(largest, weighed[i].x);
        raise_to(&total, largest);
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
            float share = share_of(weighed[i].x, largest),
                  terms[] = {four[i].x, four[i].y, four[i].z, four[i].w};
            total.weight = fmaf(weighed[i].y, share, total.weight);
            UNROLLED_FOR (int j = 0; j < 4; j++)
                total.columns[j] = fmaf(terms[j], share, total.columns[j]);
        }
    }
    return total;
}

/* Among so many neighbouring lanes. */
INLINE void add_lanes(Total *total, uint32_t lanes) {
    float largest = total->largest;
    ROLLED_FOR (uint32_t distance = 1; distance < lanes; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    raise_to(total, largest);
    ROLLED_FOR (uint32_t distance = 1; distance < lanes; distance *= 2) {
        total->weight += __shfl_xor_sync(ALL_LANES, total->weight, distance);
        UNROLLED_FOR (int i = 0; i < 4; i++)
            total->columns[i] += __shfl_xor_sync(ALL_LANES, total->columns[i], distance);
    }
}

INLINE void write_total(const CombineParams *outputs, const PackedTile *tile, Query query,
                        int column, Total total, float value_scale) {
    char *row = row_of_query(&outputs->out.view, tile, query);
    const Epilogue *epilogue = &outputs->epilogue;
    if (epilogue->row_max.data && column == 0)
        write_row_max(epilogue, place_of_query(tile, query), total.largest, total.weight);
    if (has_sink(epilogue)) {
        float sink = sink_of(epilogue, tile->head + query.head);
        raise_to(&total, fmaxf(total.largest, sink));
        total.weight += sink == -INFINITY ? 0 : share_of(sink, total.largest);
    }
    float factor = total.weight == 0 ? 0 : fast_reciprocal(total.weight) * value_scale,
          *sums = total.columns;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        sums[i] *= factor;
    if (DTYPE_IS_FP32 || outputs->out.dtype == IS_F32)
        ((float4 *)row)[column / 4] = make_float4(sums[0], sums[1], sums[2], sums[3]);
    else
        ((uint2 *)row)[column / 4] =
            make_uint2(pack_mean(sums[0], sums[1]), pack_mean(sums[2], sums[3]));
    if (!epilogue->lse.data)
        return;
    float log_sum = __logf(total.weight);
    if (column == 0)
        write_lse(epilogue, place_of_query(tile, query),
                  lse_of(total.largest + log_sum, total.largest, log_sum), true);
    if (epilogue->out_remainder.data)
        ((uint32_t *)row_of_query(&epilogue->out_remainder, tile, query))[column / 4] =
            pack_remainders(sums[0], sums[1], sums[2], sums[3]);
}

/* This warp's part of the tile that `slot` has a partial of. Rows are a power of two
 * long. */
INLINE void combine(const CombineParams *outputs, uint32_t slot, uint32_t combiner,
                    const Heading *own) {
    uint32_t row_log2 = __ffs(outputs->partials.dim / 4) - 1;
    uint32_t all = own->tile.tokens * outputs->partials.heads_in_tile << row_log2;
    uint32_t share = CEIL_DIV(all, own->count << outputs->combiners_log2);
    uint32_t begin = ((own->index << outputs->combiners_log2) + combiner) * share,
             end = min(all, begin + share);
    uint32_t lanes_log2 = max(__clz(share - 1) - 27, 0),
             lanes = 1 << lanes_log2; /* to four columns */
    ROLLED_FOR (uint32_t first = begin; first < end; first += 32 >> lanes_log2) {
        uint32_t four = first + (lane_index() >> lanes_log2), row = four >> row_log2;
        uint32_t column = 4 * (four - (row << row_log2)), member = lane_index() & (lanes - 1);
        Query query = query_of_row(&outputs->partials, &own->tile, row);
        bool exists = four < end && query.exists && column < outputs->padded_dim;
        Total total = add_up(outputs, slot - own->index * outputs->team, member, lanes,
                             exists ? own->count : 0, row, column);
        add_lanes(&total, lanes);
        if (exists && member == 0)
            write_total(outputs, &own->tile, query, column, total, own->value_scale);
    }
}

extern "C" __global__ void __maxnreg__(64) KERNEL(const __grid_constant__ CombineParams outputs) {
    uint32_t warp = uniform((blockIdx.x * COMBINE_THREADS + threadIdx.x) / 32),
             slot = warp >> outputs.combiners_log2;
    let_next_kernel_start();
    await_previous_kernel();
    if (slot >= outputs.slots)
        return;
    const Heading *own = &outputs.partials.headings[outputs.partials_in_slot * slot];
    bool has_second = outputs.partials_in_slot > 1 && own[1].count > 0;
    for (uint32_t left = uniform((own[0].count > 0) | has_second << 1); left; left &= left - 1)
        combine(&outputs, slot, warp - (slot << outputs.combiners_log2), &own[__ffs(left) - 1]);
}
