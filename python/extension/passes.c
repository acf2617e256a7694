/* The forward and backward passes and their plans, with outputs and workspace from the library. */
#include "extension.h"

static PyObject *exception_for(cattn_status status) {
    switch (status) {
    case CATTN_INVALID:
        return PyExc_ValueError;
    case CATTN_UNSUPPORTED:
        return PyExc_NotImplementedError;
    case CATTN_OUT_OF_MEMORY:
        return PyExc_MemoryError;
    default:
        return PyExc_RuntimeError;
    }
}

bool succeeded(cattn_status status) {
    return status == CATTN_OK || RAISE(exception_for(status), "%s", cattn_last_error());
}

bool call_succeeded(const Call *call, cattn_status status) {
    if (status == CATTN_OK || !call->problem.has_cache)
        return succeeded(status);
    PyObject *shared = PyImport_ImportModule("cattn._library");
    PyObject *message = shared
                            ? PyObject_CallMethod(shared, "in_python_terms", "ssi",
                                                  cattn_last_error(), call->leader, call->has_rows)
                            : NULL;
    if (message)
        PyErr_SetObject(exception_for(status), message);
    Py_XDECREF(shared);
    Py_XDECREF(message);
    return false;
}

static bool make_plan(const Call *call, cattn_plan *plan) {
    *plan = (cattn_plan){.size = sizeof *plan};
    cattn_status status =
        call->gradients ? cattn_plan_backward(&call->problem, call->gradients, &call->where, plan)
                        : cattn_plan_forward(&call->problem, &call->where, plan);
    return call_succeeded(call, status);
}

/* A GPU call gives up the GIL too: a launch blocks when the stream's queue is full. */
cattn_status run_without_gil(const Call *call) {
    PyThreadState *thread = PyEval_SaveThread();
    cattn_status status = call->gradients
                              ? cattn_backward(&call->problem, call->gradients, &call->where)
                              : cattn_forward(&call->problem, &call->where);
    PyEval_RestoreThread(thread);
    return status;
}

bool provide_workspace(Call *call, PyObject **owner) {
    cattn_plan plan;
    *owner = NULL;
    if (!make_plan(call, &plan))
        return false;
    if (plan.workspace_bytes == 0)
        return true;
    int64_t floats = (int64_t)(plan.workspace_bytes / sizeof(float)) + 1;
    Array array = {.view = {.dtype = CATTN_F32, .shape = {floats}, .stride = {1}},
                   .rank = 1,
                   .device = call->device};
    *owner = allocate_array(&call->library, &array);
    call->where.workspace = array.view.data;
    call->where.workspace_bytes = plan.workspace_bytes;
    return *owner != NULL;
}

static bool run_with_workspace(Call *call) {
    PyObject *workspace;
    bool done = provide_workspace(call, &workspace) && succeeded(run_without_gil(call));
    Py_XDECREF(workspace); /* the allocator reuses it only for later work on the same stream */
    return done;
}

bool find_workers(Call *call, Team *team) {
    return call->device == HOST ? choose_threads(&call->library, team, &call->where)
                                : find_stream(&call->library, call->device, &call->where.stream);
}

/* Most forward calls need no workspace from here, so they are first tried without one. */
static bool run(Call *call, Team *team) {
    if (!find_workers(call, team))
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

/* The shared arguments, then two flags and `more`. */
static bool read_with_flags(PyObject *const *arguments, Py_ssize_t count, int more, Call *call,
                            bool *first, bool *second) {
    return read_call(arguments, count, 2 + more, call) &&
           read_flag(arguments[SHARED_ARGUMENTS], first) &&
           read_flag(arguments[SHARED_ARGUMENTS + 1], second);
}

static bool read_forward(PyObject *const *arguments, Py_ssize_t count, Call *call) {
    bool fp32_out, return_lse;
    if (!read_with_flags(arguments, count, 0, call, &fp32_out, &return_lse))
        return false;
    describe_outputs(&call->problem, fp32_out, return_lse);
    return true;
}

PyObject *allocate_outputs(Call *call) {
    PyObject *out = allocate_tensor(call, PER_ELEMENT, &call->problem.out);
    if (!out || call->problem.lse.dtype == CATTN_ABSENT)
        return out;
    PyObject *lse = allocate_tensor(call, PER_QUERY, &call->problem.lse);
    PyObject *both = lse ? PyTuple_Pack(2, out, lse) : NULL;
    Py_DECREF(out);
    Py_XDECREF(lse);
    return both;
}

static PyObject *run_forward(Call *call, Team *team) {
    PyObject *results = allocate_outputs(call);
    if (results && !run(call, team))
        Py_CLEAR(results);
    return results;
}

PyObject *forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    return read_forward(arguments, count, &call) ? run_forward(&call, &team) : NULL;
}

