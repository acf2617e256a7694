/* The CPU back end, as the API sees it. */
#include "base/backend.h"
#include "base/error.h"
#include "cpu/append.h"
#include "cpu/backward.h"
#include "cpu/dequantize.h"
#include "cpu/forward.h"
#include "cpu/levels.h"
#include "cpu/mask_summary.h"
#include "cpu/merge.h"
#include "cpu/pool.h"
#include "cpu/quantize.h"
#include "cpu/summarize.h"
#include "cpu/system.h"
#include "cpu/tiles.h"
#include "cpu/weights.h"

#include <stdio.h>
#include <stdlib.h>

/* bf16 could not hold a cache's elements times the scales of their blocks. */
static cattn_status find_forward_kernels(const Problem *problem, const Kernels **kernels) {
    bool needs_floats = problem->pages.has_scale_blocks || has_quant_blocks(problem->k.dtype) ||
                        has_quant_blocks(problem->v.dtype);
    return cattn_current_cpu_kernels(needs_floats ? CATTN_F32 : working_dtype(problem), kernels);
}

static cattn_status plan(const Problem *problem, const cattn_where *where, cattn_plan *plan) {
    const Kernels *kernels;
    TRY(find_forward_kernels(problem, &kernels));
    Problem dequantized;
    if (has_fp8_queries(problem)) {
        plan->workspace_bytes = cattn_describe_dequantized(problem, NULL, &dequantized);
        problem = &dequantized;
    }
    plan->workspace_bytes += (problem->weighing ? cattn_cpu_weigh_bytes
                                                : cattn_cpu_forward_bytes)(problem, kernels, where);
    plan->kernel = kernels->forward_name;
    plan->tile_queries = kernels->tile_rows;
    plan->tile_keys = kernels->block_keys;
    if (!problem->weighing && !cattn_needs_tiles(problem, kernels)) {
        plan->kernel = float_kernels(kernels)->decode_name;
        plan->tile_queries = problem->queries.tokens * (problem->heads / problem->kv_heads);
        plan->tile_keys = decode_block_keys(problem);
    }
    return CATTN_OK;
}

static void run_pass(const Problem *problem, const Kernels *kernels, const cattn_where *where) {
    (problem->weighing ? cattn_cpu_weigh : cattn_cpu_forward)(problem, kernels, where);
}

static cattn_status forward(const Problem *problem, const cattn_where *where) {
    const Kernels *kernels;
    TRY(find_forward_kernels(problem, &kernels));
    if (!has_fp8_queries(problem)) {
        run_pass(problem, kernels, where);
        return CATTN_OK;
    }
    Problem dequantized;
    size_t taken = cattn_describe_dequantized(problem, where->workspace, &dequantized);
    cattn_where rest = *where;
    rest.workspace = (char *)where->workspace + taken;
    rest.workspace_bytes -= taken;
    cattn_dequantize(problem, &dequantized, kernels, where);
    run_pass(&dequantized, kernels, &rest);
    return CATTN_OK;
}

static cattn_status plan_backward(const Problem *problem, const cattn_where *where,
                                  cattn_plan *plan) {
    const Kernels *kernels;
    TRY(cattn_current_cpu_kernels(problem->q.dtype, &kernels));
    plan->workspace_bytes = cattn_cpu_backward_bytes(problem, kernels, where);
    kernels = backward_kernels(kernels);
    plan->kernel = kernels->backward_name;
    plan->tile_queries = kernels->tile_rows;
    plan->tile_keys = kernels->backward_block_keys;
    return CATTN_OK;
}

static cattn_status backward(const Problem *problem, const cattn_where *where) {
    const Kernels *kernels;
    TRY(cattn_current_cpu_kernels(problem->q.dtype, &kernels));
    cattn_cpu_backward(problem, kernels, where);
    return CATTN_OK;
}

static cattn_status append(const Append *append, const cattn_where *where) {
    const Kernels *kernels;
    TRY(cattn_current_cpu_kernels(CATTN_F32, &kernels));
    cattn_cpu_append(append, kernels, where);
    return CATTN_OK;
}

static cattn_status merge(const Merge *merge, const cattn_where *where) {
    const Kernels *kernels;
    TRY(cattn_current_cpu_kernels(CATTN_F32, &kernels));
    cattn_cpu_merge(merge, kernels, where);
    return CATTN_OK;
}

static cattn_status quantize(const Quantization *quantization, const cattn_where *where) {
    const Kernels *kernels;
    TRY(cattn_current_cpu_kernels(CATTN_F32, &kernels));
    cattn_cpu_quantize(quantization, kernels, where);
    return CATTN_OK;
}

static cattn_status count_devices(int32_t *count) {
    *count = 1;
    return CATTN_OK;
}

static cattn_status describe_device(const cattn_where *where, cattn_device *device) {
    const Level *level;
    TRY(cattn_current_cpu_level(&level));
    cattn_processor_name(device->name, sizeof device->name);
    (void)snprintf(device->architecture, sizeof device->architecture, "%s", level->name);
    device->memory_bytes = cattn_memory_bytes();
    device->processors = cattn_count_threads(where);
    return CATTN_OK;
}

static const char *kernel_name(int32_t index) {
    const Level *level;
    for (int32_t i = 0; (level = cattn_cpu_level(i)); i++) {
        const Kernels *own = level->bf16_kernels;
        const char *names[] = {own->forward_name, own->backward_name, own->decode_name};
        int32_t count = own->decode_name ? 3 : 2;
        if (index < count)
            return names[index];
        index -= count;
    }
    return NULL;
}

static void do_nothing(void *argument, int32_t index) {
    (void)argument, (void)index;
}

static cattn_status preload(const cattn_where *where) {
    const Level *level;
    TRY(cattn_current_cpu_level(&level));
    cattn_run_in_parallel(where, cattn_count_threads(where), do_nothing, NULL);
    return CATTN_OK;
}

static size_t summary_bytes(const cattn_tensor *tensor) {
    return (size_t)cattn_count_cells(tensor);
}

static cattn_status summarize(const cattn_tensor *tensor, void *summary, const cattn_where *where) {
    cattn_cpu_summarize(tensor, summary, where);
    return CATTN_OK;
}

static cattn_status summarize_mask_mod(const Problem *problem, void *summary,
                                       const cattn_where *where) {
    const Kernels *kernels;
    TRY(cattn_current_cpu_kernels(CATTN_F32, &kernels));
    size_t bytes = cattn_mask_scan_bytes(problem);
    void *memory = aligned_alloc(CACHE_LINE, bytes);
    if (!memory)
        return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate %zu bytes for a summary", bytes);
    cattn_summarize_mask(problem, NULL, kernels, summary, memory, where);
    free(memory);
    return CATTN_OK;
}

const Backend cattn_cpu_backend = {
    .on_host = true,
    .plan = plan,
    .forward = forward,
    .plan_backward = plan_backward,
    .backward = backward,
    .summary_bytes = summary_bytes,
    .summarize = summarize,
    .mask_mod_summary_bytes = cattn_mask_summary_bytes,
    .summarize_mask_mod = summarize_mask_mod,
    .append = append,
    .merge = merge,
    .quantize = quantize,
    .count_devices = count_devices,
    .describe_device = describe_device,
    .kernel_name = kernel_name,
    .preload = preload,
};
