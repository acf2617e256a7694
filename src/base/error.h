/* The message that goes with a failed status. */
#ifndef CATTN_BASE_ERROR_H
#define CATTN_BASE_ERROR_H

#include "cattn.h"

/* Sets this thread's message, in which the name of each field stands in braces, and the offending
 * one comes first. A format with no brace names no field, and only such a format may quote text
 * from outside the library. Being cold moves each path that fails away from the code that runs. */
void cattn_set_error(const char *format, ...) __attribute__((cold, format(printf, 1, 2)));

/* For `return FAIL(CATTN_INVALID, "{chunk} is %d; ...", chunk)`. */
#define FAIL(status, ...) (cattn_set_error(__VA_ARGS__), (status))

/* Passes a failure on to the caller. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        cattn_status tried = (call);                                                               \
        if (tried != CATTN_OK)                                                                     \
            return tried;                                                                          \
    } while (0)

#endif
