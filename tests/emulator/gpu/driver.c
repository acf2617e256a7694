/* A CUDA driver whose GPU is emulated. Its memory is the host's, and a launch has ended when it
 * returns. tests/cli/fake_device.c describes the GPU, and tma.c makes tensor maps. */
#define _GNU_SOURCE
#include "block.h"

#include <cuda.h>

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define PATIENCE 60 /* seconds of the CPU for one block */

/* What the harness says of a kernel as it is launched. `variables` are its static shared ones. */
typedef struct Program {
    Entry *entry;
    char *variables, *variables_end;
    uint32_t seed;
    GpuMarkers *markers; /* of a kernel with a user's functions */
} Program;

/* The harness sets this. It leaves `entry` NULL if the kernel does not compile. */
void (*gpu_find_program)(const char *name, const char *ptx, Program *program);

struct CUkern_st {
    const char *name;
    unsigned most_shared_bytes;
    CUlibrary library;
};

struct CUlib_st {
    char *ptx; /* or NULL */
    struct CUkern_st kernel;
};

int gpu_libraries; /* that are loaded */

static char reason[512];

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_LAUNCH_FAILED   ? reason
            : error == CUDA_ERROR_NOT_SUPPORTED ? "not emulated"
                                                : "invalid argument";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned Flags) {
    return Flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

/* The one context is always current. */
CUresult cuCtxGetDevice(CUdevice *device) {
    return cuDeviceGet(device, 0);
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long *ctxId) {
    *ctxId = 1;
    return ctx ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr) {
    for (unsigned i = 0; i < numAttributes; i++)
        *(unsigned *)data[i] =
            ptr && attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream hStream) {
    return hStream ? CUDA_ERROR_INVALID_HANDLE : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    *captureStatus = CU_STREAM_CAPTURE_STATUS_NONE;
    return cuStreamSynchronize(hStream);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    memcpy(dstHost, (void *)srcDevice, ByteCount);
    return cuStreamSynchronize(hStream);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    memset((void *)dstDevice, uc, N);
    return cuStreamSynchronize(hStream);
}

/* ---- Kernels are known by their names. Of their images, only spliced PTX is read ------------- */

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option *jitOptions,
                           void **jitOptionsValues, unsigned numJitOptions,
                           CUlibraryOption *libraryOptions, void **libraryOptionValues,
                           unsigned numLibraryOptions) {
    (void)jitOptions, (void)jitOptionsValues, (void)libraryOptions, (void)libraryOptionValues;
    if (numJitOptions || numLibraryOptions)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!(*library = calloc(1, sizeof **library)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (strncmp(code, "//", 2) == 0)
        (*library)->ptx = strdup(code);
    __atomic_add_fetch(&gpu_libraries, 1, __ATOMIC_RELAXED);
    return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library) {
    __atomic_sub_fetch(&gpu_libraries, 1, __ATOMIC_RELAXED);
    free(library->ptx);
    free(library);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *pKernel, CUlibrary library, const char *name) {
    if (!library)
        return CUDA_ERROR_INVALID_HANDLE;
    library->kernel = (struct CUkern_st){name, 48 << 10, library};
    *pKernel = &library->kernel;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *pFunc, CUkernel kernel) {
    *pFunc = (CUfunction)kernel;
    return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attrib, int val, CUkernel kernel, CUdevice dev) {
    int most = 0;
    cuDeviceGetAttribute(&most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, dev);
    if (attrib != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return CUDA_ERROR_NOT_SUPPORTED;
    kernel->most_shared_bytes = val;
    return val <= most ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* ---- Launches -------------------------------------------------------------------------------- */

static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGVTALRM};
enum { SIGNALS = sizeof signals / sizeof *signals };

static void catch_signal(int number, siginfo_t *info, void *context) {
    (void)context;
    if (number == SIGSEGV || number == SIGBUS)
        fail("illegal address %p", info->si_addr);
    if (number == SIGVTALRM)
        fail("still running after %d seconds", PATIENCE);
    if (number == SIGFPE)
        fail("an integer is divided by 0");
    fail("a misaligned access, or an index beyond its array");
}

GpuRegisters gpu_registers[MOST_THREADS];
const void *gpu_second_parameter;
static GpuMarkers *markers;

void gpu_run_marker(const char *name) {
    markers(name, &gpu_registers[gpu_position.thread.x], gpu_second_parameter);
}

static void set_constants(const Program *program, uint32_t threads, const void *functions) {
    markers = program->markers;
    gpu_second_parameter = functions;
    memset(gpu_registers, GARBAGE, sizeof gpu_registers);
    for (uint32_t thread = 0; thread < threads; thread++)
        markers("CONSTANTS", &gpu_registers[thread], functions);
}

static bool run_grid(const CUlaunchConfig *config, const Program *program, const void *params) {
    struct sigevent alarm = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGVTALRM};
    alarm._sigev_un._tid = gettid();
    timer_t timer;
    bool has_timer = timer_create(CLOCK_THREAD_CPUTIME_ID, &alarm, &timer) == 0, sound = true;

    seed_chance(program->seed);
    uint32_t blocks = config->gridDimX, first = draw(blocks), step = draw(2) ? 1 : blocks - 1;
    gpu_position = (GpuPosition){.threads = {config->blockDimX}, .blocks = {blocks}};
    for (uint64_t turn = 0; turn < blocks && sound; turn++) {
        gpu_position.block.x = (first + turn * step) % blocks;
        reset_shared_memory(config->sharedMemBytes);
        if (program->variables)
            memset(program->variables, GARBAGE, program->variables_end - program->variables);
        if (has_timer)
            timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_sec = PATIENCE}, NULL);
        sound = run_block(program->entry, params);
    }
    if (has_timer)
        timer_delete(timer);
    return sound;
}

static CUresult launch(const CUlaunchConfig *config, CUkernel kernel, void **params) {
    const char *name = kernel->name;
    Program program = {0};
    gpu_find_program(name, kernel->library->ptx, &program);
    if (!program.entry) {
        (void)snprintf(reason, sizeof reason, "%s does not compile for the emulator", name);
        return CUDA_ERROR_LAUNCH_FAILED;
    }
    if (program.markers)
        set_constants(&program, config->blockDimX, params[1]);
    struct sigaction before[SIGNALS];
    struct sigaction catcher = {.sa_sigaction = catch_signal, .sa_flags = SA_SIGINFO | SA_NODEFER};
    for (int i = 0; i < SIGNALS; i++)
        sigaction(signals[i], &catcher, &before[i]);
    bool sound = run_grid(config, &program, params[0]);
    for (int i = 0; i < SIGNALS; i++)
        sigaction(signals[i], &before[i], NULL);
    if (sound)
        return CUDA_SUCCESS;
    (void)snprintf(reason, sizeof reason, "%s, %s", name, last_failure());
    return CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams,
                          void **extra) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    CUkernel kernel = (CUkernel)f;
    if (extra || config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ != 1)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (config->gridDimX - 1 >= INT32_MAX || config->blockDimX - 1 >= MOST_THREADS ||
        config->sharedMemBytes > kernel->most_shared_bytes)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    CUresult result = launch(config, kernel, kernelParams);
    pthread_mutex_unlock(&lock);
    return result;
}
