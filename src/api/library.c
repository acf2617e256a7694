/* What the library says of itself and of the machine. */
#include "api/sized.h"
#include "api/where.h"
#include "base/error.h"

#define QUOTED(major, minor, patch) #major "." #minor "." #patch
#define VERSION(major, minor, patch) QUOTED(major, minor, patch)

const char *cattn_version(void) {
    return VERSION(CATTN_VERSION_MAJOR, CATTN_VERSION_MINOR, CATTN_VERSION_PATCH);
}

cattn_status cattn_count_devices(cattn_backend backend, int32_t *count) {
    if (!count)
        return FAIL(CATTN_INVALID, "{count} is NULL; it must point to an int32_t");
    *count = 0;
    const Backend *chosen;
    TRY(cattn_check_backend("backend", backend, &chosen));
    return chosen->count_devices(count);
}

cattn_status cattn_describe_device(const cattn_where *where, cattn_device *device) {
    cattn_where checked;
    const Backend *backend;
    cattn_device described = {0};
    TRY(cattn_check_sized("device", device));
    TRY(cattn_check_where(where, &checked, &backend));
    TRY(backend->describe_device(&checked, &described));
    cattn_write_sized(device, &described, sizeof described);
    return CATTN_OK;
}

const char *cattn_kernel_name(cattn_backend backend, int32_t index) {
    const Backend *chosen = cattn_find_backend(backend);
    return chosen && index >= 0 ? chosen->kernel_name(index) : NULL;
}

cattn_status cattn_preload(const cattn_where *where) {
    cattn_where checked;
    const Backend *backend;
    TRY(cattn_check_where(where, &checked, &backend));
    return backend->preload(&checked);
}
