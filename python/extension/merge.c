/* Merging partial results. */
#include "extension.h"

static bool read_part(const Call *call, const char *list, int index, PyObject *parts, Axes axes,
                      const char *reason, cattn_tensor *tensor) {
    PyObject *object = PyTuple_GetItem(parts, index);
    cattn_tensor described = *tensor;
    if (!object || read_described(call, list, object, axes, reason, tensor))
        return object != NULL;
    /* Formatting is slow, so the part gets its full name only once it is known to be wrong. */
    char name[16];
    (void)PyOS_snprintf(name, sizeof name, "%s[%d]", list, index);
    PyErr_Clear();
    *tensor = described;
    return read_described(call, name, object, axes, reason, tensor);
}

/* Describes the results as the problem's out and lse, in the shapes that every part must have. */
static bool start_merge(PyObject *library, PyObject *first, PyObject *dtype_index, Call *call) {
    Array array;
    cattn_tensor out;
    int32_t dtype;
    if (!read_dtype_index(dtype_index, &dtype) || !read_library(library, &call->library) ||
        !borrow_array(&call->library, "outs[0]", first, &array))
        return false;
    call->packed = array.rank == 3;
    if (!start_call(library, "outs[0]", first, call, &out))
        return false;
    const int64_t *shape = out.shape;
    call->problem.out =
        cattn_dense(NULL, (cattn_dtype)dtype, shape[0], shape[1], shape[2], shape[3]);
    call->problem.lse = cattn_dense(NULL, CATTN_F32, shape[0], shape[2], shape[1], 1);
    return true;
}

/* The caller's (out, lse), or in place of None new ones. */
static PyObject *provide_results(Call *call, PyObject *into) {
    if (into == Py_None)
        return allocate_outputs(call);
    PyObject *out = PyTuple_GetItem(into, 0);
    PyObject *lse = out ? PyTuple_GetItem(into, 1) : NULL;
    bool fit =
        lse &&
        read_described(call, "into[0]", out, PER_ELEMENT, "like outs[0]", &call->problem.out) &&
        read_described(call, "into[1]", lse, PER_QUERY, "like lses[0]", &call->problem.lse);
    return fit ? Py_NewRef(into) : NULL;
}

PyObject *merge(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { OUTS = LIBRARY + 1, LSES, DTYPE_INDEX, INTO, END };
    Call call;
    Team team;
    cattn_tensor outs[CATTN_MAX_PARTS], lses[CATTN_MAX_PARTS];
    PyObject *first = expect_count(count, END) ? PyTuple_GetItem(arguments[OUTS], 0) : NULL;
    if (!first || !start_merge(arguments[LIBRARY], first, arguments[DTYPE_INDEX], &call))
        return NULL;
    cattn_parts parts = {
        .size = sizeof parts, .count = PyTuple_Size(arguments[OUTS]), .outs = outs, .lses = lses};
    if (parts.count > CATTN_MAX_PARTS || parts.count != PyTuple_Size(arguments[LSES]))
        return PyErr_Format(PyExc_ValueError, "outs and lses must have as many parts, at most %d",
                            CATTN_MAX_PARTS);
    for (int i = 0; i < parts.count; i++) {
        outs[i] = call.problem.out;
        lses[i] = call.problem.lse;
        if (!read_part(&call, "outs", i, arguments[OUTS], PER_ELEMENT, "like outs[0]", &outs[i]) ||
            !read_part(&call, "lses", i, arguments[LSES], PER_QUERY,
                       "with the heads before the queries", &lses[i]))
            return NULL;
    }
    PyObject *results = find_workers(&call, &team) ? provide_results(&call, arguments[INTO]) : NULL;
    if (!results)
        return NULL;
    parts.out = call.problem.out;
    parts.lse = call.problem.lse;
    PyThreadState *thread = PyEval_SaveThread();
    cattn_status status = cattn_merge(&parts, &call.where);
    PyEval_RestoreThread(thread);
    if (!succeeded(status))
        Py_CLEAR(results);
    return results;
}
