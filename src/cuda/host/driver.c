#include "cuda/host/driver.h"

#include "base/error.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OLDEST_ARCHITECTURE 80

Driver cattn_driver;

/* Written once. A failure is kept, so that every later call can give the reason again. */
static struct {
    cattn_status status;
    char reason[256];
    Gpu *gpus;
    int count;
} machine;

cattn_status cattn_driver_failure(CUresult result, const char *action) {
    const char *text = NULL;
    cattn_driver.cuGetErrorString(result, &text);
    return FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? CATTN_OUT_OF_MEMORY : CATTN_DEVICE_ERROR,
                "could not %s: %s (CUDA error %d)", action, text ? text : "unknown", (int)result);
}

bool cattn_is_capturing(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cattn_driver.cuStreamIsCapturing(stream, &status);
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

static cattn_status open_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(CATTN_DEVICE_ERROR, "no NVIDIA driver is installed: %s", dlerror());

#define QUOTE(name) #name
#define LIST_FUNCTION(name) {QUOTE(name), (void *)&cattn_driver.name},
    const struct {
        const char *name;
        void *slot;
    } functions[] = {DRIVER_FUNCTIONS(LIST_FUNCTION)};
    bool complete = true;
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        void *address = dlsym(library, functions[i].name);
        memcpy(functions[i].slot, &address, sizeof address);
        complete = complete && address;
    }

    int version = 0;
    if (cattn_driver.cuDriverGetVersion)
        cattn_driver.cuDriverGetVersion(&version);
    if (!complete || version / 1000 < CUDA_VERSION / 1000)
        return FAIL(CATTN_DEVICE_ERROR,
                    "the NVIDIA driver supports CUDA %d.%d; this build needs one for CUDA %d",
                    version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
    return cattn_driver_status(cattn_driver.cuInit(0), "start the NVIDIA driver");
}

static cattn_status read_attribute(const Gpu *gpu, CUdevice_attribute attribute, int *value) {
    return cattn_driver_status(cattn_driver.cuDeviceGetAttribute(value, attribute, gpu->handle),
                               "read a GPU's attributes");
}

/* CATTN_CUDA_ARCH makes a GPU act as another, so that one can test the kernels of all. */
static cattn_status act_as_another(Gpu *gpu) {
    static const struct {
        const char *name;
        int architecture, shared_bytes;
    } others[] = {{"sm_80", 80, 163 << 10},
                  {"sm_86", 86, 99 << 10},
                  {"sm_89", 89, 99 << 10},
                  {"sm_120", 120, 99 << 10}};
    const char *name = getenv("CATTN_CUDA_ARCH");
    if (!name || !*name || gpu->architecture < OLDEST_ARCHITECTURE)
        return CATTN_OK;
    for (size_t i = 0; i < sizeof others / sizeof *others; i++) {
        if (strcmp(name, others[i].name) != 0)
            continue;
        gpu->architecture = others[i].architecture;
        if (others[i].shared_bytes < gpu->shared_bytes)
            gpu->shared_bytes = others[i].shared_bytes;
        return CATTN_OK;
    }
    return FAIL(CATTN_INVALID,
                "CATTN_CUDA_ARCH is \"%s\"; it must be sm_80, sm_86, sm_89 or sm_120", name);
}

static cattn_status read_gpu(int ordinal, Gpu *gpu) {
    int major = 0, minor = 0;
    gpu->ordinal = ordinal;
    TRY(cattn_driver_status(cattn_driver.cuDeviceGet(&gpu->handle, ordinal), "open a GPU"));
    TRY(read_attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major));
    TRY(read_attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor));
    gpu->architecture = 10 * major + minor;
    TRY(read_attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &gpu->multiprocessors));
    TRY(read_attribute(gpu, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, &gpu->cache_bytes));
    TRY(read_attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                       &gpu->shared_bytes));
    TRY(read_attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
                       &gpu->all_shared_bytes));
    TRY(act_as_another(gpu));
    const char *ptx_only = getenv("CUDA_FORCE_PTX_JIT"); /* then the driver ignores the cubins */
    gpu->has_hopper_kernels =
        WITH_HOPPER && gpu->architecture == 90 && !(ptx_only && *ptx_only == '1');
    return CATTN_OK;
}

