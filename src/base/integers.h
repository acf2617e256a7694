/* A caller's array of int32 or int64, read in place. */
#ifndef CATTN_BASE_INTEGERS_H
#define CATTN_BASE_INTEGERS_H

#include "base/freestanding.h"

INLINE int64_t integer_at(const int32_t *array, bool is_int64, int64_t i) {
    return is_int64 ? ((const int64_t *)array)[i] : array[i];
}

/* The same without a branch, for a value whose range is checked elsewhere. Little-endian. */
INLINE int32_t low_word_at(const int32_t *array, bool is_int64, int64_t i) {
    return array[i << is_int64];
}

INLINE int64_t bytes_of_integers(bool is_int64, int64_t count) {
    return count * (is_int64 ? 8 : 4);
}

#endif
