/* The choice of back end. */
#ifndef CATTN_API_WHERE_H
#define CATTN_API_WHERE_H

#include "base/backend.h"

/* NULL for a value that is no cattn_backend. */
const Backend *cattn_find_backend(int32_t backend);

cattn_status cattn_check_backend(const char *name, int32_t given, const Backend **backend);

/* Reads the caller's struct, which may be NULL. */
cattn_status cattn_check_where(const cattn_where *given, cattn_where *where,
                               const Backend **backend);

#endif
