#include "api/overlap.h"

#include "base/freestanding.h"

#include <stdlib.h>

Footprint cattn_array_footprint(const void *data, int64_t bytes) {
    Footprint footprint = {.low = (uintptr_t)data, .reach = data ? bytes - 1 : -1};
    footprint.stride[AXES] = 1;
    footprint.last[AXES] = footprint.reach;
    return footprint;
}

Footprint cattn_tensor_footprint(const cattn_tensor *tensor) {
    if (is_empty(tensor))
        return cattn_array_footprint(NULL, 0);
    int64_t unit = unit_elements(tensor->dtype), bytes = storage_bytes(tensor->dtype, unit);
    int64_t stride[AXES], last[AXES], below = 0, reach = bytes - 1;
    for (int axis = 0; axis < AXES; axis++) {
        stride[axis] = llabs(tensor->stride[axis]) * bytes;
        last[axis] = tensor->shape[axis] - 1;
        if (unit > 1 && axis == DIM) /* a row is counted in blocks */
            last[axis] /= CATTN_QUANT_BLOCK;
        else if (unit > 1)
            stride[axis] /= CATTN_QUANT_BLOCK;
        below += tensor->stride[axis] < 0 ? stride[axis] * last[axis] : 0;
        reach += stride[axis] * last[axis];
    }
    return (Footprint){(uintptr_t)tensor->data - (uintptr_t)below,
                       reach,
                       {stride[0], stride[1], stride[2], stride[3], 1},
                       {last[0], last[1], last[2], last[3], bytes - 1}};
}

/* All sums of stride[i] * (0 to last[i]), with the strides in falling order. */
typedef struct Terms {
    int64_t stride[2 * (AXES + 1)], last[2 * (AXES + 1)];
    int count;
} Terms;

static void add_terms(Terms *terms, const Footprint *footprint) {
    for (int axis = 0; axis <= AXES; axis++) {
        int64_t stride = footprint->stride[axis], last = footprint->last[axis];
        if (stride == 0 || last == 0)
            continue;
        int at = 0;
        while (at < terms->count && terms->stride[at] > stride)
            at++;
        if (at < terms->count && terms->stride[at] == stride) {
            terms->last[at] += last;
            continue;
        }
        for (int i = terms->count++; i > at; i--) {
            terms->stride[i] = terms->stride[i - 1];
            terms->last[i] = terms->last[i - 1];
        }
        terms->stride[at] = stride;
        terms->last[at] = last;
    }
}

/* Whether the terms from `first` on, whose largest sum is `reach`, can add up to `target`. It says
 * yes when the budget of steps runs out. */
// NOLINTNEXTLINE(misc-no-recursion): one level for each term
static bool can_reach(const Terms *terms, int first, int64_t reach, int64_t target, int *budget) {
    if (first == terms->count)
        return target == 0;
    int64_t stride = terms->stride[first], rest = reach - stride * terms->last[first];
    int64_t most = min64(terms->last[first], target / stride);
    for (int64_t times = CEIL_DIV(max64(target - rest, 0), stride); times <= most; times++)
        if (--*budget < 0 || can_reach(terms, first + 1, rest, target - times * stride, budget))
            return true;
    return false;
}

/* Counting a's bytes up from its lowest and b's down from its highest, the two meet if the steps
 * of both can add up to the distance between those ends. */
bool cattn_footprints_overlap(const Footprint *a, const Footprint *b) {
    if (a->reach < 0 || b->reach < 0)
        return false;
    uintptr_t distance = b->low + (uintptr_t)b->reach - a->low; /* wraps if b lies below a */
    if (distance > (uintptr_t)(a->reach + b->reach))
        return false;
    Terms terms = {0};
    add_terms(&terms, a);
    add_terms(&terms, b);
    int budget = 1 << 20;
    return can_reach(&terms, 0, a->reach + b->reach, (int64_t)distance, &budget);
}

/* Elements are distinct if each axis steps over all that the finer axes span together. */
bool cattn_overlaps_itself(const Footprint *footprint) {
    for (int axis = 0; axis < AXES; axis++) {
        int64_t finer = 0;
        for (int other = 0; other <= AXES; other++)
            if (other != axis && footprint->stride[other] <= footprint->stride[axis])
                finer += footprint->stride[other] * footprint->last[other];
        if (footprint->last[axis] > 0 && footprint->stride[axis] <= finer)
            return true;
    }
    return false;
}
