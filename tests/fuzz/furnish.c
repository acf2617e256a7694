/* Gives a call the memory that its fields describe, however wrong those are, and not a byte more.
 * What is too large for that gets NULL, so the call never lies about its memory. */
#include "call.h"
#include "memory.h"

#include <math.h>
#include <stdlib.h>

#define MOST_ELEMENTS 4e6

/* For one of the pointers that stand for memory, or NULL. */
static char *place(Call *call, const void *wanted, int64_t bytes, int64_t alignment, Use use) {
    char *start = wanted == BORROWED_MEMORY ? borrow(bytes, alignment, use) : NULL;
    call->has_any_bytes |= wanted == BORROWED_MEMORY;
    if (start || !wanted)
        return start;
    bool is_off = wanted == MISALIGNED_MEMORY;
    start = new_block(bytes + is_off * (alignment + 1 - bytes % alignment), use);
    call->is_spoilt |= !start;
    return start ? start + is_off * (1 + ((uintptr_t)start & 1)) : NULL;
}

/* ---- Tensors --------------------------------------------------------------------------------- */

static bool is_possible(const cattn_tensor *tensor) {
    double elements = 1, reach = 0;
    for (int axis = 0; axis < AXES; axis++) {
        int64_t step = axis == DIM               ? tensor->shape[DIM]
                       : tensor->shape[axis] > 1 ? tensor->stride[axis]
                                                 : 0;
        if (has_quant_blocks(tensor->dtype) &&
            (step % CATTN_QUANT_BLOCK || tensor->stride[DIM] != 1))
            return false;
        double size = (double)tensor->shape[axis];
        elements *= size < 0 ? INFINITY : size;
        reach += fabs((double)tensor->stride[axis]) * fmax(size - 1, 0);
    }
    return elements <= MOST_ELEMENTS && reach < 0x1p40;
}

/* If one axis has a vast stride, each of its indices gets a block of its own. */
static char *place_tensor(Call *call, const cattn_tensor *tensor) {
    int64_t element = alignment_of(tensor->dtype), bytes = unit_bytes(tensor->dtype), below = 0,
            step = 0, count = 1;
    for (int axis = 0; axis < AXES; axis++) {
        int64_t unit = axis == DIM ? unit_elements(tensor->dtype) : 1,
                last = tensor->shape[axis] / unit - 1;
        int64_t stride = last ? storage_bytes(tensor->dtype, tensor->stride[axis] * unit) : 0;
        bytes += last * llabs(stride);
        below += stride < 0 ? last * -stride : 0;
        if (llabs(stride) > step) {
            step = llabs(stride);
            count = last + 1;
        }
    }
    char *start = step < 1 << 22 ? place(call, tensor->data, bytes, element, KEPT)
                                 : new_blocks(count, bytes - (count - 1) * step, step, KEPT);
    return start ? start + below : NULL;
}

/* Eighths below 2, which every dtype holds exactly, and whose products add up exactly. */
static float some_number(void) {
    return (float)between(-15, 15) / 8;
}

/* Masks and biases come in squares that are hidden, full or mixed, as their summaries do. */
static float value_at(const Call *call, const char *name, int32_t dtype, const int64_t at[AXES],
                      uint64_t salt) {
    if (strstr(name, "scale")) /* a cache's may not be 0 */
        return (float)between(call->problem.has_cache ? 1 : 0, 6) / 4;
    if (strcmp(name, "alibi") == 0)
        return (float)between(-1, 4) / 128;
    if (strcmp(name, "lses") == 0)
        return one_in(5) ? -INFINITY : 8 * some_number();
    bool is_bias = strcmp(name, "bias") == 0 || strcmp(name, "mask") == 0;
    if (dtype != CATTN_BOOL && !is_bias)
        return some_number();
    uint64_t square = (uint64_t)(((at[0] * 64 + at[1]) * 64 + at[2] / 64) * 64 + at[3] / 64);
    uint64_t kind = scramble(salt + square) % 5;
    bool is_visible = kind == 1 || (kind > 1 && !one_in(4));
    if (dtype == CATTN_BOOL)
        return is_visible ? (float)ONE_OF(1, 1, 128, 255) : 0;
    return !is_visible ? -INFINITY : kind > 2 ? some_number() : 0;
}

