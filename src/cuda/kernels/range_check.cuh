/* The device's check of the values that say where a sequence's keys are. The kernels clamp those,
 * which keeps them inside their tensors but gives a plausible result. So that result becomes NaN.
 */
#ifndef CATTN_CUDA_KERNELS_RANGE_CHECK_CUH
#define CATTN_CUDA_KERNELS_RANGE_CHECK_CUH

#include "base/pages.h"
#include "base/visible.h"

/* So many `threads` share the pages of the `seen` keys, and any one may be alone in its finding. */
INLINE bool finds_keys_out_of_range(const Sequences *keys, const Pages *pages,
                                    const bool *lost_token, int sequence, Span span, Range seen,
                                    int thread, int threads) {
    bool found = fault_of(keys, sequence) != IN_RANGE;
    found |= lost_token && lost_token[sequence];
    if (!pages->table || seen.begin >= seen.end)
        return found;
    int first = (uint32_t)(span.start + seen.begin) / pages->size;
    int last = (uint32_t)(span.start + seen.end - 1) / pages->size;
#pragma unroll 4
    for (int column = first + thread; column <= last; column += threads)
        found |= !names_a_page(pages, sequence, column);
    return found;
}

#endif
