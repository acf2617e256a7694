/* The rules of quantising to FP8. Every CPU and GPU kernel asks here. */
#ifndef CATTN_BASE_FP8_H
#define CATTN_BASE_FP8_H

#include "base/freestanding.h"

#include <float.h>

#define LARGEST_E4M3 448.0F

/* How many neighbouring columns a rotation mixes. */
INLINE int32_t rotation_width(int32_t dim) {
    return dim & -dim;
}

/* Without these signs, the rotation would gather an offset that all columns share into one. */
INLINE bool changes_sign(uint32_t column) {
    return column * column * 0x9e3779b9U >> 31;
}

/* The size of the largest finite element so far, after one more. */
INLINE float with_finite(float largest, float x) {
    float size = x < 0 ? -x : x;
    return size > largest && size <= FLT_MAX ? size : largest;
}

/* For a block whose largest finite element has this size. Its reciprocal is finite too. */
INLINE float scale_for(float largest) {
    float scale = largest / LARGEST_E4M3;
    return largest == 0 ? 1 : scale < FLT_MIN ? FLT_MIN : scale;
}

/* e4m3 has no infinity, and its largest number would pass for a true one. */
INLINE float finite_or_nan(float x) {
    return x + x * 0;
}

#endif
