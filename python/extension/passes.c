/* The forward and backward passes and their plans, with outputs and workspace from the library. */
#include "extension.h"

bool succeeded(cattn_status status) {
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

static bool make_plan(const Call *call, cattn_plan *plan) {
    *plan = (cattn_plan){.size = sizeof *plan};
    return succeeded(call->gradients
                         ? cattn_plan_backward(&call->problem, call->gradients, &call->where, plan)
                         : cattn_plan_forward(&call->problem, &call->where, plan));
}

/* A GPU call gives up the GIL too: a launch blocks when the stream's queue is full. */
static cattn_status run_without_gil(const Call *call) {
    PyThreadState *thread = PyEval_SaveThread();
    cattn_status status = call->gradients
                              ? cattn_backward(&call->problem, call->gradients, &call->where)
                              : cattn_forward(&call->problem, &call->where);
    PyEval_RestoreThread(thread);
    return status;
}

static bool run_with_workspace(Call *call) {
    cattn_plan plan;
    if (!make_plan(call, &plan))
        return false;
    int64_t floats = (int64_t)(plan.workspace_bytes / sizeof(float)) + 1;
    Array array = {.view = {.dtype = CATTN_F32, .shape = {floats}, .stride = {1}},
                   .rank = 1,
                   .device = call->device};
    PyObject *workspace = allocate_array(&call->library, &array);
    if (!workspace)
        return false;
    call->where.workspace = array.view.data;
    call->where.workspace_bytes = plan.workspace_bytes;
    bool done = succeeded(run_without_gil(call));
    Py_DECREF(workspace); /* the allocator reuses it only for later work on the same stream */
    return done;
}

/* Most forward calls need no workspace from here, so they are first tried without one. */
static bool run(Call *call, Team *team) {
    if (call->device == HOST ? !choose_threads(&call->library, team, &call->where)
                             : !find_stream(&call->library, call->device, &call->where.stream))
        return false;
    if (call->gradients)
        return run_with_workspace(call);
    cattn_status status = run_without_gil(call);
    return status == CATTN_WORKSPACE_TOO_SMALL ? run_with_workspace(call) : succeeded(status);
}

static PyObject *report_plan(Call *call, Team *team) {
    cattn_plan plan;
    if ((call->device == HOST && !choose_threads(&call->library, team, &call->where)) ||
        !make_plan(call, &plan))
        return NULL;
    return Py_BuildValue("sKii", plan.kernel, (unsigned long long)plan.workspace_bytes,
                         plan.tile_queries, plan.tile_keys);
}

/* The shared arguments, then two flags. */
static bool read_with_flags(PyObject *const *arguments, Py_ssize_t count, Call *call, bool *first,
                            bool *second) {
    return read_call(arguments, count, 2, call) && read_flag(arguments[SHARED_ARGUMENTS], first) &&
           read_flag(arguments[SHARED_ARGUMENTS + 1], second);
}

static bool read_forward(PyObject *const *arguments, Py_ssize_t count, Call *call) {
    bool fp32_out, return_lse;
    if (!read_with_flags(arguments, count, call, &fp32_out, &return_lse))
        return false;
    describe_outputs(&call->problem, fp32_out, return_lse);
    return true;
}

PyObject *forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    if (!read_forward(arguments, count, &call))
        return NULL;
    PyObject *out = allocate_tensor(&call, PER_ELEMENT, &call.problem.out);
    if (!out)
        return NULL;
    if (call.problem.lse.dtype == CATTN_ABSENT) {
        if (!run(&call, &team))
            Py_CLEAR(out);
        return out;
    }
    PyObject *lse = allocate_tensor(&call, PER_QUERY, &call.problem.lse);
    PyObject *both = lse && run(&call, &team) ? PyTuple_Pack(2, out, lse) : NULL;
    Py_DECREF(out);
    Py_XDECREF(lse);
    return both;
}

PyObject *plan_forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    return read_forward(arguments, count, &call) ? report_plan(&call, &team) : NULL;
}

static cattn_tensor gradient_of(const cattn_tensor *tensor, const Call *call) {
    const int64_t *shape = tensor->shape;
    return cattn_dense(NULL, (cattn_dtype)call->problem.q.dtype, shape[0], shape[1], shape[2],
                       shape[3]);
}

/* Contiguous and without memory. */
static void describe_gradients(Call *call, bool deterministic, cattn_gradients *gradients) {
    *gradients = (cattn_gradients){.size = sizeof *gradients,
                                   .dout = gradient_of(&call->problem.out, call),
                                   .dq = gradient_of(&call->problem.q, call),
                                   .dk = gradient_of(&call->problem.k, call),
                                   .dv = gradient_of(&call->problem.v, call),
                                   .deterministic = deterministic};
    call->gradients = gradients;
}

/* The caller's array for a gradient, or in place of None a new one. */
static PyObject *provide(const Call *call, const char *name, PyObject *given,
                         cattn_tensor *tensor) {
    if (given == Py_None)
        return allocate_tensor(call, PER_ELEMENT, tensor);
    return read_tensor(call, name, given, PER_ELEMENT, tensor) ? Py_NewRef(given) : NULL;
}

PyObject *backward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { DETERMINISTIC = SHARED_ARGUMENTS, OUT, LSE, DOUT, DLSE, DQ, DK, DV, END };
    Call call;
    Team team;
    cattn_gradients gradients;
    bool deterministic;
    if (!read_call(arguments, count, END - SHARED_ARGUMENTS, &call) ||
        !read_flag(arguments[DETERMINISTIC], &deterministic))
        return NULL;
    describe_gradients(&call, deterministic, &gradients);
    if (!read_tensor(&call, "out", arguments[OUT], PER_ELEMENT, &call.problem.out) ||
        !read_tensor(&call, "lse", arguments[LSE], PER_QUERY, &call.problem.lse) ||
        !read_tensor(&call, "dout", arguments[DOUT], PER_ELEMENT, &gradients.dout) ||
        (arguments[DLSE] != Py_None &&
         !read_tensor(&call, "dlse", arguments[DLSE], PER_QUERY, &gradients.dlse)))
        return NULL;
    PyObject *dq = provide(&call, "dq", arguments[DQ], &gradients.dq);
    PyObject *dk = dq ? provide(&call, "dk", arguments[DK], &gradients.dk) : NULL;
    PyObject *dv = dk ? provide(&call, "dv", arguments[DV], &gradients.dv) : NULL;
    PyObject *all = dv && run(&call, &team) ? PyTuple_Pack(3, dq, dk, dv) : NULL;
    Py_XDECREF(dq);
    Py_XDECREF(dk);
    Py_XDECREF(dv);
    return all;
}

PyObject *plan_backward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    cattn_gradients gradients;
    bool fp32_out, deterministic;
    if (!read_with_flags(arguments, count, &call, &fp32_out, &deterministic))
        return NULL;
    describe_outputs(&call.problem, fp32_out, true);
    describe_gradients(&call, deterministic, &gradients);
    return report_plan(&call, &team);
}
