/* Stands between the program and the library, by the linker's --wrap. It commits the fault that
 * CATTN_TEST_FAULT names. With CATTN_TEST_GPU set, it shows one GPU, whose work the CPU does. */
#include "fake_gpu.h"

#include <cattn.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define WRAP(name)                                                                                 \
    __typeof__(cattn_##name) real_##name __asm__("__real_cattn_" #name);                           \
    __typeof__(cattn_##name) wrapped_##name __asm__("__wrap_cattn_" #name)

WRAP(forward);
WRAP(plan_forward);
WRAP(backward);
WRAP(plan_backward);
WRAP(plan_summary);
WRAP(summarize);
WRAP(append);
WRAP(quantize);
WRAP(merge);
WRAP(count_devices);
WRAP(describe_device);

static bool is_fault(const char *name) {
    const char *fault = getenv("CATTN_TEST_FAULT");
    return fault && strcmp(fault, name) == 0;
}

static cattn_where on_cpu(const cattn_where *where) {
    cattn_where moved = *where;
    moved.backend = CATTN_CPU;
    moved.stream = NULL;
    return moved;
}

cattn_status wrapped_count_devices(cattn_backend backend, int32_t *count) {
    return real_count_devices(getenv("CATTN_TEST_GPU") ? CATTN_CPU : backend, count);
}

cattn_status wrapped_describe_device(const cattn_where *where, cattn_device *device) {
    cattn_where moved = on_cpu(where);
    return real_describe_device(&moved, device);
}

cattn_status wrapped_plan_forward(const cattn_attention *problem, const cattn_where *where,
                                  cattn_plan *plan) {
    cattn_where moved = on_cpu(where);
    if (is_fault("refuses"))
        return CATTN_UNSUPPORTED;
    return real_plan_forward(problem, &moved, plan);
}

cattn_status wrapped_plan_backward(const cattn_attention *problem, const cattn_gradients *gradients,
                                   const cattn_where *where, cattn_plan *plan) {
    cattn_where moved = on_cpu(where);
    if (is_fault("refuses-backward"))
        return CATTN_UNSUPPORTED;
    return real_plan_backward(problem, gradients, &moved, plan);
}

#define TO_HOST(pointer) ((pointer) = (void *)other_address((uintptr_t)(pointer)))

static void to_host(cattn_attention *problem, cattn_where *where) {
    cattn_tensor *tensors[] = {&problem->q,      &problem->k,          &problem->v,
                               &problem->out,    &problem->lse,        &problem->mask,
                               &problem->bias,   &problem->block_mask, &problem->alibi,
                               &problem->sinks,  &problem->k_scale,    &problem->v_scale,
                               &problem->q_scale};
    for (size_t i = 0; i < sizeof tensors / sizeof(void *); i++)
        TO_HOST(tensors[i]->data);
    TO_HOST(problem->q_offsets);
    TO_HOST(problem->k_offsets);
    TO_HOST(problem->q_lengths);
    TO_HOST(problem->k_lengths);
    TO_HOST(problem->page_table);
    TO_HOST(problem->mask_summary);
    TO_HOST(problem->bias_summary);
    TO_HOST(problem->dropout_offset_at);
    TO_HOST(where->workspace);
    *where = on_cpu(where);
}

cattn_status wrapped_plan_summary(const cattn_tensor *tensor, const cattn_where *where,
                                  size_t *bytes) {
    cattn_where moved = on_cpu(where);
    return real_plan_summary(tensor, &moved, bytes);
}

cattn_status wrapped_summarize(const cattn_tensor *tensor, void *summary, size_t bytes,
                               const cattn_where *where) {
    cattn_tensor given = *tensor;
    cattn_where moved = on_cpu(where);
    if (where->backend == CATTN_CUDA) {
        TO_HOST(given.data);
        TO_HOST(summary);
    }
    cattn_status status = real_summarize(&given, summary, bytes, &moved);
    if (summary && is_fault("summary"))
        *(char *)summary = 0;
    return status;
}

cattn_status wrapped_append(const cattn_attention *problem, const cattn_new_tokens *tokens,
                            const cattn_where *where) {
    cattn_attention spoiled = *problem;
    cattn_new_tokens given = *tokens;
    cattn_where moved = *where;
    if (where->backend == CATTN_CUDA) {
        to_host(&spoiled, &moved);
        TO_HOST(given.k.data);
        TO_HOST(given.v.data);
    }
    if (is_fault("appends-no-values"))
        given.v = spoiled.v = (cattn_tensor){0};
    if (is_fault("one-v-scale"))
        spoiled.v_scale.stride[1] = 0;
    return real_append(&spoiled, &given, &moved);
}

cattn_status wrapped_quantize(const cattn_quantization *quantization, const cattn_where *where) {
    cattn_quantization given = *quantization;
    cattn_where moved = on_cpu(where);
    if (where->backend == CATTN_CUDA) {
        TO_HOST(given.input.data);
        TO_HOST(given.out.data);
        TO_HOST(given.scale.data);
    }
    given.rotate = is_fault("rotates");
    return real_quantize(&given, &moved);
}

cattn_status wrapped_merge(const cattn_parts *parts, const cattn_where *where) {
    cattn_tensor tensors[] = {parts->outs[0], parts->outs[1], parts->lses[0],
                              parts->lses[1], parts->out,     parts->lse};
    for (size_t i = 0; where->backend == CATTN_CUDA && i < sizeof tensors / sizeof *tensors; i++)
        TO_HOST(tensors[i].data);
    cattn_parts given = {sizeof given, is_fault("merges-one-part") ? 1 : 2,
                         tensors,      tensors + 2,
                         tensors[4],   tensors[5]};
    cattn_where moved = on_cpu(where);
    return real_merge(&given, &moved);
}

static void spoil_scale(cattn_attention *problem) {
    problem->scale =
        (problem->q.dtype == CATTN_F32 ? 1.0001 : 1.1) / sqrt((double)problem->q.shape[3]);
}

static void spoil_problem(cattn_attention *problem) {
    if (is_fault("scale"))
        spoil_scale(problem);
    if (is_fault("window"))
        problem->window_left++;
    if (is_fault("reads-padding"))
        problem->k_lengths = NULL;
    if (is_fault("skips-column")) {
        problem->v.shape[3]--;
        problem->out.shape[3]--;
    }
    if (is_fault("no-lse"))
        problem->lse = (cattn_tensor){0};
    if (is_fault("ignores-block-mask"))
        problem->block_mask = (cattn_tensor){0};
    if (is_fault("one-slope"))
        problem->alibi.stride[1] = 0;
    if (is_fault("one-q-scale"))
        problem->q_scale.stride[2] = 0;
    if (is_fault("ignores-offset"))
        problem->dropout_offset_at = NULL;
}

/* Of a contiguous 16-bit tensor with one sequence. Causal rows are smallest there. */
static void spoil_last_rows(const cattn_tensor *tensor, const char *fault, float factor) {
    enum { ROWS = 64 };
    if (!is_fault(fault))
        return;
    int64_t count = tensor->shape[1] * tensor->stride[1];
    for (int64_t i = count - ROWS * tensor->stride[1]; i < count; i++) {
        uint16_t *element = (uint16_t *)tensor->data + i;
        float value;
        cattn_convert(&value, CATTN_F32, element, (cattn_dtype)tensor->dtype, 1);
        value *= factor;
        cattn_convert(element, (cattn_dtype)tensor->dtype, &value, CATTN_F32, 1);
    }
}

static void spoil_result(const cattn_attention *problem, const cattn_where *where) {
    static unsigned char calls;
    unsigned char *out = problem->out.data;
    spoil_last_rows(&problem->out, "last-out", 0.9375F);
    if (is_fault("lse"))
        *(float *)problem->lse.data += 1e-3F;
    if (is_fault("first-element"))
        *(float *)out += 1e-2F;
    if (is_fault("overrun"))
        out[-1] = 0;
    if (is_fault("workspace-overrun"))
        ((char *)where->workspace)[where->workspace_bytes] = 0;
    if (is_fault("unsteady"))
        out[0] ^= calls++ % 2;
    if (is_fault("dirty-tail"))
        ((float *)out)[(problem->out.shape[1] - 1) * problem->out.stride[1]] = 1;
}

cattn_status wrapped_forward(const cattn_attention *problem, const cattn_where *where) {
    if (where->backend == CATTN_REFERENCE)
        return real_forward(problem, where);
    cattn_attention spoiled = *problem;
    cattn_where moved = *where;
    if (where->backend == CATTN_CUDA)
        to_host(&spoiled, &moved);
    spoil_problem(&spoiled);
    cattn_status status = real_forward(&spoiled, &moved);
    spoil_result(&spoiled, &moved);
    return status;
}

static void spoil_gradients(const cattn_gradients *gradients, const cattn_where *where) {
    static unsigned char calls;
    spoil_last_rows(&gradients->dq, "last-dq", 0.875F);
    spoil_last_rows(&gradients->dk, "last-dk", 0);
    spoil_last_rows(&gradients->dv, "last-dv", 0);
    if (is_fault("first-dv"))
        *(float *)gradients->dv.data += 1e-2F;
    if (is_fault("first-dsink"))
        *(float *)gradients->dsinks.data += 1e-2F;
    if (is_fault("dbias-overrun"))
        ((char *)gradients->dbias.data)[-1] = 0;
    if (is_fault("dq-overrun"))
        ((char *)gradients->dq.data)[-1] = 0;
    if (is_fault("backward-workspace-overrun"))
        ((char *)where->workspace)[where->workspace_bytes] = 0;
    if (is_fault("unsteady-dq") || (is_fault("unsteady-unless-asked") && !gradients->deterministic))
        *(unsigned char *)gradients->dq.data ^= calls++ % 2;
    if (is_fault("dirty-dk-tail"))
        ((float *)gradients->dk.data)[(gradients->dk.shape[1] - 1) * gradients->dk.stride[1]] = 1;
}

/* The other gradients stay as they are. */
static void keep_first_sequence_in_dbias(cattn_attention p, cattn_gradients g) {
    cattn_tensor *tensors[] = {&p.q, &p.k, &p.v, &p.out, &p.lse, &g.dout, &g.dq, &g.dk, &g.dv};
    for (size_t i = 0; i < sizeof tensors / sizeof(void *); i++)
        tensors[i]->shape[0] = 1;
    p.sequences = 1;
    real_backward(&p, &g, NULL);
}

cattn_status wrapped_backward(const cattn_attention *problem, const cattn_gradients *gradients,
                              const cattn_where *where) {
    if (where->backend == CATTN_REFERENCE)
        return real_backward(problem, gradients, where);
    cattn_attention spoiled = *problem;
    cattn_gradients given = *gradients;
    cattn_where moved = *where;
    if (where->backend == CATTN_CUDA) {
        to_host(&spoiled, &moved);
        cattn_tensor *tensors[] = {&given.dout, &given.dlse,  &given.dq,    &given.dk,
                                   &given.dv,   &given.dbias, &given.dsinks};
        for (size_t i = 0; i < sizeof tensors / sizeof(void *); i++)
            TO_HOST(tensors[i]->data);
    }
    if (is_fault("backward-scale"))
        spoil_scale(&spoiled);
    if (is_fault("ignores-dlse"))
        given.dlse = (cattn_tensor){0};
    if (is_fault("backward-seed"))
        spoiled.dropout_seed++;
    cattn_status status = real_backward(&spoiled, &given, &moved);
    if (is_fault("dbias-of-one-sequence"))
        keep_first_sequence_in_dbias(spoiled, given);
    spoil_gradients(&given, &moved);
    return status;
}
