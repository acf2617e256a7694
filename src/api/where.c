#include "api/where.h"

#include "api/sized.h"
#include "base/error.h"

#include <inttypes.h>

const Backend *cattn_find_backend(int32_t backend) {
    switch (backend) {
    case CATTN_CPU:
        return &cattn_cpu_backend;
    case CATTN_CUDA:
        return &cattn_cuda_backend;
    case CATTN_REFERENCE:
        return &cattn_reference_backend;
    default:
        return NULL;
    }
}

cattn_status cattn_check_backend(const char *name, int32_t given, const Backend **backend) {
    *backend = cattn_find_backend(given);
    if (!*backend)
        return FAIL(CATTN_INVALID,
                    "{%s} is %d; it must be CATTN_CPU, CATTN_CUDA or CATTN_REFERENCE", name, given);
    return CATTN_OK;
}

cattn_status cattn_check_where(const cattn_where *given, cattn_where *where,
                               const Backend **backend) {
    if (!given)
        *where = (cattn_where){.size = sizeof *where};
    else if (has_size(given, sizeof *given))
        *where = *given;
    else
        TRY(cattn_read_sized("where", given, where, sizeof *where));
    TRY(cattn_check_backend("where->backend", where->backend, backend));
    if (where->threads < 0)
        return FAIL(CATTN_INVALID, "{where->threads} is %" PRId64 "; it must not be negative",
                    where->threads);
    if (where->spare_multiprocessors < 0)
        return FAIL(CATTN_INVALID,
                    "{where->spare_multiprocessors} is %" PRId64 "; it must not be negative",
                    where->spare_multiprocessors);
    if ((*backend)->on_host && (where->device || where->stream))
        return FAIL(CATTN_INVALID,
                    "{where->device} is %d and {where->stream} %p; both must be 0 unless "
                    "{where->backend} is CATTN_CUDA",
                    where->device, where->stream);
    return CATTN_OK;
}
