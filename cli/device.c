#include "device.h"

#include "gpu.h"
#include "options.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

Device device_at(cattn_backend backend, int32_t ordinal) {
    Device device = {.where = {.size = sizeof device.where, .backend = backend, .device = ordinal},
                     .about = {.size = sizeof device.about},
                     .name = "cpu"};
    if (is_gpu(&device))
        snprintf(device.name, sizeof device.name, "cuda:%d", ordinal);
    if (cattn_describe_device(&device.where, &device.about) != CATTN_OK)
        quit(EXIT_FAILURE, "cannot use %s: %s", device.name, cattn_last_error());
    return device;
}

Device device_named(const char *name) {
    int64_t ordinal = 0;
    if (strcmp(name, "cpu") == 0)
        return device_at(CATTN_CPU, 0);
    bool numbered =
        strncmp(name, "cuda:", 5) == 0 && parse_integer(name + 5, 0, INT32_MAX, &ordinal);
    if (!numbered && strcmp(name, "cuda") != 0)
        quit(EXIT_USAGE, "--device is '%s'; it must be cpu, cuda or cuda:N", name);
    return device_at(CATTN_CUDA, (int32_t)ordinal);
}

int32_t count_gpus(Text *why) {
    int32_t count;
    if (cattn_count_devices(CATTN_CUDA, &count) != CATTN_OK)
        failure(why, "%s", cattn_last_error());
    return count;
}

bool is_usable(const Device *device, Text *why) {
    cattn_tensor tensor = cattn_dense(NULL, CATTN_BF16, 1, 128, 1, 64);
    cattn_attention usual = {
        .size = sizeof usual, .q = tensor, .k = tensor, .v = tensor, .out = tensor};
    cattn_plan plan = {.size = sizeof plan};
    return cattn_plan_forward(&usual, &device->where, &plan) == CATTN_OK ||
           failure(why, "%s", cattn_last_error());
}

Text device_text(const Device *device) {
    const cattn_device *about = &device->about;
    Text result =
        text("%s, %s, %" PRId64 " %s%s", about->name, about->architecture, about->processors,
             is_gpu(device) ? "multiprocessor" : "thread", about->processors == 1 ? "" : "s");
    if (about->memory_bytes)
        append(&result, ", %s", bytes_text((double)about->memory_bytes).chars);
    return result;
}

void open_device(Device *device) {
    if (is_gpu(device))
        device->where.stream = gpu_open(device->where.device);
}

void close_device(Device *device) {
    if (is_gpu(device))
        gpu_close(device->where.device, device->where.stream);
    device->where.stream = NULL;
}

bool device_works(const Device *device) {
    Text why;
    return !is_gpu(device) || gpu_wait(device->where.stream, &why);
}
