#include "gpu.h"

#include <dlfcn.h>
#include <string.h>

/* The driver's ABI: each function returns 0 or an error, a device is an int, a device address is a
 * 64-bit integer, and every other handle is a pointer. A name without its _v2 is an older function
 * with other arguments. */
#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuGetErrorString, int error, const char **message)                                           \
    X(cuInit, unsigned flags)                                                                      \
    X(cuDeviceGet, int *device, int ordinal)                                                       \
    X(cuDevicePrimaryCtxRetain, void **context, int device)                                        \
    X(cuDevicePrimaryCtxRelease_v2, int device)                                                    \
    X(cuCtxSetCurrent, void *context)                                                              \
    X(cuMemAlloc_v2, uint64_t *memory, size_t bytes)                                               \
    X(cuMemFree_v2, uint64_t memory)                                                               \
    X(cuMemcpyHtoD_v2, uint64_t to, const void *from, size_t bytes)                                \
    X(cuMemcpyDtoH_v2, void *to, uint64_t from, size_t bytes)                                      \
    X(cuStreamCreate, void **stream, unsigned flags)                                               \
    X(cuStreamDestroy_v2, void *stream)                                                            \
    X(cuStreamSynchronize, void *stream)                                                           \
    X(cuStreamBeginCapture_v2, void *stream, int mode)                                             \
    X(cuStreamEndCapture, void *stream, void **graph)                                              \
    X(cuGraphInstantiateWithFlags, void **runnable, void *graph, uint64_t flags)                   \
    X(cuGraphLaunch, void *runnable, void *stream)                                                 \
    X(cuGraphExecDestroy, void *runnable)                                                          \
    X(cuGraphDestroy, void *graph)                                                                 \
    X(cuEventCreate, void **event, unsigned flags)                                                 \
    X(cuEventRecord, void *event, void *stream)                                                    \
    X(cuEventElapsedTime_v2, float *milliseconds, void *start, void *stop)                         \
    X(cuEventDestroy_v2, void *event)

#define DECLARE(name, ...) int (*(name))(__VA_ARGS__);
static struct { DRIVER_FUNCTIONS(DECLARE) } driver;

static void find_function(void *library, const char *name, void *pointer) {
    void *address = dlsym(library, name);
    if (!address)
        quit(EXIT_FAILURE, "the CUDA driver has no %s; cattn needs version 580 or later", name);
    memcpy(pointer, &address, sizeof address); /* ISO C has no cast to a function pointer */
}

static void load_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        quit(EXIT_FAILURE, "could not open the CUDA driver: %s", dlerror());
#define FIND(name, ...) find_function(library, #name, &driver.name);
    DRIVER_FUNCTIONS(FIND)
}

static bool succeeded(const char *name, int error, Text *why) {
    if (!error)
        return true;
    const char *message = NULL;
    driver.cuGetErrorString(error, &message);
    return failure(why, "%s failed: %s (CUDA error %d)", name, message ? message : "unknown",
                   error);
}

static void require(const char *name, int error) {
    Text why;
    if (!succeeded(name, error, &why))
        quit(EXIT_FAILURE, "%s", why.chars);
}

#define CALL(name, ...) require(#name, driver.name(__VA_ARGS__))

static int handle_of(int32_t ordinal) {
    int device;
    CALL(cuDeviceGet, &device, ordinal);
    return device;
}

void *gpu_open(int32_t ordinal) {
    void *context, *stream;
    load_driver();
    CALL(cuInit, 0);
    CALL(cuDevicePrimaryCtxRetain, &context, handle_of(ordinal));
    CALL(cuCtxSetCurrent, context);
    CALL(cuStreamCreate, &stream, 0); /* a blocking stream, which takes turns with the copies */
    return stream;
}

/* Releasing ignores errors: after a kernel's fault, which has been reported, every call fails. */
void gpu_close(int32_t ordinal, void *stream) {
    int device;
    driver.cuStreamDestroy_v2(stream);
    driver.cuCtxSetCurrent(NULL);
    if (driver.cuDeviceGet(&device, ordinal) == 0)
        driver.cuDevicePrimaryCtxRelease_v2(device);
}

void gpu_free(void *memory) {
    driver.cuMemFree_v2((uintptr_t)memory);
}

void *gpu_allocate(size_t bytes) {
    uint64_t memory;
    require(text("allocating %s on the GPU", bytes_text((double)bytes).chars).chars,
            driver.cuMemAlloc_v2(&memory, bytes));
    return (void *)(uintptr_t)memory;
}

void gpu_upload(void *to, const void *from, size_t bytes) {
    CALL(cuMemcpyHtoD_v2, (uintptr_t)to, from, bytes);
}

void gpu_download(void *to, const void *from, size_t bytes) {
    CALL(cuMemcpyDtoH_v2, to, (uintptr_t)from, bytes);
}

bool gpu_wait(void *stream, Text *why) {
    return succeeded("the kernel", driver.cuStreamSynchronize(stream), why);
}

void gpu_begin_timing(void *stream) {
    enum { CAPTURE_MODE_GLOBAL = 0 };
    CALL(cuStreamBeginCapture_v2, stream, CAPTURE_MODE_GLOBAL);
}

double gpu_end_timing(void *stream, int untimed) {
    void *graph, *runnable, *start, *stop;
    float milliseconds;
    CALL(cuStreamEndCapture, stream, &graph);
    CALL(cuGraphInstantiateWithFlags, &runnable, graph, 0);
    CALL(cuEventCreate, &start, 0);
    CALL(cuEventCreate, &stop, 0);

    for (int i = 0; i < untimed; i++)
        CALL(cuGraphLaunch, runnable, stream);
    CALL(cuEventRecord, start, stream);
    CALL(cuGraphLaunch, runnable, stream);
    CALL(cuEventRecord, stop, stream);
    CALL(cuStreamSynchronize, stream);
    CALL(cuEventElapsedTime_v2, &milliseconds, start, stop);

    CALL(cuEventDestroy_v2, start);
    CALL(cuEventDestroy_v2, stop);
    CALL(cuGraphExecDestroy, runnable);
    CALL(cuGraphDestroy, graph);
    return milliseconds * 1e-3;
}
