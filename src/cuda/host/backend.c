/* The CUDA back end's entry points. */
#include "base/backend.h"

#include "base/error.h"
#include "cuda/host/cache.h"
#include "cuda/host/enqueue.h"
#include "cuda/host/fp8.h"
#include "cuda/host/launch.h"
#include "cuda/host/merge.h"
#include "cuda/host/modifiers.h"
#include "cuda/host/validate.h"

#include <stdio.h>

/* `run` follows `plan` on the same thread. A job without a workspace is then already complete,
 * which a small call's host time shows. */
static _Thread_local Job planned;

static cattn_status plan(const Problem *problem, const cattn_where *where, cattn_plan *plan) {
    TRY(cattn_find_gpu(where->device, &planned.gpu));
    TRY(cattn_check_architecture(planned.gpu));
    TRY(cattn_arrange_job(problem, where->spare_multiprocessors, NULL, &planned));
    const Kernel *kernel = planned.decoding.kernel   ? planned.decoding.kernel
                           : planned.of_short.kernel ? planned.of_short.kernel
                                                     : planned.launches[0].choice.kernel;
    plan->workspace_bytes = planned.workspace.used;
    plan->kernel = kernel->name;
    plan->tile_queries = kernel->variant.tile_queries;
    plan->tile_keys = kernel->variant.tile_keys;
    return CATTN_OK;
}

static bool reuse_plan(const Problem *problem) {
    return cattn_move_job(problem, &planned);
}

static size_t workspace_bound(void) {
    return cattn_workspace_bound(&planned);
}

static cattn_status run(const Problem *problem, const cattn_where *where) {
    Job *job = &planned;
    if (where->workspace_bytes)
        TRY(cattn_arrange_job(problem, where->spare_multiprocessors, where->workspace, job));
    bool pushed;
    TRY(cattn_enter_gpu(job->gpu, &pushed));
    cattn_status status = cattn_validate(problem, where, job->gpu);
    if (status == CATTN_OK)
        status = cattn_enqueue_job(problem, job, where->stream);
    cattn_leave_gpu(job->gpu, pushed);
    return status;
}

static cattn_status enter(const cattn_where *where, Gpu **gpu, bool *pushed) {
    TRY(cattn_find_gpu(where->device, gpu));
    TRY(cattn_check_architecture(*gpu));
    return cattn_enter_gpu(*gpu, pushed);
}

static cattn_status summarize(const cattn_tensor *tensor, void *summary, const cattn_where *where) {
    Gpu *gpu;
    bool pushed;
    TRY(enter(where, &gpu, &pushed));
    cattn_status status = cattn_check_pointer("mask_or_bias", tensor->data, gpu, where->stream);
    if (status == CATTN_OK)
        status = cattn_check_pointer("summary", summary, gpu, where->stream);
    if (status == CATTN_OK)
        status = cattn_launch_summarize(tensor, summary, gpu, where->stream);
    cattn_leave_gpu(gpu, pushed);
    return status;
}

static cattn_status summarize_mask_mod(const Problem *problem, void *summary,
                                       const cattn_where *where) {
    Gpu *gpu;
    bool pushed;
    TRY(enter(where, &gpu, &pushed));
    cattn_status status = cattn_validate_mask_mod(problem, summary, gpu, where->stream);
    if (status == CATTN_OK)
        status = cattn_launch_classify(problem, summary, true, gpu, where->stream);
    cattn_leave_gpu(gpu, pushed);
    return status;
}

static cattn_status append(const Append *append, const cattn_where *where) {
    Gpu *gpu;
    bool pushed;
    TRY(enter(where, &gpu, &pushed));
    cattn_status status = cattn_validate_append(append, gpu, where->stream);
    if (status == CATTN_OK)
        status = cattn_launch_append(append, NULL, gpu, where->stream);
    cattn_leave_gpu(gpu, pushed);
    return status;
}

static cattn_status merge(const Merge *merge, const cattn_where *where) {
    Gpu *gpu;
    bool pushed;
    TRY(enter(where, &gpu, &pushed));
    cattn_status status = cattn_validate_merge(merge, gpu, where->stream);
    if (status == CATTN_OK)
        status = cattn_launch_merge(merge, gpu, where->stream);
    cattn_leave_gpu(gpu, pushed);
    return status;
}

static cattn_status quantize(const Quantization *quantization, const cattn_where *where) {
    Gpu *gpu;
    bool pushed;
    TRY(enter(where, &gpu, &pushed));
    cattn_status status = cattn_validate_quantization(quantization, gpu, where->stream);
    if (status == CATTN_OK)
        status = cattn_launch_quantize(quantization, gpu, where->stream);
    cattn_leave_gpu(gpu, pushed);
    return status;
}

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
    return index < cattn_attention_kernel_count ? cattn_attention_kernels[index].name : NULL;
}

static cattn_status preload(const cattn_where *where) {
    Gpu *gpu;
    bool pushed;
    TRY(enter(where, &gpu, &pushed));
    cattn_status status = cattn_load_all_kernels(gpu);
    cattn_leave_gpu(gpu, pushed);
    return status;
}

const Backend cattn_cuda_backend = {
    .plan = plan,
    .forward = run,
    .reuse_plan = reuse_plan,
    .plan_backward = plan,
    .backward = run,
    .workspace_bound = workspace_bound,
    .summary_bytes = cattn_cuda_summary_bytes,
    .summarize = summarize,
    .mask_mod_summary_bytes = cattn_mask_mod_summary_bytes,
    .summarize_mask_mod = summarize_mask_mod,
    .append = append,
    .merge = merge,
    .quantize = quantize,
    .count_devices = cattn_count_gpus,
    .describe_device = describe_device,
    .kernel_name = kernel_name,
    .preload = preload,
};
