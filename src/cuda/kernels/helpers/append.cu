/* Writes new tokens into a KV cache, and turns their keys and queries. A thread block takes a token
 * at a time, and each of its warps a head. */
#include "base/fp8.h"
#include "cuda/abi/cache.h"
#include "cuda/kernels/elements.cuh"
#include "cuda/kernels/fragment.cuh"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

enum { OF_K, OF_V, OF_Q };

INLINE void store_scaled(const Elements *tensor, char *row, int column, float x, float scale) {
    if (tensor->dtype == IS_E4M3)
        row[column] = round_to_e4m3(finite_or_nan(x) / scale);
    else
        write_element(tensor, row, column, x / scale);
}

/* One head of one token. Returns the size of the lane's largest finite element, and without `to`
 * does nothing else. A lane reads both columns of a pair before it writes, so `to` may be `from`.
 */
INLINE float transfer_row(const AppendParams *params, const Transfer *transfer, char *to,
                          const char *from, int pairs, int position, float scale) {
    const char *cos = view_row(&params->cos.view, 0, position, 0);
    const char *sin = view_row(&params->sin.view, 0, position, 0);
    float largest = 0;
    for (int pair = lane_index(); pair < pairs; pair += 32) {
        int first = params->rotary_column + (params->interleaved ? 2 * pair : pair);
        int second = first + (params->interleaved ? 1 : pairs);
        float x = read_element(&transfer->from, from, first),
              y = read_element(&transfer->from, from, second);
        float c = read_element(&params->cos, cos, pair), s = read_element(&params->sin, sin, pair);
        float2 turned = {fmaf(x, c, -y * s), fmaf(x, s, y * c)};
        largest = with_finite(with_finite(largest, turned.x), turned.y);
        if (to) {
            store_scaled(&transfer->to, to, first, turned.x, scale);
            store_scaled(&transfer->to, to, second, turned.y, scale);
        }
    }
    for (int i = lane_index(); i < transfer->dim - 2 * pairs; i += 32) {
        int column = i < params->rotary_column ? i : i + 2 * pairs;
        float x = read_element(&transfer->from, from, column);
        largest = with_finite(largest, x);
        if (to)
            store_scaled(&transfer->to, to, column, x, scale);
    }
    return largest;
}

INLINE float find_scale(const AppendParams *params, const Transfer *transfer, const char *from,
                        int position) {
    float largest = transfer_row(params, transfer, NULL, from, transfer->pairs, position, 1);
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    return scale_for(largest);
}

/* By the whole thread block, 16 bytes at a time. */
INLINE void copy_token(const Transfer *transfer, Slot slot, int batch, int token) {
    for (int i = threadIdx.x; i < transfer->heads * transfer->pieces; i += APPEND_THREADS) {
        int head = i / transfer->pieces, piece = i % transfer->pieces;
        ((uint4 *)view_row(&transfer->to.view, slot.page, slot.row, head))[piece] =
            ((const uint4 *)view_row(&transfer->from.view, batch, token, head))[piece];
    }
}

/* A key is stored as NaN, so that every later step shows it too, if it cannot be turned, or if its
 * row follows from lengths or offsets that are wrong. A wrong count of new tokens could reach back
 * over older keys, so then only the last row is written. */
INLINE void take_token(const AppendParams *params, int batch, int token, int which) {
    const Arrivals *arrivals = &params->arrivals;
    int sequence = sequence_of_token(&arrivals->tokens, params->sequences, batch, token);
    Span own = params->sequences ? sequence_span(&arrivals->tokens, sequence) : Span{};
    bool is_used = token >= own.start && token < own.start + own.length;
    Arrival arrival =
        is_used ? find_arrival(arrivals, sequence, own, token - own.start) : Arrival{SKIPPED};
    if (which != OF_Q && arrival.fate != STORED && arrival.fate != BAD_POSITION)
        return;
    bool is_misplaced = false;
    if (which != OF_Q && !arrivals->slots) {
        Request first = request_of(arrivals, sequence, own, 0);
        is_misplaced = fault_of(&arrivals->tokens, sequence) || first.row < first.keys.start;
    }
    if (is_misplaced && token < own.start + own.length - 1)
        return;
    bool is_nan = which != OF_V && (is_lost(arrival) || is_misplaced);
    const Transfer *transfer = &params->transfers[which];
    Slot slot = which == OF_Q ? Slot{batch, token} : arrival.slot;
    if (transfer->pieces && !is_nan) {
        copy_token(transfer, slot, batch, token);
        return;
    }
    Slot of_scale = slot_of_scale(&arrivals->pages, sequence, slot);
    for (int head = threadIdx.x / 32; head < transfer->heads; head += APPEND_THREADS / 32) {
        const char *from = view_row(&transfer->from.view, batch, token, head);
        float *place = (float *)view_row(&transfer->scale, of_scale.page, of_scale.row, head);
        float scale = transfer->finds_scale  ? find_scale(params, transfer, from, arrival.position)
                      : transfer->scale.data ? *place
                                             : 1;
        if (transfer->finds_scale && lane_index() == 0)
            *place = scale;
        bool can_divide = scale > 0 && scale < INFINITY;
        transfer_row(params, transfer, view_row(&transfer->to.view, slot.page, slot.row, head),
                     from, is_used ? transfer->pairs : 0, arrival.position,
                     is_nan || !can_divide ? NAN : scale);
    }
}

INLINE void flag_lost_token(const AppendParams *params, int sequence) {
    Span own = sequence_span(&params->arrivals.tokens, sequence);
    bool found = false;
    for (int i = threadIdx.x; i < own.length; i += APPEND_THREADS)
        found |= is_lost(find_arrival(&params->arrivals, sequence, own, i));
    found = __syncthreads_or(found);
    if (threadIdx.x == 0)
        params->lost_token[sequence] = found;
}

extern "C" __global__ void __launch_bounds__(APPEND_THREADS, 3)
    KERNEL(const __grid_constant__ AppendParams params) {
    await_previous_kernel(); /* first, so that fill.cu may read the indices at once */
    let_next_kernel_start();
    int tokens = params.arrivals.tokens.tokens;
    int checks = params.lost_token ? params.sequences : 0;
    for (int64_t task = (int64_t)blockIdx.x - checks; task < 3 * params.tokens; task += gridDim.x) {
        if (task < 0)
            flag_lost_token(&params, task + checks);
        else if (params.transfers[task % 3].heads > 0)
            take_token(&params, task / 3 / tokens, task / 3 % tokens, task % 3);
    }
}
