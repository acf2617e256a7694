/* The reference, as the API sees it. */
#include "base/backend.h"
#include "ref/reference.h"

#include <stdio.h>

static const char *kernel_name(int32_t index) {
    return index == 0 ? "reference" : NULL;
}

static cattn_status plan(const Problem *problem, const cattn_where *where, cattn_plan *plan) {
    (void)where;
    int64_t doubles = is_backward(problem) || problem->weighing ? 0 : problem->keys.tokens;
    if (wants_dcaptured(problem))
        doubles = start_of_gradient(problem->score_mod, CATTN_MAX_CAPTURED);
    plan->workspace_bytes = (size_t)doubles * sizeof(double);
    plan->kernel = kernel_name(0);
    plan->tile_queries = 1;
    plan->tile_keys = problem->keys.tokens;
    return CATTN_OK;
}

static cattn_status forward(const Problem *problem, const cattn_where *where) {
    return problem->weighing ? cattn_reference_weigh(problem)
                             : cattn_reference_forward(problem, where);
}

/* It looks at every element, and so needs no summaries. */
static size_t summary_bytes(const cattn_tensor *tensor) {
    (void)tensor;
    return 0;
}

static size_t mask_mod_summary_bytes(const Problem *problem) {
    (void)problem;
    return 0;
}

static cattn_status count_devices(int32_t *count) {
    *count = 1;
    return CATTN_OK;
}

static cattn_status describe_device(const cattn_where *where, cattn_device *device) {
    (void)where;
    (void)snprintf(device->name, sizeof device->name, "reference in double");
    (void)snprintf(device->architecture, sizeof device->architecture, "portable");
    device->processors = 1;
    return CATTN_OK;
}

static cattn_status preload(const cattn_where *where) {
    (void)where;
    return CATTN_OK;
}

const Backend cattn_reference_backend = {
    .on_host = true,
    .plan = plan,
    .forward = forward,
    .plan_backward = plan,
    .backward = cattn_reference_backward,
    .summary_bytes = summary_bytes,
    .mask_mod_summary_bytes = mask_mod_summary_bytes,
    .append = cattn_reference_append,
    .merge = cattn_reference_merge,
    .quantize = cattn_reference_quantize,
    .count_devices = count_devices,
    .describe_device = describe_device,
    .kernel_name = kernel_name,
    .preload = preload,
};