/* A forward pass with only rules, if guard(q, k, v) is True. Otherwise it gives None, and leaves
 * any fault of the tensors for the caller's next way to report. The guard sees only tensors that
 * were lent, and so have strides. Lending by capsule is too slow to try on the chance. */
PyObject *forward_guarded(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { GUARD = V + 1, RETURN_LSE = RULES + 1, END };
    Call call;
    Team team;
    bool return_lse;
    if (!expect_count(count, END) || !read_library(arguments[LIBRARY], &call.library))
        return NULL;
    if (arguments[GUARD] == Py_None || !call.library.exchange)
        Py_RETURN_NONE;
    call.packed = false;
    if (!start_with_qkv(arguments, &call)) {
        if (!PyErr_ExceptionMatches(PyExc_Exception))
            return NULL;
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *verdict = PyObject_CallFunctionObjArgs(arguments[GUARD], arguments[Q], arguments[K],
                                                     arguments[V], NULL);
    if (!verdict)
        return NULL;
    bool is_accepted = verdict == Py_True;
    Py_DECREF(verdict);
    if (!is_accepted)
        Py_RETURN_NONE;
    if (!read_rules(arguments[RULES], &call.problem) ||
        !read_flag(arguments[RETURN_LSE], &return_lse))
        return NULL;
    describe_outputs(&call.problem, false, return_lse);
    return run_forward(&call, &team);
}

PyObject *plan_forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    return read_forward(arguments, count, &call) ? report_plan(&call, &team) : NULL;
}

static cattn_tensor gradient_of(const cattn_tensor *tensor, int32_t dtype) {
    const int64_t *shape = tensor->shape;
    return cattn_dense(NULL, (cattn_dtype)dtype, shape[0], shape[1], shape[2], shape[3]);
}

/* With out and lse. All are contiguous and without memory. */
static void describe_gradients(Call *call, bool fp32_out, bool deterministic,
                               cattn_gradients *gradients) {
    cattn_attention *problem = &call->problem;
    describe_outputs(problem, fp32_out, true);
    *gradients = (cattn_gradients){.size = sizeof *gradients,
                                   .dout = gradient_of(&problem->out, problem->q.dtype),
                                   .dq = gradient_of(&problem->q, problem->q.dtype),
                                   .dk = gradient_of(&problem->k, problem->q.dtype),
                                   .dv = gradient_of(&problem->v, problem->q.dtype),
                                   .deterministic = deterministic};
    call->gradients = gradients;
}

static const char like_its_tensor[] = "like the tensor that it is the gradient of";

/* The caller's array for a gradient, or in place of None a new one. */
static PyObject *provide(const Call *call, const char *name, PyObject *given,
                         cattn_tensor *tensor) {
    if (given == Py_None)
        return allocate_tensor(call, PER_ELEMENT, tensor);
    return read_described(call, name, given, PER_ELEMENT, like_its_tensor, tensor)
               ? Py_NewRef(given)
               : NULL;
}

PyObject *backward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { DETERMINISTIC = SHARED_ARGUMENTS, OUT, LSE, DOUT, DLSE, DQ, DK, DV, DBIAS, DSINKS, END };
    Call call;
    Team team;
    cattn_gradients gradients;
    bool deterministic;
    if (!read_call(arguments, count, END - SHARED_ARGUMENTS, &call) ||
        !read_flag(arguments[DETERMINISTIC], &deterministic))
        return NULL;
    describe_gradients(&call, false, deterministic, &gradients);
    if (arguments[DLSE] != Py_None)
        gradients.dlse = call.problem.lse;
    if (!read_described(&call, "out", arguments[OUT], PER_ELEMENT, "like q with v's head dimension",
                        &call.problem.out) ||
        !read_described(&call, "lse", arguments[LSE], PER_QUERY,
                        "with the heads before the queries", &call.problem.lse) ||
        !read_described(&call, "dout", arguments[DOUT], PER_ELEMENT, like_its_tensor,
                        &gradients.dout) ||
        (arguments[DLSE] != Py_None && !read_described(&call, "dlse", arguments[DLSE], PER_QUERY,
                                                       like_its_tensor, &gradients.dlse)) ||
        !read_over_scores(&call, "dbias", arguments[DBIAS], KEYS, &gradients.dbias) ||
        !read_over_scores(&call, "dsinks", arguments[DSINKS], HEADS, &gradients.dsinks))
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
    bool fp32_out, deterministic, dbias;
    if (!read_with_flags(arguments, count, 1, &call, &fp32_out, &deterministic) ||
        !read_flag(arguments[count - 1], &dbias))
        return NULL;
    describe_gradients(&call, fp32_out, deterministic, &gradients);
    if (dbias)
        gradients.dbias = gradient_of(&call.problem.bias, call.problem.bias.dtype);
    if (call.problem.sinks.dtype != CATTN_ABSENT)
        gradients.dsinks = gradient_of(&call.problem.sinks, call.problem.sinks.dtype);
    return report_plan(&call, &team);
}
