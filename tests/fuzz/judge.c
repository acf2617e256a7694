/* A call must fail with a message and write nothing, or else write the reference's numbers to its
 * outputs and nothing beside them, with the same bits on any threads. */
#include "call.h"
#include "memory.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void found(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    puts("");
    fflush(stdout);
    _Exit(EXIT_FAILURE);
}

/* The elements of each output, end to end. */
typedef struct Outputs {
    char *bytes[MOST_OUTPUTS];
} Outputs;

static Outputs gather(const Call *call) {
    Outputs outputs = {0};
    for (int i = 0; call->outputs[i]; i++) {
        const cattn_tensor *tensor = call->outputs[i];
        size_t size = (size_t)unit_bytes(tensor->dtype);
        char *to = outputs.bytes[i] =
            malloc((size_t)storage_bytes(tensor->dtype, count_elements(tensor)) + 1);
        FOR_EACH (at, tensor)
            to = (char *)memcpy(to, element_at(tensor, at), size) + size;
    }
    return outputs;
}

static void scatter(const Call *call, const Outputs *outputs) {
    for (int i = 0; call->outputs[i]; i++) {
        const cattn_tensor *tensor = call->outputs[i];
        size_t size = (size_t)unit_bytes(tensor->dtype);
        const char *from = outputs->bytes[i];
        FOR_EACH (at, tensor) {
            memcpy(element_at(tensor, at), from, size);
            from += size;
        }
    }
}

static void release(const Outputs *outputs) {
    for (int i = 0; i < MOST_OUTPUTS; i++)
        free(outputs->bytes[i]);
}

/* ---- Statuses and memory --------------------------------------------------------------------- */

#define STALE_MESSAGE "count is NULL"

static void expect_call(void) {
    cattn_count_devices(CATTN_CPU, NULL);
    remember_memory();
}

/* The template is the message but for its braces, and the field is the first name in it. */
static void expect_error_as_data(const Call *call) {
    const char *message = cattn_last_error(), *field = cattn_last_error_field();
    const char *template = cattn_last_error_template(), *first = strchr(template, '{');
    bool agrees = field && first && strcspn(first + 1, "}") == strlen(field) &&
                  strncmp(first + 1, field, strlen(field)) == 0;
    for (const char *c = template; agrees && *c; c++)
        agrees = *c == '{' || *c == '}' || *c == *message++;
    if (!agrees || *message)
        found("%s gave the template \"%s\" and the field %s", call->function->name, template,
              field ? field : "NULL");
}

static bool succeeded(const Call *call, cattn_status status) {
    const char *message = cattn_last_error();
    if (status != CATTN_OK && !call->is_spoilt)
        found("%s refused a call that is right: %s", call->function->name, message);
    if (status != CATTN_OK && (status > CATTN_OUT_OF_MEMORY || strstr(message, STALE_MESSAGE) ||
                               strstr(message, "(null)")))
        found("%s gave status %d and the message \"%s\"", call->function->name, status, message);
    if (status == CATTN_INVALID)
        expect_error_as_data(call);
    if (memory_has_changed(status != CATTN_OK))
        found("%s wrote %s", call->function->name,
              status == CATTN_OK ? "beside its outputs" : "though it failed");
    return status == CATTN_OK;
}

/* Leaves the outputs as they were. */
static bool runs(const Call *call, Passed passed, Outputs *results) {
    Outputs before = gather(call);
    expect_call();
    cattn_status status = call->function->run(call, passed);
    *results = gather(call);
    if (status == CATTN_OK)
        scatter(call, &before);
    release(&before);
    return succeeded(call, status);
}

/* The plan is empty if it is refused. */
static cattn_plan plan_for(Call *call) {
    cattn_plan plan = {0};
    Passed passed;
    pass(call, passed);
    expect_call();
    if (succeeded(call, call->function->plan(passed)))
        memcpy(&plan, passed[PLAN], call->plan.size < sizeof plan ? call->plan.size : sizeof plan);
    return plan;
}

/* A missing descriptor, or one from a newer header that uses what this library lacks. */
static void try_broken_descriptor(Call *call, Passed passed) {
    int d = (int)between(PROBLEM, WHERE);
    size_t bytes, size = *(size_t *)descriptor_of(call, d, &bytes);
    if (!call->has[d] || !call->outputs[0] || size != bytes ||
        (d == TOKENS && call->function->plan))
        return;
    Passed broken;
    memcpy(broken, passed, sizeof broken);
    broken[d] = NULL;
    if (d == WHERE || one_in(2)) {
        size += 8;
        char *newer = broken[d] = memset(new_block((int64_t)size, KEPT), 0, size);
        memcpy(newer, descriptor_of(call, d, &bytes), bytes);
        memcpy(newer, &size, sizeof size);
        newer[bytes + between(0, 7)] = 1;
    }
    Outputs results;
    bool was_spoilt = call->is_spoilt;
    call->is_spoilt = true;
    if (runs(call, broken, &results))
        found("%s took a descriptor that is missing or too new", call->function->name);
    call->is_spoilt = was_spoilt;
    release(&results);
}

/* ---- Numbers --------------------------------------------------------------------------------- */

/* Quantising divides by a rounded scale, so a tie may fall either way. */
static double rounding_of(const Call *call, int32_t dtype) {
    if (dtype == CATTN_F8_E4M3)
        return call->has[QUANTIZATION] || call->tokens.finds_k_scale ? 0x1p-3 : 0;
    return dtype == CATTN_BF16 ? 0x1p-7 : dtype == CATTN_F16 ? 0x1p-10 : 0;
}

