/* Runs after the attention kernels of a varlen or paged call, and writes the rows that they leave
 * or cannot get right: zeros for the tokens that no sequence uses, and NaN for a sequence whose
 * offsets, lengths or pages are out of range, or that lost a new token. */
#include "cuda/abi/params.h"
#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/range_check.cuh"
#include "cuda/ptx/barrier.cuh"

#define WARPS (FILL_THREADS / 32)

/* Unlike the NaNs that arithmetic gives, for a test or a debugger to see. */
#define NAN_IN_ANY_DTYPE 0x7fe17fe1

/* By one warp. */
INLINE void fill_token(const FilledSide *side, int batch, int token, bool with_nan) {
    await_previous_kernel();
    UNROLLED_FOR (int i = 0; i < MOST_FILLINGS; i++) {
        const Filling *result = &side->results[i];
        uint32_t bits = with_nan ? NAN_IN_ANY_DTYPE : __float_as_uint(result->unused);
        for (int head = 0; head < result->heads; head++)
            for (int word = lane_index(); word < result->words; word += 32)
                ((uint32_t *)view_row(&result->view, batch, token, head))[word] = bits;
    }
}

/* Each lane looks up one token, and the warp fills those that are unused. A warp's tokens lie far
 * apart, so that a run of padding is shared out. */
INLINE void fill_unused_tokens(const FillParams *params, const FilledSide *side) {
    const Sequences *all = &side->sequences;
    int64_t tokens = all->tokens, count = side->batch * tokens;
    int64_t warps = (gridDim.x - params->checkers) * WARPS;
    int64_t warp = (blockIdx.x - params->checkers) * WARPS + threadIdx.x / 32;
    for (int64_t first = warp; first < count; first += 32 * warps) {
        int64_t index = first + lane_index() * warps;
        int batch = index / tokens, token = index % tokens;
        bool unused = index < count && !token_is_used(all, params->sequences, batch, token);
        bool is_nan = unused && params->sequences > 0 &&
                      fault_of(all, sequence_of_token(all, params->sequences, batch, token));
        for (uint32_t lanes = __ballot_sync(ALL_LANES, unused); lanes; lanes &= lanes - 1) {
            int lane = __ffs(lanes) - 1;
            fill_token(side, __shfl_sync(ALL_LANES, batch, lane),
                       __shfl_sync(ALL_LANES, token, lane), __shfl_sync(ALL_LANES, is_nan, lane));
        }
    }
}

INLINE void fill_with_nan(const FilledSide *side, int sequence) {
    const Sequences *all = &side->sequences;
    Span span = sequence_span(all, sequence);
    Range tokens = {span.start, span.start + span.length};
    Bounds bounds = bounds_of(all, sequence);
    /* Where the offsets fall, the two neighbours have both written the tokens between them. */
    if (bounds.past >= 0 && bounds.past < bounds.first)
        tokens.begin = min64(bounds.past, tokens.begin);
    for (int token = tokens.begin + threadIdx.x / 32; token < tokens.end; token += WARPS)
        fill_token(side, span.batch, token, true);
}

INLINE bool finds_out_of_range(const FillParams *params, int sequence) {
    const Sequences *queries = &params->queries.sequences, *keys = &params->keys.sequences;
    int count = sequence_span(queries, sequence).length;
    Span span = sequence_span(keys, sequence);
    int position = first_position(&params->rules, count, span.length);
    Range seen = count > params->decoded_queries
                     ? keys_of_tile(&params->rules, position, count, span.length).some
                     : Range{};
    return fault_of(queries, sequence) ||
           finds_keys_out_of_range(keys, &params->pages, params->lost_token, sequence, span, seen,
                                   threadIdx.x, FILL_THREADS);
}

INLINE void check_sequences(const FillParams *params, int first, int count) {
    if (!__syncthreads_or(finds_out_of_range(params, first + threadIdx.x % count)))
        return;
    for (int sequence = first; sequence < first + count; sequence++) {
        if (__syncthreads_or(finds_out_of_range(params, sequence))) {
            fill_with_nan(&params->queries, sequence);
            fill_with_nan(&params->keys, sequence);
        }
    }
}

/* Mostly there is nothing to write. If its inputs are ready, this kernel finds
 * that out while the last tiles still run. One block waits anyway: a PDL chain must end in order.
 */
extern "C" __global__ void __launch_bounds__(FILL_THREADS)
    KERNEL(const __grid_constant__ FillParams params) {
    let_next_kernel_start();
    if (params.inputs_are_ready)
        __threadfence(); /* drops what the L1 cache may hold of earlier indices */
    else
        await_previous_kernel();
    if (blockIdx.x >= params.checkers) {
        fill_unused_tokens(&params, &params.queries);
        fill_unused_tokens(&params, &params.keys);
    } else {
        const int together = CHECKED_TOGETHER(params.pages);
        for (int64_t first = blockIdx.x * together; first < params.sequences;
             first += params.checkers * together)
            check_sequences(&params, first, min64(together, params.sequences - first));
    }
    if (blockIdx.x == 0)
        await_previous_kernel();
}
