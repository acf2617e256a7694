/* Whether strided views share memory. Views that interleave without touching, such as the slices
 * of one packed QKV tensor, do not. */
#ifndef CATTN_API_OVERLAP_H
#define CATTN_API_OVERLAP_H

#include "base/tensor.h"

/* The bytes at low + sum of stride[axis] * (0 to last[axis]). The last axis spans an element, or
 * a quantised block. */
typedef struct Footprint {
    uintptr_t low;
    int64_t reach; /* the highest byte is low + reach; -1 if there is none */
    int64_t stride[AXES + 1], last[AXES + 1];
} Footprint;

Footprint cattn_tensor_footprint(const cattn_tensor *tensor);
Footprint cattn_array_footprint(const void *data, int64_t bytes);

/* Both err towards true, but only on layouts that no slicing or transposing of an array gives. */
bool cattn_footprints_overlap(const Footprint *a, const Footprint *b);
bool cattn_overlaps_itself(const Footprint *footprint);

#endif