static void fill(const Call *call, const cattn_tensor *tensor, const char *name) {
    if (tensor == &call->tangents.bias) /* which hides nothing */
        name = "tangent";
    uint64_t salt = (uint64_t)between(0, INT32_MAX);
    if ((uintptr_t)tensor->data % (uintptr_t)alignment_of(tensor->dtype))
        return;
    FOR_EACH (at, tensor) {
        float values[CATTN_QUANT_BLOCK] = {0};
        for (int64_t i = 0; i < unit_elements(tensor->dtype); i++)
            values[i] = value_at(call, name, tensor->dtype, at, salt);
        if (has_quant_blocks(tensor->dtype))
            cattn_quantize_blocks(element_at(tensor, at), tensor->dtype, values, CATTN_QUANT_BLOCK);
        else if (holds_numbers(tensor->dtype))
            store_element(element_at(tensor, at), tensor->dtype, 0, *values);
        else
            *element_at(tensor, at) = (char)(int)fmaxf(*values, 0);
    }
}

static bool lies_within(const cattn_tensor *view, const cattn_tensor *of) {
    for (int axis = 0; axis < AXES; axis++)
        if (view->shape[axis] > of->shape[axis] || view->stride[axis] != of->stride[axis])
            return false;
    return view->dtype == of->dtype && view->data == OWN_MEMORY;
}

static bool is_output(const Call *call, const cattn_tensor *tensor) {
    for (int i = 0; call->outputs[i]; i++)
        if (call->outputs[i] == tensor)
            return true;
    return false;
}

static void furnish_tensor(Call *call, cattn_tensor *tensor, const char *name) {
    bool is_borrowed = tensor->data == BORROWED_MEMORY;
    if (!tensor->data)
        return;
    for (const View *view = call->views; view < call->views + MOST_VIEWS; view++) {
        if (view->tensor == tensor && is_possible(tensor) && lies_within(tensor, view->of)) {
            tensor->data = view->of->data;
            return;
        }
    }
    if (is_empty(tensor)) {
        tensor->data = one_in(2) ? NULL : new_block(0, KEPT);
        return;
    }
    tensor->data = is_possible(tensor) ? place_tensor(call, tensor) : NULL;
    call->is_spoilt |= !tensor->data;
    call->has_any_bytes |= is_borrowed;
    bool is_cache = tensor == &call->problem.k || tensor == &call->problem.v ||
                    tensor == &call->problem.k_scale;
    if ((is_cache || !is_output(call, tensor)) && !is_borrowed)
        fill(call, tensor, name);
}

/* ---- Arrays ---------------------------------------------------------------------------------- */

/* As the header describes them. */
static double count_integers(const Call *call, const char *name) {
    const cattn_attention *p = &call->problem;
    const int64_t *tokens = call->tokens.k.shape;
    int64_t batch = call->function->plan ? p->q.shape[BATCH] : tokens[BATCH];
    double sequences = (double)(p->sequences || p->has_sequences ? p->sequences : batch);
    if (strstr(name, "_offsets"))
        return sequences + 1;
    if (strstr(name, "_lengths") || strstr(name, "_starts"))
        return sequences;
    if (strcmp(name, "slots") == 0 || strcmp(name, "positions") == 0)
        return (double)tokens[BATCH] * (double)tokens[TOKEN];
    if (strcmp(name, "page_table") != 0)
        found("furnish.c does not know the length of %s", name);
    double columns = (double)p->pages_per_sequence, stride = (double)p->page_table_stride;
    return sequences == 0 ? 0 : (sequences - 1) * (stride == 0 ? columns : stride) + columns;
}

