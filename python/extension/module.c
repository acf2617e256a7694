/* The functions of cattn._native. */
#include "extension.h"

static bool succeeded(cattn_status status) {
    switch (status) {
    case CATTN_OK:
        return true;
    case CATTN_INVALID:
        return RAISE(PyExc_ValueError, "%s", cattn_last_error());
    case CATTN_UNSUPPORTED:
        return RAISE(PyExc_NotImplementedError, "%s", cattn_last_error());
    case CATTN_OUT_OF_MEMORY:
        return RAISE(PyExc_MemoryError, "%s", cattn_last_error());
    default:
        return RAISE(PyExc_RuntimeError, "%s", cattn_last_error());
    }
}

/* A GPU call gives up the GIL too: a launch blocks when the stream's queue is full. */
static cattn_status forward_without_gil(const Call *call) {
    PyThreadState *thread = PyEval_SaveThread();
    cattn_status status = cattn_forward(&call->problem, &call->where);
    PyEval_RestoreThread(thread);
    return status;
}

static bool run_with_workspace(Call *call) {
    cattn_plan plan = {.size = sizeof plan};
    if (!succeeded(cattn_plan_forward(&call->problem, &call->where, &plan)))
        return false;
    int64_t floats = (int64_t)(plan.workspace_bytes / sizeof(float)) + 1;
    Array array = {.view = {.dtype = CATTN_F32, .shape = {floats}, .stride = {1}},
                   .rank = 1,
                   .device = call->out.device};
    PyObject *workspace = allocate_array(&call->library, &array);
    if (!workspace)
        return false;
    call->where.workspace = array.view.data;
    call->where.workspace_bytes = plan.workspace_bytes;
    bool done = succeeded(forward_without_gil(call));
    Py_DECREF(workspace); /* the allocator reuses it only for later work on the same stream */
    return done;
}

/* Most calls need no workspace from here, so they are tried without one and never planned twice. */
static bool run(Call *call, Team *team) {
    int32_t device = call->out.device;
    if (device == HOST ? !choose_threads(&call->library, team, &call->where)
                       : !find_stream(&call->library, device, &call->where.stream))
        return false;
    cattn_status status = forward_without_gil(call);
    return status == CATTN_WORKSPACE_TOO_SMALL ? run_with_workspace(call) : succeeded(status);
}

static PyObject *forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    if (!read_call(arguments, count, &call))
        return NULL;
    PyObject *out = allocate_array(&call.library, &call.out);
    if (!out)
        return NULL;
    call.problem.out.data = call.out.view.data;
    if (call.problem.lse.dtype == CATTN_ABSENT) {
        if (!run(&call, &team))
            Py_CLEAR(out);
        return out;
    }
    PyObject *lse = allocate_array(&call.library, &call.lse);
    call.problem.lse.data = call.lse.view.data;
    PyObject *both = lse && run(&call, &team) ? PyTuple_Pack(2, out, lse) : NULL;
    Py_DECREF(out);
    Py_XDECREF(lse);
    return both;
}

static PyObject *plan_forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    cattn_plan plan = {.size = sizeof plan};
    if (!read_call(arguments, count, &call) ||
        (call.out.device == HOST && !choose_threads(&call.library, &team, &call.where)) ||
        !succeeded(cattn_plan_forward(&call.problem, &call.where, &plan)))
        return NULL;
    return Py_BuildValue("sKii", plan.kernel, (unsigned long long)plan.workspace_bytes,
                         plan.tile_queries, plan.tile_keys);
}

static bool read_device(PyObject *device, cattn_where *where) {
    int ordinal;
    if (!PyArg_Parse(device, "i", &ordinal))
        return false;
    *where = where_on(ordinal);
    return true;
}

static PyObject *count_gpus(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    int32_t count;
    return succeeded(cattn_count_devices(CATTN_CUDA, &count)) ? PyLong_FromLong(count) : NULL;
}

static PyObject *describe_device(PyObject *module, PyObject *ordinal) {
    (void)module;
    cattn_where where;
    cattn_device device = {.size = sizeof device};
    if (!read_device(ordinal, &where) || !succeeded(cattn_describe_device(&where, &device)))
        return NULL;
    return Py_BuildValue("ssLL", device.name, device.architecture, (long long)device.memory_bytes,
                         (long long)device.processors);
}

static PyObject *kernel_names(PyObject *module, PyObject *ordinal) {
    (void)module;
    cattn_where where;
    PyObject *names = read_device(ordinal, &where) ? PyList_New(0) : NULL;
    for (int32_t index = 0; names; index++) {
        const char *text = cattn_kernel_name((cattn_backend)where.backend, index);
        if (!text)
            break;
        PyObject *name = PyUnicode_FromString(text);
        if (!name || PyList_Append(names, name) != 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *version(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyUnicode_FromString(cattn_version());
}

static PyMethodDef functions[] = {
    {"forward", (PyCFunction)(void (*)(void))forward, METH_FASTCALL, NULL},
    {"plan_forward", (PyCFunction)(void (*)(void))plan_forward, METH_FASTCALL, NULL},
    {"count_gpus", count_gpus, METH_NOARGS, NULL},
    {"describe_device", describe_device, METH_O, NULL},
    {"kernel_names", kernel_names, METH_O, NULL},
    {"version", version, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "cattn._native",
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    return watch_for_forks() ? PyModuleDef_Init(&definition) : NULL;
}
