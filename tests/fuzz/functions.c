/* The library's calls that take descriptors, and where a Call keeps those. */
#include "call.h"

#include <stdio.h>

/* Whichever arrays cattn_check_indices may read, it takes a call that succeeded. With all of them
 * it repeats a call's error about an entry. */
static cattn_status with_indices_checked(cattn_status status, const cattn_attention *problem,
                                         const cattn_new_tokens *tokens) {
    if (status == CATTN_OK &&
        cattn_check_indices(problem, tokens, (uint64_t)between(0, ALL_INDEX_ARRAYS)))
        found("cattn_check_indices refuses a right call: %s", cattn_last_error());
    char message[512];
    snprintf(message, sizeof message, "%s", cattn_last_error());
    bool blames_entry = status == CATTN_INVALID && index_array_named(cattn_last_error_field()) &&
                        strstr(cattn_last_error_template(), "}[");
    if (blames_entry && (cattn_check_indices(problem, tokens, ALL_INDEX_ARRAYS) != status ||
                         strcmp(cattn_last_error(), message) != 0))
        found("cattn_check_indices does not give the error \"%s\"", message);
    return status;
}

static cattn_status forward(const Call *call, Passed passed) {
    (void)call;
    return with_indices_checked(cattn_forward(passed[PROBLEM], passed[WHERE]), passed[PROBLEM],
                                NULL);
}

static cattn_status plan_forward(Passed passed) {
    return cattn_plan_forward(passed[PROBLEM], passed[WHERE], passed[PLAN]);
}

static cattn_status backward(const Call *call, Passed passed) {
    (void)call;
    return with_indices_checked(cattn_backward(passed[PROBLEM], passed[GRADIENTS], passed[WHERE]),
                                passed[PROBLEM], NULL);
}

static cattn_status plan_backward(Passed passed) {
    return cattn_plan_backward(passed[PROBLEM], passed[GRADIENTS], passed[WHERE], passed[PLAN]);
}

static cattn_status jvp(const Call *call, Passed passed) {
    (void)call;
    return with_indices_checked(cattn_jvp(passed[PROBLEM], passed[TANGENTS], passed[WHERE]),
                                passed[PROBLEM], NULL);
}

static cattn_status plan_jvp(Passed passed) {
    return cattn_plan_jvp(passed[PROBLEM], passed[TANGENTS], passed[WHERE], passed[PLAN]);
}

static cattn_status weigh(const Call *call, Passed passed) {
    (void)call;
    return with_indices_checked(cattn_weigh(passed[PROBLEM], passed[WEIGHTS], passed[WHERE]),
                                passed[PROBLEM], NULL);
}

static cattn_status plan_weigh(Passed passed) {
    return cattn_plan_weigh(passed[PROBLEM], passed[WEIGHTS], passed[WHERE], passed[PLAN]);
}

static cattn_status append(const Call *call, Passed passed) {
    (void)call;
    return with_indices_checked(cattn_append(passed[PROBLEM], passed[TOKENS], passed[WHERE]),
                                passed[PROBLEM], passed[TOKENS]);
}

static cattn_status quantize(const Call *call, Passed passed) {
    (void)call;
    return cattn_quantize(passed[QUANTIZATION], passed[WHERE]);
}

static cattn_status merge(const Call *call, Passed passed) {
    (void)call;
    return cattn_merge(passed[PARTS], passed[WHERE]);
}

/* Whether a summary is right shows in the passes that are given one. */
static cattn_status summarize(const Call *call, Passed passed) {
    const cattn_attention *p = &call->problem;
    return cattn_summarize(passed[PROBLEM] ? &p->mask : NULL, (void *)p->mask_summary,
                           p->mask_summary_bytes, passed[WHERE]);
}

static void draw_device(Call *call) {
    call->has[DEVICE] = true;
}

static cattn_status describe_device(const Call *call, Passed passed) {
    (void)call;
    return cattn_describe_device(passed[WHERE], passed[DEVICE]);
}

static void draw_nothing(Call *call) {
    (void)call;
}

static cattn_status preload(const Call *call, Passed passed) {
    cattn_where *where = passed[WHERE];
    if (where && call->where.threads > 64) /* a thousand threads would slow every later round */
        return cattn_preload(&(cattn_where){.size = sizeof *where, .threads = 64});
    return cattn_preload(where);
}

static const Function functions[] = {
    {"cattn_forward", 14, draw_forward, forward, plan_forward},
    {"cattn_forward with new tokens", 4, draw_step, forward, plan_forward},
    {"cattn_backward", 8, draw_backward, backward, plan_backward},
    {"cattn_jvp", 5, draw_jvp, jvp, plan_jvp},
    {"cattn_weigh", 5, draw_weighing, weigh, plan_weigh},
    {"cattn_plan_forward", 1, draw_vast_problem, NULL, plan_forward},
    {"cattn_plan_backward", 1, draw_vast_problem, NULL, plan_backward},
    {"cattn_append", 4, draw_append, append, NULL},
    {"cattn_quantize", 2, draw_quantization, quantize, NULL},
    {"cattn_merge", 2, draw_merge, merge, NULL},
    {"cattn_summarize", 1, draw_summary, summarize, NULL},
    {"cattn_describe_device", 1, draw_device, describe_device, NULL},
    {"cattn_preload", 1, draw_nothing, preload, NULL},
};

const Function *some_function(void) {
    for (;;) {
        const Function *function = &functions[between(0, COUNT(functions) - 1)];
        if (between(1, functions[0].weight) <= function->weight)
            return function;
    }
}

#define DESCRIPTOR(member, fields)                                                                 \
    { offsetof(Call, member), sizeof((Call *)0)->member, fields }
static const struct {
    size_t offset, bytes;
    const Field *fields;
} descriptors[DESCRIPTORS] = {
    [PROBLEM] = DESCRIPTOR(problem, attention_fields),
    [GRADIENTS] = DESCRIPTOR(gradients, gradients_fields),
    [TANGENTS] = DESCRIPTOR(tangents, tangents_fields),
    [WEIGHTS] = DESCRIPTOR(weights, weights_fields),
    [TOKENS] = DESCRIPTOR(tokens, new_tokens_fields),
    [QUANTIZATION] = DESCRIPTOR(quantization, quantization_fields),
    [PARTS] = DESCRIPTOR(parts, parts_fields),
    [WHERE] = DESCRIPTOR(where, where_fields),
    [PLAN] = DESCRIPTOR(plan, plan_fields),
    [DEVICE] = DESCRIPTOR(device, device_fields),
};

void *descriptor_of(Call *call, int descriptor, size_t *bytes) {
    *bytes = descriptors[descriptor].bytes;
    return (char *)call + descriptors[descriptor].offset;
}

/* The parts of a merge come first, as the tensors that others may be views of. */
int list_slots(Call *call, Slot slots[MOST_SLOTS]) {
    static const Field out = {.type = "cattn_tensor", .name = "outs"};
    static const Field lse = {.type = "cattn_tensor", .name = "lses"};
    int count = 0;
    for (int part = 0; part < CATTN_MAX_PARTS; part++) {
        if (call->outs[part].shape[DIM] || call->outs[part].data || call->lses[part].data) {
            slots[count++] = (Slot){&out, &call->outs[part], PARTS};
            slots[count++] = (Slot){&lse, &call->lses[part], PARTS};
        }
    }
    for (int d = 0; d < DESCRIPTORS; d++)
        for (const Field *field = descriptors[d].fields; call->has[d] && field->name; field++)
            slots[count++] = (Slot){field, (char *)call + descriptors[d].offset + field->offset, d};
    return count;
}
