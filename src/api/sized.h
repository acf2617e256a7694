/* Structs that start with their own size, from callers whose header may be older or newer. */
#ifndef CATTN_API_SIZED_H
#define CATTN_API_SIZED_H

#include "cattn.h"

/* Checks the pointer and the size that it starts with. */
cattn_status cattn_check_sized(const char *name, const void *theirs);

/* Copies the caller's struct into ours. Missing fields become zero; unknown ones must be zero. */
cattn_status cattn_read_sized(const char *name, const void *theirs, void *ours, size_t our_size);

/* Whether the caller's struct is of our version, and so can be read where it is. */
static inline bool has_size(const void *theirs, size_t our_size) {
    return theirs && *(const size_t *)theirs == our_size;
}

/* Copies ours into the caller's checked struct, which keeps its size. Unknown fields get 0. */
void cattn_write_sized(void *theirs, const void *ours, size_t our_size);

#endif
