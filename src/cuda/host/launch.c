#include "cuda/host/launch.h"

#include "base/error.h"

#include <pthread.h>

/* A library belongs to no context, so one load serves them all. */
static cattn_status load_now(Kernel *kernel, const char *image, const Gpu *gpu) {
    if (!kernel->library)
        TRY(cattn_driver_status(
            cattn_driver.cuLibraryLoadData(&kernel->library, image, NULL, NULL, 0, NULL, NULL, 0),
            "load a kernel"));
    if (!kernel->handle)
        TRY(cattn_driver_status(
            cattn_driver.cuLibraryGetKernel(&kernel->handle, kernel->library, kernel->name),
            "find a kernel in its image"));
    CUfunction function;
    TRY(cattn_driver_status(cattn_driver.cuKernelGetFunction(&function, kernel->handle),
                            "load a kernel onto the GPU"));
    return cattn_driver_status(
        cattn_driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                          kernel->shared_bytes, kernel->handle, gpu->handle),
        "reserve a kernel's shared memory");
}

cattn_status cattn_load(Kernel *kernel, const char *image, const Gpu *gpu) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    uint64_t bit = gpu->ordinal < 64 ? (uint64_t)1 << gpu->ordinal : 0;
    if (is_loaded(kernel, gpu))
        return CATTN_OK;
    pthread_mutex_lock(&lock);
    cattn_status status = load_now(kernel, image, gpu);
    if (status == CATTN_OK)
        atomic_fetch_or(&kernel->ready, bit);
    pthread_mutex_unlock(&lock);
    return status;
}

static cattn_status load_each(Kernel *kernels, int count, const Gpu *gpu) {
    for (Kernel *kernel = kernels; kernel < kernels + count; kernel++)
        if (kernel->name && !is_programmed(kernel) && can_run(gpu, kernel))
            TRY(cattn_load(kernel, kernel->image, gpu));
    return CATTN_OK;
}

cattn_status cattn_load_all_kernels(const Gpu *gpu) {
    TRY(load_each(cattn_attention_kernels, cattn_attention_kernel_count, gpu));
    return load_each(cattn_helper_kernels, HELPERS, gpu);
}

/* The driver would look this up at each launch, more slowly than a thread can remember it. */
static cattn_status find_function(Kernel *kernel, const Gpu *gpu, CUfunction *function) {
    enum { KEPT = 8 };
    static _Thread_local struct Found {
        const Kernel *kernel;
        unsigned long long context;
        CUfunction function;
    } recent[KEPT];
    struct Found *found = &recent[(uintptr_t)kernel / sizeof *kernel % KEPT];
    unsigned long long context = cattn_entered_context();
    if (found->kernel != kernel || found->context != context) {
        TRY(cattn_load(kernel, kernel->image, gpu));
        TRY(cattn_driver_status(cattn_driver.cuKernelGetFunction(function, kernel->handle),
                                "load a kernel onto the GPU"));
        *found = (struct Found){kernel, context, *function};
    }
    *function = found->function;
    return CATTN_OK;
}

static cattn_status launch_function(const Kernel *kernel, CUfunction function, const Gpu *gpu,
                                    CUstream stream, int64_t blocks, void **params) {
    /* Code for Hopper orders itself after its predecessor, so its start-up can overlap that. */
    bool overlaps = gpu->has_hopper_kernels && kernel->family != SM80;
    CUlaunchAttribute overlap = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                 .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig launch = {.gridDimX = (unsigned)blocks,
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = (unsigned)kernel->threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = (unsigned)kernel->shared_bytes,
                             .hStream = stream,
                             .attrs = &overlap,
                             .numAttrs = overlaps};
    return cattn_driver_status(cattn_driver.cuLaunchKernelEx(&launch, function, params, NULL),
                               "launch a kernel");
}

cattn_status cattn_launch(Kernel *kernel, const Gpu *gpu, CUstream stream, int64_t blocks,
                          void *params) {
    CUfunction function;
    TRY(find_function(kernel, gpu, &function));
    return launch_function(kernel, function, gpu, stream, blocks, &params);
}

cattn_status cattn_launch_loaded(const Kernel *kernel, const Gpu *gpu, CUstream stream,
                                 int64_t blocks, void **params) {
    CUfunction function;
    TRY(cattn_driver_status(cattn_driver.cuKernelGetFunction(&function, kernel->handle),
                            "load a kernel onto the GPU"));
    return launch_function(kernel, function, gpu, stream, blocks, params);
}
