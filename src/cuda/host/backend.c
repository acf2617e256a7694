/* The CUDA back end's entry points. */
#include "base/backend.h"

#include "base/error.h"
#include "cuda/host/forward.h"
#include "cuda/host/kernels.h"

#include <stdio.h>

static cattn_status describe_device(const cattn_where *where, cattn_device *device) {
    Gpu *gpu;
    size_t bytes = 0;
    TRY(cattn_find_gpu(where->device, &gpu));
    TRY(cattn_driver_status(
        cattn_driver.cuDeviceGetName(device->name, sizeof device->name, gpu->handle),
        "read the GPU's name"));
    TRY(cattn_driver_status(cattn_driver.cuDeviceTotalMem(&bytes, gpu->handle),
                            "read the GPU's memory size"));
    (void)snprintf(device->architecture, sizeof device->architecture, "sm_%d", gpu->architecture);
    device->memory_bytes = (int64_t)bytes;
    device->processors = gpu->multiprocessors;
    return CATTN_OK;
}

static const char *kernel_name(int32_t index) {
    return index < cattn_forward_kernel_count ? cattn_forward_kernels[index].name : NULL;
}

static cattn_status load_all(const Gpu *gpu) {
    for (int i = 0; i < cattn_forward_kernel_count; i++)
        TRY(cattn_load_kernel(&cattn_forward_kernels[i], gpu));
    TRY(cattn_load_kernel(&cattn_planner_kernel, gpu));
    return cattn_load_kernel(&cattn_copy_kernel, gpu);
}

static cattn_status preload(const cattn_where *where) {
    Gpu *gpu;
    bool pushed;
    TRY(cattn_find_gpu(where->device, &gpu));
    TRY(cattn_check_architecture(gpu));
    TRY(cattn_enter_gpu(gpu, &pushed));
    cattn_status status = load_all(gpu);
    cattn_leave_gpu(gpu, pushed);
    return status;
}

const Backend cattn_cuda_backend = {
    .plan = cattn_cuda_plan,
    .forward = cattn_cuda_forward,
    .count_devices = cattn_count_gpus,
    .describe_device = describe_device,
    .kernel_name = kernel_name,
    .preload = preload,
};
