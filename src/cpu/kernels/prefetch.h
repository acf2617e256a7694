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
VECTOR_INLINE void prefetch_some_keys(KeySource *source) {
    Range *upcoming = &source->upcoming;
    for (int i = 0; i < KEY_STEP && upcoming->begin < upcoming->end; i++) {
        int64_t key = upcoming->begin++;
        prefetch_row(source->keys.first + key * source->keys.stride, source->keys.bytes);
        prefetch_row(source->values.first + key * source->values.stride, source->values.bytes);
    }
}

VECTOR_INLINE void prefetch_rows(const cattn_tensor *tensor, void *const rows[], int32_t count) {
    for (int32_t i = 0; i < count; i++)
        prefetch_row(rows[i], bytes_to_prefetch(tensor));
}

#endif
