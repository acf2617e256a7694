/* Joins the partial results of a decode kernel. Each of a tile's partials has a few thread blocks
 * here, and those share out the tile's elements. So all have the same to read, whether one tile was
 * split a hundred ways or a hundred were split in two. */
#include "cuda/kernels/decode_rows.cuh"
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/numbers.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

/* Four columns of a row, summed with weights that are taken against `largest`. */
typedef struct Total {
    float largest, weight, columns[4];
} Total;

INLINE Total join(Total a, Total b) {
    float largest = fmaxf(a.largest, b.largest);
    float of_a = a.largest == largest ? 1 : __expf(a.largest - largest);
    float of_b = b.largest == largest ? 1 : __expf(b.largest - largest);
    Total total = {largest, fmaf(a.weight, of_a, b.weight * of_b)};
    UNROLLED_FOR (int i = 0; i < 4; i++)
        total.columns[i] = fmaf(a.columns[i], of_a, b.columns[i] * of_b);
    return total;
}

INLINE Total of_other_lane(Total own, int distance) {
    Total other = {__shfl_xor_sync(ALL_LANES, own.largest, distance),
                   __shfl_xor_sync(ALL_LANES, own.weight, distance)};
    UNROLLED_FOR (int i = 0; i < 4; i++)
        other.columns[i] = __shfl_xor_sync(ALL_LANES, own.columns[i], distance);
    return other;
}

/* Every `step`-th of a tile's partials, from `index` on. Its first is that of thread block `block`.
 */
INLINE Total add_up(const DecodeOutputs *outputs, uint32_t block, int index, int step, int count,
                    int row, int column) {
    enum { AT_ONCE = 6 }; /* loads in flight */
    Total total = {-INFINITY};
    for (; index < count; index += AT_ONCE * step) {
        float2 weighed[AT_ONCE];
        float4 four[AT_ONCE];
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
            int own = min32(index + i * step, count - 1);
            uint32_t partial = 2 * (block + own * outputs->team) + (own == 0 ? BEGUN : CONTINUED);
            weighed[i] = __ldcg((const float2 *)&outputs->partials[partial].rows[row]);
            four[i] = __ldcg((const float4 *)(row_of_partial(outputs, partial, row) + column));
        }
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            if (index + i * step < count)
                total = join(total, Total{weighed[i].x,
                                          weighed[i].y,
                                          {four[i].x, four[i].y, four[i].z, four[i].w}});
    }
    return total;
}

INLINE void write_total(const DecodeOutputs *outputs, const DecodeTile *tile, Query query,
                        int column, Total total) {
    char *row = row_of_query(&outputs->out.view, tile, query);
    if (outputs->sinks.view.data) {
        float sink = number_of_head(&outputs->sinks, 0, tile->head + query.head);
        total = join(total, Total{sink, sink == -INFINITY ? 0.0F : 1.0F});
    }
    float factor = total.weight == 0 ? 0 : fast_reciprocal(total.weight), *sums = total.columns;
    UNROLLED_FOR (int i = 0; i < 4; i++)
        sums[i] *= factor;
    if (DTYPE_IS_FP32 || outputs->out.is_fp32)
        ((float4 *)row)[column / 4] = make_float4(sums[0], sums[1], sums[2], sums[3]);
    else
        ((uint2 *)row)[column / 4] =
            make_uint2(pack_mean(sums[0], sums[1]), pack_mean(sums[2], sums[3]));
    if (outputs->lse.data && column == 0)
        *(float *)row_of_query(&outputs->lse, tile, query) = total.largest + __logf(total.weight);
}

extern "C" __global__ void __launch_bounds__(JOIN_THREADS)
    KERNEL(const __grid_constant__ DecodeOutputs outputs) {
    let_next_kernel_start();
    await_previous_kernel();
    uint32_t partial = blockIdx.x / outputs.joiners;
    const Partial *own = &outputs.partials[partial];
    DecodeTile tile = own->tile;
    uint32_t index = own->index, count = own->count;
    if (count == 0)
        return;
    uint32_t in_row = outputs.padded_dim / 4, all = tile.tokens * outputs.heads_in_tile * in_row;
    uint32_t share = CEIL_DIV(all, count * outputs.joiners);
    uint32_t begin = (index * outputs.joiners + blockIdx.x % outputs.joiners) * share,
             end = min(all, begin + share);
    uint32_t lanes = 1 << min(31 - __clz(max(JOIN_THREADS / share, 1U)), 5); /* to four columns */
    for (uint32_t first = begin; first < end; first += JOIN_THREADS / lanes) {
        uint32_t four = first + threadIdx.x / lanes, row = four / in_row,
                 column = four % in_row * 4;
        Query query = query_of_row(&outputs, &tile, row);
        bool exists = four < end && query.exists;
        Total total = add_up(&outputs, partial / 2 - index * outputs.team, threadIdx.x % lanes,
                             lanes, exists ? count : 0, row, column);
        for (uint32_t distance = 1; distance < lanes; distance *= 2)
            total = join(total, of_other_lane(total, distance));
        if (exists && threadIdx.x % lanes == 0)
            write_total(&outputs, &tile, query, column, total);
    }
}