/* An output may be far smaller than the terms that were rounded on the way to it. */
static double size_of_terms(const Call *call) {
    const cattn_attention *p = &call->problem;
    if (call->has[QUANTIZATION])
        return 0;
    double scale = fmax(fabs(p->scale), 1 / sqrt((double)p->q.shape[DIM]));
    if (call->has[TANGENTS])
        return 4 * fmax(1, scale * sqrt((double)p->q.shape[DIM]));
    return call->has[GRADIENTS] ? fmax(1, scale * sqrt((double)p->v.shape[DIM])) : 1;
}

/* Of an output's largest element, or of its terms. The suite holds the kernels to the accuracy
 * rules; this need only tell wrong from right. fp32 loses more as the scores grow. */
static double tolerance_of(const Call *call) {
    const cattn_attention *p = &call->problem;
    double scores = fabs(p->scale) * 4 * (double)p->q.shape[DIM];
    if (is_given(&p->alibi))
        scores += (fabs((double)p->query_position) + (double)p->k.shape[TOKEN]) / 32;
    bool rounds_weights = call->function->plan && working_dtype_of(p) == CATTN_BF16;
    return 5e-5 + 1e-6 * scores + (rounds_weights ? 0x1p-6 : 0);
}

static void compare(const Call *call, int output, const void *got, const void *expected) {
    const cattn_tensor *tensor = call->outputs[output];
    int64_t count = count_elements(tensor);
    double largest = size_of_terms(call);
    for (int64_t i = 0; i < count; i++)
        if (isfinite(load_any(expected, tensor->dtype, i)))
            largest = fmax(largest, fabsf(load_any(expected, tensor->dtype, i)));
    double limit = tolerance_of(call) * largest;
    for (int64_t i = 0; i < count; i++) {
        double ours = load_any(got, tensor->dtype, i);
        double theirs = load_any(expected, tensor->dtype, i);
        if (isfinite(theirs)
                ? !(fabs(ours - theirs) <= limit + rounding_of(call, tensor->dtype) * fabs(theirs))
                : ours != theirs && !(isnan(ours) && isnan(theirs)))
            found("%s gave %.9g for %.9g, at element %lld of output %d", call->function->name, ours,
                  theirs, (long long)i, output);
    }
}

/* Attention over keys whose ties may have fallen either way has no one right result. Nor has
 * a remainder, which goes with its own back end's rounding. */
static bool is_comparable(const Call *call, const cattn_tensor *output) {
    bool is_of_attention = output == &call->problem.out || output == &call->problem.lse ||
                           output == &call->problem.row_max;
    if (output == &call->problem.lse_remainder)
        return false;
    return !call->has_any_bytes && !(is_of_attention && call->tokens.finds_k_scale) &&
           tolerance_of(call) < 0.05 && holds_numbers(output->dtype);
}

/* On one thread, and without summaries or a workspace. */
static void pass_plainly(const Call *call, int32_t backend, Passed passed) {
    Call copy = *call;
    copy.where = (cattn_where){.size = sizeof copy.where, .backend = backend, .threads = 1};
    copy.problem.mask_summary = copy.problem.bias_summary = NULL;
    copy.problem.mask_summary_bytes = copy.problem.bias_summary_bytes = 0;
    pass(&copy, passed);
}

static void expect_same_bits_alone(const Call *call, const Outputs *got) {
    Passed alone;
    Outputs again;
    pass_plainly(call, call->where.backend, alone);
    bool is_same = runs(call, alone, &again);
    for (int i = 0; call->outputs[i]; i++) {
        int64_t bytes = storage_bytes(call->outputs[i]->dtype, count_elements(call->outputs[i]));
        is_same &= memcmp(got->bytes[i], again.bytes[i], (size_t)bytes) == 0;
    }
    if (!is_same)
        found("%s gave other bits on one thread", call->function->name);
    release(&again);
}

const char *judge(Call *call, bool *was_refused) {
    const Function *function = call->function;
    cattn_plan plan = function->plan ? plan_for(call) : (cattn_plan){0};
    *was_refused = !plan.size;
    if (!function->run)
        return NULL;
    furnish_workspace(call, plan.workspace_bytes);
    Passed passed, to_reference;
    pass(call, passed);
    pass_plainly(call, CATTN_REFERENCE, to_reference);
    if ((call->has[GRADIENTS] || call->has[WEIGHTS]) &&
        cattn_forward(to_reference[PROBLEM], to_reference[WHERE]))
        call->has_any_bytes = true;
    if (one_in(8))
        try_broken_descriptor(call, passed);

    Outputs got, expected;
    *was_refused = !runs(call, passed, &got);
    if (!*was_refused && function->plan && !plan.size && call->plan.size == sizeof plan)
        found("%s took a call that its plan refused", function->name);
    if (call->outputs[0]) {
        bool is_right = runs(call, to_reference, &expected);
        if (!*was_refused && !is_right)
            found("%s took what the reference refuses: %s", function->name, cattn_last_error());
        for (int i = 0; !*was_refused && call->outputs[i]; i++)
            if (is_comparable(call, call->outputs[i]))
                compare(call, i, got.bytes[i], expected.bytes[i]);
        release(&expected);
        if (!*was_refused && !call->has_any_bytes)
            expect_same_bits_alone(call, &got);
    }
    release(&got);
    return *was_refused || !count_elements(&call->problem.out) ? NULL : plan.kernel;
}
