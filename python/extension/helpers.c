/* The calls beside attention: merging, quantising and summarising. */
#include "extension.h"

#include <stddef.h>

static bool read_part(Call *call, const char *list, const Kind *kind, PyObject *parts, int index,
                      cattn_tensor *tensor) {
    Field field = {list, kind, .at = offsetof(Call, problem.k)};
    PyObject *object = PyList_GetItem(parts, index);
    if (!object)
        return false;
    if (!read_field(call, &field, object)) {
        /* Formatting is slow, so the part gets its full name only once it is known to be wrong. */
        char name[16];
        (void)PyOS_snprintf(name, sizeof name, "%s[%d]", list, index);
        PyErr_Clear();
        field.name = name;
        read_field(call, &field, object);
        return false;
    }
    *tensor = call->problem.k;
    return true;
}

/* (library, record, outs, lses). The record has return_lse and out_dtype, or out and lse. */
PyObject *merge(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { RECORD = 1, OUTS, LSES, END };
    Call call;
    cattn_tensor outs[CATTN_MAX_PARTS], lses[CATTN_MAX_PARTS];
    cattn_parts parts = {.size = sizeof parts, .outs = outs, .lses = lses};
    if (!start_call(arguments, count, END, &call))
        return NULL;
    call.record = arguments[RECORD];
    call.packing = BY_RANK;
    parts.count = PyList_Size(arguments[OUTS]);
    if (parts.count < 1 || parts.count > CATTN_MAX_PARTS)
        return PyErr_Format(PyExc_ValueError, "outs must have 1 to %d parts", CATTN_MAX_PARTS);
    for (int i = 0; i < parts.count; i++)
        if (!read_part(&call, "outs", &tokens_kind, arguments[OUTS], i, &outs[i]) ||
            !read_part(&call, "lses", &per_query_kind, arguments[LSES], i, &lses[i]))
            return NULL;
    if (!read_record(&call, arguments[RECORD]) || !find_workers(&call))
        return NULL;
    call.problem.q = call.problem.v = outs[0];
    describe_outputs(&call);
    PyObject *results = provide_outputs(&call);
    if (!results)
        return NULL;
    parts.out = call.problem.out;
    parts.lse = call.problem.lse;
    cattn_status status;
    WITHOUT_GIL(status = cattn_merge(&parts, &call.where));
    if (!succeeded(&call, status))
        Py_CLEAR(results);
    return results;
}

cattn_quantization quantization_of(const Call *call, bool rotate) {
    return (cattn_quantization){.size = sizeof(cattn_quantization),
                                .input = call->problem.q,
                                .out = call->problem.out,
                                .scale = call->problem.q_scale,
                                .scale_block = call->q_block,
                                .rotate = rotate};
}

/* (library, record, rotate) */
PyObject *quantize(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { RECORD = 1, ROTATE, END };
    Call call;
    if (!start_call(arguments, count, END, &call))
        return NULL;
    call.packing = BY_RANK;
    if (!read_record(&call, arguments[RECORD]) || !find_workers(&call))
        return NULL;
    cattn_quantization quantization = quantization_of(&call, arguments[ROTATE] == Py_True);
    cattn_status status;
    WITHOUT_GIL(status = cattn_quantize(&quantization, &call.where));
    return succeeded(NULL, status) ? Py_NewRef(Py_None) : NULL;
}

/* (library, mask_or_bias, record), where the record is empty or has the mask_summary to write. */
static bool read_summarized(PyObject *const *arguments, Py_ssize_t count, Call *call) {
    enum { TENSOR = 1, RECORD, END };
    static const Field tensor = {"mask_or_bias", &summarized_kind,
                                 .at = offsetof(Call, problem.mask)};
    if (!start_call(arguments, count, END, call))
        return false;
    call->record = arguments[RECORD];
    return read_field(call, &tensor, arguments[TENSOR]) && read_record(call, call->record);
}

PyObject *plan_summary(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    size_t bytes;
    if (!read_summarized(arguments, count, &call) ||
        !succeeded(NULL, cattn_plan_summary(&call.problem.mask, &call.where, &bytes)))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

PyObject *summarize(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    const cattn_attention *problem = &call.problem;
    cattn_status status;
    if (!read_summarized(arguments, count, &call) || !find_workers(&call))
        return NULL;
    WITHOUT_GIL(status = cattn_summarize(&problem->mask, (void *)problem->mask_summary,
                                         problem->mask_summary_bytes, &call.where));
    return succeeded(NULL, status) ? Py_NewRef(Py_None) : NULL;
}
