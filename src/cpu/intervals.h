/* Interval arithmetic, which often shows what a mask function does to a whole box of pairs. */
#ifndef CATTN_CPU_INTERVALS_H
#define CATTN_CPU_INTERVALS_H

#include "base/cells.h"
#include "base/program.h"

/* The least and the greatest value of an int or a bool. Floats are not followed. */
typedef struct Interval {
    int64_t low, high;
} Interval;

/* HIDDEN or FULL if the bounds prove it, and otherwise PARTIAL. The box holds the function's own
 * arguments, and `intervals` has room for each node. */
int32_t cattn_bound_mask(const Program *mask_mod, Box box, Interval *intervals);

#endif
