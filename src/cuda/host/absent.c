/* The CUDA back end of a build without CUDA: every call says so, and how to get it. */
#include "base/backend.h"
#include "base/error.h"

static cattn_status refuse(void) {
    return FAIL(CATTN_UNSUPPORTED,
                "this build of cattn has no CUDA support; put nvcc from CUDA 13.0 or later on PATH "
                "and build again (for Python: pip install --force-reinstall --no-cache-dir .)");
}

static cattn_status plan(const Problem *problem, const cattn_where *where, cattn_plan *plan) {
    (void)problem, (void)where, (void)plan;
    return refuse();
}

static cattn_status append(const Append *append, const cattn_where *where) {
    (void)append, (void)where;
    return refuse();
}

static cattn_status merge(const Merge *merge, const cattn_where *where) {
    (void)merge, (void)where;
    return refuse();
}

static cattn_status quantize(const Quantization *quantization, const cattn_where *where) {
    (void)quantization, (void)where;
    return refuse();
}

static cattn_status count_devices(int32_t *count) {
    *count = 0;
    return refuse();
}

static cattn_status describe_device(const cattn_where *where, cattn_device *device) {
    (void)where, (void)device;
    return refuse();
}

static const char *kernel_name(int32_t index) {
    (void)index;
    return NULL;
}

static cattn_status preload(const cattn_where *where) {
    (void)where;
    return refuse();
}

/* With no plan that succeeds, it needs none of the steps that follow one. */
const Backend cattn_cuda_backend = {
    .plan = plan,
    .plan_backward = plan,
    .append = append,
    .merge = merge,
    .quantize = quantize,
    .count_devices = count_devices,
    .describe_device = describe_device,
    .kernel_name = kernel_name,
    .preload = preload,
};
