/* The CUDA driver, opened at run time so that the library loads on a machine without one. */
#ifndef CATTN_CUDA_HOST_DRIVER_H
#define CATTN_CUDA_HOST_DRIVER_H

#include "cattn.h"

#include <cuda.h>
#include <stdatomic.h>

/* cuda.h renames some of these to a later version, in the table and at each call alike. */
// clang-format off
#define DRIVER_FUNCTIONS(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) \
    X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetAttribute) \
    X(cuDeviceGetName) X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) \
    X(cuDevicePrimaryCtxRelease) X(cuCtxGetDevice) X(cuCtxPushCurrent) \
    X(cuCtxPopCurrent) X(cuLibraryLoadData) X(cuLibraryGetKernel) \
    X(cuKernelGetFunction) X(cuKernelSetAttribute) X(cuLaunchKernelEx) \
    X(cuTensorMapEncodeTiled) X(cuPointerGetAttributes) X(cuStreamIsCapturing) \
    X(cuStreamSynchronize) X(cuMemcpyDtoHAsync) \
    X(cuTensorMapReplaceAddress) X(cuCtxGetId) \
    X(cuLibraryUnload) X(cuMemsetD8Async)
// clang-format on

#define DECLARE_FUNCTION(name) __typeof__(name) *(name);
typedef struct Driver {
    DRIVER_FUNCTIONS(DECLARE_FUNCTION)
} Driver;

/* Filled in once cattn_count_gpus or cattn_find_gpu has succeeded. */
extern Driver cattn_driver;

/* Turns a driver's failure into ours. `action` completes "could not ...". */
cattn_status cattn_driver_failure(CUresult result, const char *action) __attribute__((cold));

static inline cattn_status cattn_driver_status(CUresult result, const char *action) {
    return result == CUDA_SUCCESS ? CATTN_OK : cattn_driver_failure(result, action);
}

/* Whether what is launched on the stream goes into a graph. */
bool cattn_is_capturing(CUstream stream);

typedef struct Gpu {
    CUdevice handle;
    int ordinal;
    int architecture; /* 90 for compute capability 9.0; CATTN_CUDA_ARCH may lower it */
    bool has_hopper_kernels;
    int multiprocessors, cache_bytes;
    int shared_bytes, all_shared_bytes; /* for one thread block, and for a multiprocessor's */
    atomic_bool retained;               /* we hold a reference to its primary context */
} Gpu;

cattn_status cattn_count_gpus(int32_t *count);
cattn_status cattn_find_gpu(int32_t ordinal, Gpu **gpu);

/* Whether any kernels run on this GPU. */
cattn_status cattn_check_architecture(const Gpu *gpu);

/* Makes a context on the GPU current, unless one is. `pushed` is for cattn_leave_gpu. */
cattn_status cattn_enter_gpu(Gpu *gpu, bool *pushed);
void cattn_leave_gpu(Gpu *gpu, bool pushed);

/* Between those two, the current context's ID. No other context of the process ever has it. */
unsigned long long cattn_entered_context(void);

#endif