static cattn_status read_machine(void) {
    TRY(open_driver());
    TRY(cattn_driver_status(cattn_driver.cuDeviceGetCount(&machine.count), "count the GPUs"));
    if (machine.count == 0)
        return FAIL(CATTN_DEVICE_ERROR, "the NVIDIA driver finds no GPU");
    machine.gpus = calloc((size_t)machine.count, sizeof *machine.gpus);
    if (!machine.gpus)
        return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate the list of GPUs");
    for (int ordinal = 0; ordinal < machine.count; ordinal++)
        TRY(read_gpu(ordinal, &machine.gpus[ordinal]));
    return CATTN_OK;
}

static void start(void) {
    machine.status = read_machine();
    (void)snprintf(machine.reason, sizeof machine.reason, "%s", cattn_last_error());
}

cattn_status cattn_count_gpus(int32_t *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (machine.status != CATTN_OK)
        return FAIL(machine.status, "%s", machine.reason);
    *count = machine.count;
    return CATTN_OK;
}

cattn_status cattn_find_gpu(int32_t ordinal, Gpu **gpu) {
    int32_t count = 0;
    TRY(cattn_count_gpus(&count));
    if (ordinal < 0 || ordinal >= count)
        return FAIL(CATTN_INVALID, "{where->device} is %d; it must be from 0 to %d", ordinal,
                    count - 1);
    *gpu = &machine.gpus[ordinal];
    return CATTN_OK;
}

cattn_status cattn_check_architecture(const Gpu *gpu) {
    if (gpu->architecture >= OLDEST_ARCHITECTURE)
        return CATTN_OK;
    return FAIL(
        CATTN_UNSUPPORTED,
        "GPU %d has compute capability %d.%d; cattn needs 8.0 or later (A100, RTX 30 and on)",
        gpu->ordinal, gpu->architecture / 10, gpu->architecture % 10);
}

/* The context that this thread entered last, and the GPU that it is on. */
static _Thread_local struct {
    unsigned long long context;
    const Gpu *gpu;
} entered;

static cattn_status make_current(const Gpu *gpu, bool *pushed) {
    CUdevice current;
    *pushed = cattn_driver.cuCtxGetDevice(&current) != CUDA_SUCCESS || current != gpu->handle;
    if (!*pushed)
        return CATTN_OK;
    CUcontext primary;
    TRY(cattn_driver_status(cattn_driver.cuDevicePrimaryCtxRetain(&primary, gpu->handle),
                            "open the GPU's primary context"));
    return cattn_driver_status(cattn_driver.cuCtxPushCurrent(primary), "enter the GPU's context");
}

cattn_status cattn_enter_gpu(Gpu *gpu, bool *pushed) {
    unsigned long long context = 0;
    *pushed = false;
    if (cattn_driver.cuCtxGetId(NULL, &context) == CUDA_SUCCESS && entered.gpu == gpu &&
        entered.context == context)
        return CATTN_OK;
    TRY(make_current(gpu, pushed));
    CUresult result = cattn_driver.cuCtxGetId(NULL, &context);
    if (result != CUDA_SUCCESS) {
        cattn_leave_gpu(gpu, *pushed);
        return cattn_driver_failure(result, "identify the GPU's context");
    }
    entered.context = context;
    entered.gpu = gpu;
    return CATTN_OK;
}

unsigned long long cattn_entered_context(void) {
    return entered.context;
}

void cattn_leave_gpu(Gpu *gpu, bool pushed) {
    if (!pushed)
        return;
    CUcontext primary;
    cattn_driver.cuCtxPopCurrent(&primary);
    /* The first reference is kept, or the context could end with our work still in it. */
    if (atomic_exchange(&gpu->retained, true))
        cattn_driver.cuDevicePrimaryCtxRelease(gpu->handle);
}
