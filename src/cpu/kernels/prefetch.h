/* What the hardware does not foresee: the rows of the caller's tensors, which lie a whole token
 * apart and often each in a page of its own, and the first loads from a tile that has left the
 * cache. */
#ifndef CATTN_CPU_KERNELS_PREFETCH_H
#define CATTN_CPU_KERNELS_PREFETCH_H

#include "cpu/kernels/words.h"

/* Small patches have little time to hide a request, but come more often. */
enum { ROWS_PER_PATCH = 4, SLOW_ROWS_PER_PATCH = PATCH_SUMS > 12 ? ROWS_PER_PATCH : 1 };

/* A prefetch holds up the core while its page is looked up. Asking for the starts of several rows
 * together lets those waits overlap, if there is arithmetic to go on with afterwards. */
enum { ROWS_PER_BURST = 12 };

/* Tokens tend to lie a power of two apart, so in L1 the later rows would evict those in use. */
enum { INTO_L2 = 2 };

VECTOR_INLINE void prefetch_row(const char *row, int64_t bytes) {
    if (!row)
        return;
    for (int64_t offset = 0; offset < bytes; offset += CACHE_LINE)
        __builtin_prefetch(row + offset, 0, INTO_L2);
    __builtin_prefetch(row + bytes - 1, 0, INTO_L2); /* the row may start in the middle of a line */
}

/* The products call this between patches, which spreads the requests thinly enough that the
 * arithmetic never waits for them. */
VECTOR_INLINE void prefetch_some(Upcoming *upcoming) {
    if (upcoming->count == 0)
        return;
    Rows *rows = &upcoming->rows[upcoming->count - 1];
    const cattn_tensor *tensor = rows->tensor;
    int64_t elements = tensor->stride[DIM] == 1 ? tensor->shape[DIM] : 1;
    if (upcoming->can_wait && rows->count % ROWS_PER_BURST == 0)
        for (int32_t i = max32(rows->count - ROWS_PER_BURST, 0); i < rows->count; i++)
            __builtin_prefetch(rows->at[i], 0, INTO_L2);
    int32_t most = upcoming->can_wait ? SLOW_ROWS_PER_PATCH : ROWS_PER_PATCH;
    for (int32_t i = 0; i < most && rows->count > 0; i++)
        prefetch_row(rows->at[--rows->count], storage_bytes(tensor->dtype, elements));
    upcoming->count -= rows->count == 0;
}

/* A product asks for this much of the next tile with each word that it sums. Over a whole step
 * that comes to about one tile, at any head dimension. */
enum { TILE_BYTES_PER_WORD = PATCH_SUMS * LANES / 24 };

/* The stretch of the next tile for a patch of so many words. It may run past the tile. */
VECTOR_INLINE uintptr_t take_stretch(Upcoming *upcoming, int64_t words) {
    uintptr_t stretch = upcoming->tile;
    upcoming->tile += words * TILE_BYTES_PER_WORD;
    return stretch;
}

/* A narrow patch has too few multiply-adds to a word to hide another instruction. */
VECTOR_INLINE void prefetch_stretch(uintptr_t stretch, int64_t word) {
    if (PATCH_VECTORS < 4)
        return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array
    __builtin_prefetch((const void *)(stretch + word * TILE_BYTES_PER_WORD));
}

#endif
