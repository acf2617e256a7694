/* The rows of the caller's tensors lie a whole token apart, often each in a page of its own, where
 * the hardware does not foresee them. */
#ifndef CATTN_CPU_KERNELS_PREFETCH_H
#define CATTN_CPU_KERNELS_PREFETCH_H

#include "cpu/kernels/words.h"

VECTOR_INLINE void prefetch_row(const char *row, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(row + offset);
    __builtin_prefetch(row + bytes - 1); /* the row may start in the middle of a line */
}

/* The products call this between patches, which spreads the requests thinly enough that the
 * arithmetic never waits for them. */
VECTOR_INLINE void prefetch_some(Upcoming *upcoming) {
    const KeySource *source = upcoming->source;
    for (int i = 0; i < 2 && upcoming->keys.begin < upcoming->keys.end; i++) {
        int64_t key = upcoming->keys.begin++;
        prefetch_row(source->keys.first + key * source->keys.stride, source->keys.bytes);
        prefetch_row(source->values.first + key * source->values.stride, source->values.bytes);
    }
    for (int i = 0; i < 3 && upcoming->row_count > 0; i++)
        prefetch_row(upcoming->rows[--upcoming->row_count], upcoming->row_bytes);
}

#endif
