/* The rows of the caller's tensors lie a whole token apart, often each in a page of its own, where
 * the hardware does not foresee them. */
#ifndef CATTN_CPU_KERNELS_PREFETCH_H
#define CATTN_CPU_KERNELS_PREFETCH_H

#include "cpu/kernels/words.h"

enum { ROWS_PER_PATCH = 4 };

VECTOR_INLINE void prefetch_row(const char *row, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(row + offset);
    __builtin_prefetch(row + bytes - 1); /* the row may start in the middle of a line */
}

/* The products call this between patches, which spreads the requests thinly enough that the
 * arithmetic never waits for them. */
VECTOR_INLINE void prefetch_some(Upcoming *upcoming) {
    if (upcoming->count == 0)
        return;
    Rows *rows = &upcoming->rows[upcoming->count - 1];
    const cattn_tensor *tensor = rows->tensor;
    int64_t elements = tensor->stride[DIM] == 1 ? tensor->shape[DIM] : 1;
    for (int i = 0; i < ROWS_PER_PATCH && rows->count > 0; i++)
        prefetch_row(rows->at[--rows->count], elements * element_bytes(tensor->dtype));
    upcoming->count -= rows->count == 0;
}

#endif
