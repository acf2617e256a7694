/* The devices that the library can run on, by the names that --device takes. */
#ifndef CATTN_CLI_DEVICE_H
#define CATTN_CLI_DEVICE_H

#include "text.h"

#include <cattn.h>

typedef struct Device {
    cattn_where where;
    cattn_device about;
    char name[16]; /* "cpu", "cuda:0" */
} Device;

static inline bool is_gpu(const Device *device) {
    return device->where.backend == CATTN_CUDA;
}

/* Both end the program if there is no such device. */
Device device_at(cattn_backend backend, int32_t ordinal);
Device device_named(const char *name);

/* With 0, `why` says why there is none. */
int32_t count_gpus(Text *why);

/* Whether this build has kernels for the device. */
bool is_usable(const Device *device, Text *why);

Text device_text(const Device *device);

/* Work on a device lies between these two. */
void open_device(Device *device);
void close_device(Device *device);

/* After a kernel's fault, an open GPU refuses everything. */
bool device_works(const Device *device);

#endif