static void furnish_integers(Call *call, const int32_t **array, const char *name) {
    const int32_t *drawn = *array;
    double count = count_integers(call, name);
    if (!drawn || count < 0 || count > MOST_INTEGERS) {
        *array = NULL;
        return;
    }
    void *wanted = call->is_spoilt && one_in(40) ? MISALIGNED_MEMORY : OWN_MEMORY;
    bool is_int64 = call->problem.int64_arrays & index_array_named(name);
    int64_t bytes = is_int64 ? 8 : 4;
    char *start = place(call, wanted, (int64_t)count * bytes, bytes, KEPT);
    /* An entry that only its high word puts out of range. */
    int64_t far = call->is_spoilt && one_in(10) ? between(0, (int64_t)count) : -1;
    for (int64_t i = 0; i < (int64_t)count; i++) {
        int32_t entry = drawn[min64(i, drawn[-1] - 1)];
        int64_t wide = entry + (i == far ? ONE_OF(1LL << 32, -(1LL << 32), 1LL << 62) : 0);
        memcpy(start + bytes * i, is_int64 ? (void *)&wide : &entry, (size_t)bytes);
    }
    *array = (const int32_t *)start;
}

/* Until now `bytes` is how far off it should be. */
static void furnish_summary(Call *call, const cattn_tensor *tensor, const void **summary,
                            size_t *bytes) {
    size_t planned = 0;
    if (!*summary)
        return;
    if (cattn_plan_summary(tensor, NULL, &planned) != CATTN_OK || planned > MOST_ELEMENTS)
        planned = 0;
    *bytes += planned;
    void *start =
        *bytes > MOST_ELEMENTS ? NULL : place(call, *summary, (int64_t)*bytes, 16, SCRATCH);
    if (*summary == OWN_MEMORY && (uintptr_t)start % 16) /* it cannot end where a page does */
        start = new_block(ROUND_UP((int64_t)*bytes, 16), SCRATCH);
    *summary = start;
    if (call->outputs[0])
        cattn_summarize(tensor, start, *bytes, NULL);
}

void furnish(Call *call) {
    Slot slots[MOST_SLOTS];
    int count = list_slots(call, slots);
    for (const Slot *slot = slots; slot < slots + count; slot++)
        if (has_type(*slot, "const int32_t *"))
            furnish_integers(call, slot->at, slot->field->name);
        else if (has_type(*slot, "const uint64_t *"))
            *(void **)slot->at = place(call, *(void **)slot->at, 8, 8, KEPT);
    for (const Slot *slot = slots; slot < slots + count; slot++)
        if (has_type(*slot, "cattn_tensor"))
            furnish_tensor(call, slot->at, slot->field->name);
    cattn_attention *p = &call->problem;
    furnish_summary(call, &p->mask, &p->mask_summary, &p->mask_summary_bytes);
    furnish_summary(call, &p->bias, &p->bias_summary, &p->bias_summary_bytes);
}

/* As for a summary, the bytes were how far off it should be. */
void furnish_workspace(Call *call, size_t planned_bytes) {
    cattn_where *where = &call->where;
    where->workspace_bytes += planned_bytes;
    if (where->workspace_bytes > INT32_MAX)
        where->workspace = NULL;
    where->workspace = place(call, where->workspace, (int64_t)where->workspace_bytes, 1, SCRATCH);
}

/* ---- Descriptors ----------------------------------------------------------------------------- */

/* As from an older header, which lacks what is not used, or from a newer one. */
static size_t equivalent_size(const char *descriptor, size_t bytes) {
    size_t used = bytes;
    while (used > 16 && !descriptor[used - 1])
        used--;
    return (size_t)ONE_OF(bytes, bytes, ROUND_UP(used, 8), bytes + 8 * between(1, 40));
}

void pass(Call *call, Passed passed) {
    for (int d = DESCRIPTORS - 1; d >= 0; d--) { /* the problem points to the tokens */
        size_t bytes, *descriptor = descriptor_of(call, d, &bytes), size = *descriptor;
        bool is_result = d == PLAN || d == DEVICE;
        passed[d] = NULL;
        if (!call->has[d])
            continue;
        if (size == bytes && d != PLAN)
            size = equivalent_size((const char *)descriptor, bytes);
        size_t room = size < sizeof size || size > 1 << 16 ? sizeof size : ROUND_UP(size, 8);
        char *copy = passed[d] = new_block((int64_t)room, is_result ? SCRATCH : KEPT);
        memset(copy, 0, room);
        memcpy(copy, descriptor, room < bytes ? room : bytes);
        memcpy(copy, &size, sizeof size);
        if (d == PROBLEM && call->problem.new_tokens &&
            room >= offsetof(cattn_attention, int64_arrays))
            ((cattn_attention *)copy)->new_tokens = passed[TOKENS];
    }
}
