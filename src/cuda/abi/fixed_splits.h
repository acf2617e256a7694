/* The invariant mode on Hopper cuts a sequence's keys at fixed positions. A row's softmax starts
 * afresh in each of these fixed splits, and their results are folded together from the first to the
 * last. So its bits are the same whether one thread block goes through them all or many take one.
 *
 * The first 16 have 1,024 keys. Then their size doubles with every eight, up to LONGEST_SUM, since
 * a long row has enough of them to fill the chip, and the folding takes them one by one. */
#ifndef CATTN_CUDA_ABI_FIXED_SPLITS_H
#define CATTN_CUDA_ABI_FIXED_SPLITS_H

#include "cuda/abi/layout.h"

#define SMALLEST_FIXED_SPLIT 1024
#define MOST_DOUBLINGS 5

INLINE int32_t fixed_split_of(int32_t key) {
    int32_t units = key / SMALLEST_FIXED_SPLIT, doublings = 0;
    while (doublings < MOST_DOUBLINGS && units >> doublings >= 16)
        doublings++;
    return 8 * doublings + (units >> doublings);
}

INLINE int32_t first_key_of_fixed_split(int32_t index) {
    int32_t doublings = clamp32(index / 8 - 1, 0, MOST_DOUBLINGS);
    return (int32_t)min64((int64_t)(index - 8 * doublings) * SMALLEST_FIXED_SPLIT << doublings,
                          INT32_MAX);
}

/* The keys of one of `count` pieces of `keys`. Only the first piece can fold as it goes, so the
 * others have one fixed split each, or none: three pieces of splits 0 to 4 are 0 to 2, 3, and 4. */
INLINE Range piece_of_fixed_splits(Range keys, int32_t index, int32_t count) {
    int32_t after_last = fixed_split_of(max32(keys.end - 1, 0)) + 1;
    int32_t after_first = max32(after_last - (count - 1), fixed_split_of(keys.begin) + 1);
    int32_t end = min32(first_key_of_fixed_split(after_first + index), keys.end);
    int32_t begin = index ? first_key_of_fixed_split(after_first + index - 1) : keys.begin;
    return (Range){min32(begin, end), end};
}

#define WARPS_IN_SLOT (GROUP_THREADS / 32)

/* What the pieces of split tiles leave for the one that ends last. Each has a slot for each of its
 * groups, and in that an element for each warp. */
typedef struct FixedPartials {
    uint32_t *arrivals; /* counted in the slot of the tile's first piece */
    float *states;      /* laid out like sums that are set aside */
    View out;
} FixedPartials;

#endif
