#include "api/sized.h"

#include "base/error.h"

#include <string.h>

/* No struct will grow this far, so a larger size is a field that was never set. */
enum { LARGEST_SIZE = 4096 };

cattn_status cattn_check_sized(const char *name, const void *theirs) {
    if (!theirs)
        return FAIL(CATTN_INVALID, "{%s} is NULL; it must point to a struct", name);
    size_t size = *(const size_t *)theirs;
    if (size <= sizeof(void *) || size > LARGEST_SIZE || size % sizeof size)
        return FAIL(CATTN_INVALID, "{%s}->size is %zu; set it to the sizeof the struct", name,
                    size);
    return CATTN_OK;
}

cattn_status cattn_read_sized(const char *name, const void *theirs, void *ours, size_t our_size) {
    TRY(cattn_check_sized(name, theirs));
    size_t size = *(const size_t *)theirs;
    for (size_t at = our_size; at < size; at++)
        if (((const char *)theirs)[at])
            return FAIL(
                CATTN_INVALID,
                "{%s} sets a field at byte %zu, but cattn %s knows only its first %zu bytes; "
                "use a newer library",
                name, at, cattn_version(), our_size);
    if (size < our_size)
        memset(ours, 0, our_size);
    memcpy(ours, theirs, size < our_size ? size : our_size);
    return CATTN_OK;
}

void cattn_write_sized(void *theirs, const void *ours, size_t our_size) {
    size_t size = *(const size_t *)theirs;
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    *(size_t *)theirs = size;
}
