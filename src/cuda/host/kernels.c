#include "cuda/host/kernels.h"

#include "base/error.h"

#include <pthread.h>

/* The assembler reads IMAGE_FOLDER/name.fatbin, which the build made, into cattn_image_name. */
#define EMBED_AS_IS(name)                                                                          \
    __asm__(".pushsection .rodata\n.balign 16\n"                                                   \
            "cattn_image_" #name ": .incbin \"" IMAGE_FOLDER "/" #name ".fatbin\"\n.popsection");  \
    extern const char cattn_image_##name[] __attribute__((visibility("hidden")));
#define EMBED(name) EMBED_AS_IS(name)
#define IMAGE_AS_IS(kernel) .name = #kernel, .image = cattn_image_##kernel
#define IMAGE(kernel) IMAGE_AS_IS(kernel)
#define PLAIN_NAME(part, dtype, dim, value_dim, queries, keys, ...)                                \
    sm90_##part##_##dtype##_d##dim##_v##value_dim##_q##queries##_k##keys
#define JOIN_AS_IS(a, b) a##b
#define JOIN(a, b) JOIN_AS_IS(a, b)
#define NAME_plain(...) PLAIN_NAME(__VA_ARGS__)
#define NAME_masked(...) JOIN(PLAIN_NAME(__VA_ARGS__), _masked)
#define NAME_modified(...) JOIN(PLAIN_NAME(__VA_ARGS__), _modified)
#define NAME_biased(...) JOIN(PLAIN_NAME(__VA_ARGS__), _biased)
#define NAME(part, features, ...) NAME_##features(part, __VA_ARGS__)
#define EMBED_BOTH(name) EMBED(name##_bf16) EMBED(name##_fp16)

EMBED(planner)
EMBED(copy)
EMBED(summarize)
EMBED_BOTH(prepare)
EMBED_BOTH(gather)
EMBED_BOTH(dsinks)
EMBED_BOTH(sm90_dbias)
EMBED_BOTH(add_splits)
#define VARIANT(part, features, ...)                                                               \
    EMBED(NAME(part, features, bf16, __VA_ARGS__)) EMBED(NAME(part, features, fp16, __VA_ARGS__))
#include "cuda/abi/variants.def"
#undef VARIANT

#define BOTH(index, name, ...)                                                                     \
    [index] = {IMAGE(name##_bf16), __VA_ARGS__}, [(index) + 1] = {IMAGE(name##_fp16), __VA_ARGS__}
Kernel cattn_helper_kernels[] = {
    [PLANNER] = {IMAGE(planner), .threads = PLANNER_THREADS},
    [COPY] = {IMAGE(copy), .threads = COPY_THREADS},
    [SUMMARIZE] = {IMAGE(summarize), .threads = SUMMARIZE_THREADS},
    BOTH(PREPARE, prepare, .threads = PREPARE_THREADS),
    BOTH(GATHER, gather, .threads = GATHER_THREADS),
    BOTH(DSINKS, dsinks, .threads = DSINKS_THREADS),
    BOTH(DBIAS, sm90_dbias, .threads = DBIAS_THREADS, .shared_bytes = SM90_SHARED_BYTES),
    BOTH(ADD_SPLITS, add_splits, .threads = ADD_SPLITS_THREADS),
};

#define FEATURES_plain PLAIN
#define FEATURES_masked MASKED
#define FEATURES_modified MODIFIED
#define FEATURES_biased BIASED
#define PART_forward FORWARD
#define PART_backward_dq BACKWARD_DQ
#define PART_backward_dkv BACKWARD_DKV
#define PART_backward_dk BACKWARD_DK
#define PART_backward_dv BACKWARD_DV
#define PART_backward_dqkv BACKWARD_DQKV
#define THREADS(part, dim, value_dim, queries, keys, ...)                                          \
    ((1 + (ROWS_ARE_KEYS(part) * (keys) + !ROWS_ARE_KEYS(part) * (queries)) / GROUP_ROWS) *        \
     GROUP_THREADS)
#define ENTRY(part, features, word, dtype, ...)                                                    \
    {IMAGE(NAME(part, features, word, __VA_ARGS__)), .threads = THREADS(PART_##part, __VA_ARGS__), \
     .shared_bytes = SM90_SHARED_BYTES,                                                            \
     .variant = {PART_##part, FEATURES_##features, dtype, __VA_ARGS__}},
#define VARIANT(part, features, ...)                                                               \
    ENTRY(part, features, bf16, CATTN_BF16, __VA_ARGS__)                                           \
    ENTRY(part, features, fp16, CATTN_F16, __VA_ARGS__)
Kernel cattn_attention_kernels[] = {
#include "cuda/abi/variants.def"
};
const int cattn_attention_kernel_count = sizeof cattn_attention_kernels / sizeof(Kernel);

cattn_status cattn_check_architecture(const Gpu *gpu) {
    if (gpu->architecture == 90)
        return CATTN_OK;
    return FAIL(CATTN_UNSUPPORTED,
                "GPU %d has compute capability %d.%d; cattn's kernels need 9.0 (H100, H200)",
                gpu->ordinal, gpu->architecture / 10, gpu->architecture % 10);
}

/* A library belongs to no context, so one load serves them all. */
static cattn_status load_now(Kernel *kernel, const Gpu *gpu) {
    if (!kernel->handle) {
        CUlibrary library;
        TRY(cattn_driver_status(
            cattn_driver.cuLibraryLoadData(&library, kernel->image, NULL, NULL, 0, NULL, NULL, 0),
            "load a kernel"));
        TRY(cattn_driver_status(
            cattn_driver.cuLibraryGetKernel(&kernel->handle, library, kernel->name),
            "find a kernel in its image"));
    }
    CUfunction function;
    TRY(cattn_driver_status(cattn_driver.cuKernelGetFunction(&function, kernel->handle),
                            "load a kernel onto the GPU"));
    return cattn_driver_status(
        cattn_driver.cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                          kernel->shared_bytes, kernel->handle, gpu->handle),
        "reserve a kernel's shared memory");
}

static cattn_status load(Kernel *kernel, const Gpu *gpu) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    uint64_t bit = gpu->ordinal < 64 ? (uint64_t)1 << gpu->ordinal : 0;
    if (atomic_load(&kernel->ready) & bit)
        return CATTN_OK;
    pthread_mutex_lock(&lock);
    cattn_status status = load_now(kernel, gpu);
    if (status == CATTN_OK)
        atomic_fetch_or(&kernel->ready, bit);
    pthread_mutex_unlock(&lock);
    return status;
}

cattn_status cattn_load_all_kernels(const Gpu *gpu) {
    for (int i = 0; i < cattn_attention_kernel_count; i++)
        TRY(load(&cattn_attention_kernels[i], gpu));
    for (int i = 0; i < HELPERS; i++)
        TRY(load(&cattn_helper_kernels[i], gpu));
    return CATTN_OK;
}

/* The driver would look this up at each launch, more slowly than a thread can remember it. */
static cattn_status find_function(Kernel *kernel, const Gpu *gpu, CUfunction *function) {
    static _Thread_local struct {
        const Kernel *kernel;
        unsigned long long context;
        CUfunction function;
    } latest;
    unsigned long long context = 0;
    TRY(cattn_driver_status(cattn_driver.cuCtxGetId(NULL, &context), "identify the GPU's context"));
    if (latest.kernel != kernel || latest.context != context) {
        latest.kernel = NULL;
        TRY(load(kernel, gpu));
        TRY(cattn_driver_status(cattn_driver.cuKernelGetFunction(&latest.function, kernel->handle),
                                "load a kernel onto the GPU"));
        latest.kernel = kernel;
        latest.context = context;
    }
    *function = latest.function;
    return CATTN_OK;
}

cattn_status cattn_launch(Kernel *kernel, const Gpu *gpu, CUstream stream, int64_t blocks,
                          void *params) {
    CUfunction function;
    TRY(find_function(kernel, gpu, &function));
    /* Our kernels order themselves after their predecessors, so their start-up can overlap those.
     */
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
                             .numAttrs = 1};
    return cattn_driver_status(cattn_driver.cuLaunchKernelEx(&launch, function, &params, NULL),
                               "launch a kernel");
}
