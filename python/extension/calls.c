/* The calls on a problem. Each takes (library, record), and gets its results and its workspace from
 * the library's allocator. */
#include "extension.h"

int64_t spare_multiprocessors;

cattn_where where_on(int32_t device) {
    cattn_where where = {.size = sizeof where, .spare_multiprocessors = spare_multiprocessors};
    if (device != HOST) {
        where.backend = CATTN_CUDA;
        where.device = device;
    }
    return where;
}

bool find_workers(Call *call) {
    return call->device == HOST ? choose_threads(&call->library, &call->team, &call->where)
                                : find_stream(&call->library, call->device, &call->where.stream);
}

/* ---- Results ---- */

/* A contiguous tensor without memory, unless the record has given one. */
static void describe(cattn_tensor *tensor, int32_t dtype, const int64_t shape[4]) {
    if (!tensor->dtype)
        *tensor = cattn_dense(NULL, (cattn_dtype)dtype, shape[0], shape[1], shape[2], shape[3]);
}

/* The dtype that q stands for. */
static int32_t dtype_of_q(const Call *call) {
    return call->dtype ? call->dtype : call->problem.q.dtype;
}

void describe_outputs(Call *call) {
    cattn_attention *problem = &call->problem;
    const int64_t *q = problem->q.shape;
    describe(&problem->out, call->out_dtype ? call->out_dtype : dtype_of_q(call),
             (int64_t[]){q[0], q[1], q[2], problem->v.shape[3]});
    const int64_t per_query[4] = {q[0], q[2], q[1], 1};
    bool weighs = wants_weights(call);
    if (call->return_lse || call->is_backward || weighs)
        describe(&problem->lse, CATTN_F32, per_query);
    if (call->return_remainders || weighs)
        describe(&problem->lse_remainder, CATTN_F32, per_query);
    if (call->return_row_max)
        describe(&problem->row_max, CATTN_F32, per_query);
    if (call->return_tangents)
        describe(&call->tangents.out, problem->out.dtype, problem->out.shape);
    if (call->return_tangents && call->return_lse)
        describe(&call->tangents.lse, CATTN_F32, per_query);
    if (call->return_remainders && problem->out.dtype != CATTN_F32)
        describe(&problem->out_remainder, CATTN_U8, problem->out.shape);
}

PyObject *allocate_result(const Call *call, Axes axes, bool is_packed, cattn_tensor *tensor) {
    int first = is_packed;
    Array array = {.view.dtype = tensor->dtype, .rank = (int)axes - first, .device = call->device};
    for (int axis = 0; axis < array.rank; axis++) {
        array.view.shape[axis] = tensor->shape[first + axis];
        array.view.stride[axis] = tensor->stride[first + axis];
    }
    if (call->heads_first && axes == PER_ELEMENT)
        swap_tokens_and_heads(&array.view);
    PyObject *object = allocate_array(&call->library, &array);
    tensor->data = array.view.data;
    return object;
}

/* The caller's array for a described tensor, or in place of NULL a new one. */
static PyObject *provide(const Call *call, PyObject *given, Axes axes, cattn_tensor *tensor) {
    return given ? Py_NewRef(given) : allocate_result(call, axes, call->packing == PACKED, tensor);
}

/* An output in fp32 has None for its remainder. */
static PyObject *with_remainders(Call *call, PyObject *out, PyObject *lse) {
    cattn_attention *problem = &call->problem;
    PyObject *of_out = problem->out_remainder.dtype
                           ? provide(call, NULL, PER_ELEMENT, &problem->out_remainder)
                           : Py_NewRef(Py_None);
    PyObject *of_lse = of_out ? provide(call, NULL, PER_QUERY, &problem->lse_remainder) : NULL;
    PyObject *all = of_lse ? PyTuple_Pack(4, out, lse, of_out, of_lse) : NULL;
    Py_XDECREF(of_out);
    Py_XDECREF(of_lse);
    return all;
}

PyObject *provide_outputs(Call *call) {
    PyObject *out = provide(call, call->out, PER_ELEMENT, &call->problem.out);
    if (!out || !call->return_lse)
        return out;
    PyObject *lse = provide(call, NULL, PER_QUERY, &call->problem.lse);
    PyObject *all = !lse                      ? NULL
                    : call->return_remainders ? with_remainders(call, out, lse)
                                              : PyTuple_Pack(2, out, lse);
    Py_DECREF(out);
    Py_XDECREF(lse);
    return all;
}

/* ---- Reading a pass ---- */

static bool check_out_dtype(const Call *call) {
    int32_t dtype = call->out_dtype, given = call->problem.out.dtype;
    bool fits = given ? dtype == given : dtype == CATTN_F32 || dtype == dtype_of_q(call);
    return !dtype || fits ||
           refuse(call, PyExc_TypeError, "out_dtype", "is %S; it must be %s",
                  PyTuple_GetItem(call->library.dtypes, dtype - CATTN_F32),
                  given ? "that of out, or None" : "q's dtype or float32");
}

static void describe_gradients(Call *call) {
    const cattn_attention *problem = &call->problem;
    cattn_gradients *gradients = &call->gradients;
    describe(&gradients->dout, problem->q.dtype, problem->out.shape);
    describe(&gradients->dq, problem->q.dtype, problem->q.shape);
    describe(&gradients->dk, problem->k.dtype, problem->k.shape);
    describe(&gradients->dv, problem->v.dtype, problem->v.shape);
}

bool read_pass(Call *call, PyObject *record) {
    cattn_attention *problem = &call->problem;
    cattn_new_tokens *tokens = &call->tokens;
    if (!read_record(call, record) || !check_out_dtype(call))
        return false;
    describe_outputs(call);
    if (call->is_backward)
        describe_gradients(call);
    if (tokens->cos.dtype)
        describe(&tokens->rotated_q, problem->q.dtype, problem->q.shape);
    if (tokens->k.dtype || tokens->v.dtype || tokens->cos.dtype)
        problem->new_tokens = tokens;
    return !problem->new_tokens || tokens->k.dtype ||
           refuse(call, PyExc_TypeError, "k", "is None; v and rotary need new keys");
}

static int64_t index_at(const int32_t *array, bool is_int64, int64_t i) {
    return is_int64 ? ((const int64_t *)(const void *)array)[i] : array[i];
}

/* So that the workspace of a packed backward pass follows its longest sequence. The library judges
 * the offsets later. */
static void find_longest_keys(Call *call) {
    const cattn_attention *problem = &call->problem;
    if (call->device != HOST || !problem->k_offsets)
        return;
    bool is_int64 = problem->int64_arrays & CATTN_K_OFFSETS;
    for (int64_t s = 0; s < problem->sequences; s++) {
        int64_t begin = index_at(problem->k_offsets, is_int64, s);
        int64_t end = index_at(problem->k_offsets, is_int64, s + 1);
        if (0 <= begin && begin < end && end - begin > call->gradients.longest_keys)
            call->gradients.longest_keys = end - begin;
    }
}

/* ---- Running it ---- */

bool make_plan(const Call *call, cattn_plan *plan) {
    *plan = (cattn_plan){.size = sizeof *plan};
    const cattn_attention *problem = &call->problem;
    const cattn_where *where = &call->where;
    return succeeded(call,
                     call->is_backward ? cattn_plan_backward(problem, &call->gradients, where, plan)
                     : call->weights   ? cattn_plan_weigh(problem, call->weights, where, plan)
                     : call->return_tangents ? cattn_plan_jvp(problem, &call->tangents, where, plan)
                                             : cattn_plan_forward(problem, where, plan));
}

static cattn_status run_pass(const Call *call) {
    cattn_status status;
    const cattn_attention *problem = &call->problem;
    const cattn_where *where = &call->where;
    WITHOUT_GIL(status = call->is_backward       ? cattn_backward(problem, &call->gradients, where)
                         : call->weights         ? cattn_weigh(problem, call->weights, where)
                         : call->return_tangents ? cattn_jvp(problem, &call->tangents, where)
                                                 : cattn_forward(problem, where));
    return status;
}

/* False if there was no memory. */
static bool run_with_workspace(Call *call, size_t bytes, cattn_status *status) {
    PyObject *workspace = NULL;
    if (bytes) {
        int64_t floats = (int64_t)(bytes / sizeof(float)) + 1;
        Array array = {.view = {.dtype = CATTN_F32, .shape = {floats}, .stride = {1}},
                       .rank = 1,
                       .device = call->device};
        workspace = allocate_array(&call->library, &array);
        if (!workspace)
            return false;
        call->where.workspace = array.view.data;
    }
    call->where.workspace_bytes = bytes;
    *status = run_pass(call);
    call->where.workspace = NULL;
    Py_XDECREF(workspace); /* the allocator reuses it only for later work on the same stream */
    return true;
}

/* A plan takes as long as a launch, and a model repeats its calls. So a forward pass first tries
 * the workspace that the last call with its signature needed, and the library says if that is too
 * small. Most new calls without a cache need none. The GIL guards the sizes. */
bool run_call(Call *call) {
    static struct {
        uint64_t signature;
        size_t bytes;
    } needs[16];
    if (!find_workers(call))
        return false;
    size_t slot = (call->signature * 0x9e3779b97f4a7c15U) >> 60;
    bool is_known = needs[slot].signature == call->signature;
    cattn_status status = CATTN_WORKSPACE_TOO_SMALL;
    bool attends = !call->is_backward && !call->weights;
    if (attends && (is_known || !call->problem.has_cache) &&
        !run_with_workspace(call, is_known ? needs[slot].bytes : 0, &status))
        return false;
    if (status == CATTN_WORKSPACE_TOO_SMALL) {
        cattn_plan plan;
        if (!make_plan(call, &plan))
            return false;
        if (attends) {
            needs[slot].signature = call->signature;
            needs[slot].bytes = plan.workspace_bytes;
        }
        if (!run_with_workspace(call, plan.workspace_bytes, &status))
            return false;
    }
    return succeeded(call, status);
}

/* Gives memory to a tensor, if it is described, and keeps its array in a list. */
static bool provide_in(PyObject *list, const Call *call, PyObject *given, Axes axes,
                       cattn_tensor *tensor) {
    if (!tensor->dtype)
        return true;
    PyObject *array = provide(call, given, axes, tensor);
    bool is_kept = array && PyList_Append(list, array) == 0;
    Py_XDECREF(array);
    return is_kept;
}

/* In the order of `results_of` in _fields.py. `rest` gets what is needed but not asked for. */
static bool provide_all(Call *call, PyObject *results, PyObject *rest) {
    cattn_attention *p = &call->problem;
    bool lacks_remainder = call->return_remainders && !p->out_remainder.dtype;
    return provide_in(results, call, call->out, PER_ELEMENT, &p->out) &&
           provide_in(call->return_lse ? results : rest, call, NULL, PER_QUERY, &p->lse) &&
           provide_in(results, call, NULL, PER_ELEMENT, &p->out_remainder) &&
           (!lacks_remainder || PyList_Append(results, Py_None) == 0) &&
           provide_in(call->return_remainders ? results : rest, call, NULL, PER_QUERY,
                      &p->lse_remainder) &&
           (!call->return_tangents ||
            (provide_in(results, call, NULL, PER_ELEMENT, &call->tangents.out) &&
             provide_in(results, call, NULL, PER_QUERY, &call->tangents.lse))) &&
           provide_in(results, call, NULL, PER_QUERY, &p->row_max) &&
           provide_in(rest, call, NULL, PER_ELEMENT, &call->tokens.rotated_q);
}

/* A forward pass with tangents or statistics. */
static PyObject *run_with_further_results(Call *call) {
    PyObject *results = PyList_New(0), *rest = PyList_New(0);
    bool is_done = results && rest && provide_all(call, results, rest) && run_call(call) &&
                   weigh(call, results);
    PyObject *all = is_done ? PyList_AsTuple(results) : NULL;
    Py_XDECREF(results);
    Py_XDECREF(rest);
    return all;
}

static PyObject *run_forward(Call *call) {
    if (call->return_tangents || call->return_row_max || wants_weights(call))
        return run_with_further_results(call);
    PyObject *results = provide_outputs(call), *rotated = NULL;
    bool rotates = call->tokens.rotated_q.dtype;
    if (results && rotates)
        rotated = provide(call, NULL, PER_ELEMENT, &call->tokens.rotated_q);
    if (results && ((rotates && !rotated) || !run_call(call)))
        Py_CLEAR(results);
    Py_XDECREF(rotated);
    return results;
}

PyObject *forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    bool is_read = start_call(arguments, count, 2, &call) && read_pass(&call, arguments[1]);
    return is_read ? run_forward(&call) : NULL;
}

/* True if the library's guard for so many arrays accepts them, and otherwise what its `admit` says.
 * Both see only tensors that were lent, and so have strides. */
static PyObject *ask_for_admission(const Call *call) {
    PyObject *arrays = PyTuple_New(call->array_count), *count = PyLong_FromLong(call->array_count);
    PyObject *answer = NULL;
    if (arrays && count) {
        for (int i = 0; i < call->array_count; i++)
            PyTuple_SetItem(arrays, i, Py_NewRef(call->arrays[i]));
        PyObject *guard = Py_XNewRef(PyDict_GetItem(call->library.guards, count));
        answer = guard ? PyObject_Call(guard, arrays, NULL) : Py_NewRef(Py_False);
        Py_XDECREF(guard);
    }
    if (answer == Py_False) {
        Py_DECREF(answer);
        answer = PyObject_Call(call->library.admit, arrays, NULL);
    }
    Py_XDECREF(arrays);
    Py_XDECREF(count);
    return answer;
}

/* Runs the call if its record can be read as it is, and its tensors are just their memory.
 * Otherwise it gives None or `admit`'s answer, and leaves any fault for the caller to report. */
static PyObject *run_if_plain(PyObject *const *arguments, Py_ssize_t count,
                              bool (*read)(Call *, PyObject *), PyObject *(*work)(Call *)) {
    Call call;
    if (!start_call(arguments, count, 2, &call))
        return NULL;
    call.is_tentative = true;
    if (!read(&call, arguments[1])) {
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
            return NULL;
        PyErr_Clear();
        return Py_NewRef(Py_None);
    }
    PyObject *answer = ask_for_admission(&call);
    if (answer != Py_True)
        return answer;
    Py_DECREF(answer);
    PyObject *results = work(&call);
    if (results && (call.out || call.tokens.k.dtype)) {
        PyObject *noted = PyObject_CallFunctionObjArgs(call.library.note_writes, call.record, NULL);
        if (!noted)
            Py_CLEAR(results);
        Py_XDECREF(noted);
    }
    return results;
}

PyObject *forward_if_plain(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    return run_if_plain(arguments, count, read_pass, run_forward);
}

bool read_append(Call *call, PyObject *record) {
    if (!read_record(call, record))
        return false;
    call->problem.q = call->tokens.rotated_q;
    return true;
}

static PyObject *run_append(Call *call) {
    cattn_status status;
    if (!find_workers(call))
        return NULL;
    WITHOUT_GIL(status = cattn_append(&call->problem, &call->tokens, &call->where));
    return succeeded(call, status) ? Py_NewRef(Py_True) : NULL;
}

PyObject *append(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    bool is_read = start_call(arguments, count, 2, &call) && read_append(&call, arguments[1]);
    return is_read ? run_append(&call) : NULL;
}

PyObject *append_if_plain(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    return run_if_plain(arguments, count, read_append, run_append);
}

PyObject *backward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    if (!start_call(arguments, count, 2, &call))
        return NULL;
    call.is_backward = true;
    if (!read_pass(&call, arguments[1]))
        return NULL;
    find_longest_keys(&call);
    PyObject *dq = provide(&call, call.dq, PER_ELEMENT, &call.gradients.dq);
    PyObject *dk = dq ? provide(&call, call.dk, PER_ELEMENT, &call.gradients.dk) : NULL;
    PyObject *dv = dk ? provide(&call, call.dv, PER_ELEMENT, &call.gradients.dv) : NULL;
    PyObject *all = dv && run_call(&call) ? PyTuple_Pack(3, dq, dk, dv) : NULL;
    Py_XDECREF(dq);
    Py_XDECREF(dk);
    Py_XDECREF(dv);
    return all;
}

/* Judges the index arrays that are still on the host. A record without q is an append. */
PyObject *check_indices(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    if (!start_call(arguments, count, 2, &call))
        return NULL;
    call.takes_host_indices = true;
    bool is_pass = PyDict_GetItemString(arguments[1], "q") != NULL;
    if (!(is_pass ? read_pass : read_append)(&call, arguments[1]))
        return NULL;
    cattn_status status =
        cattn_check_indices(&call.problem, is_pass ? NULL : &call.tokens, call.on_host);
    return succeeded(&call, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *plan_pass(PyObject *const *arguments, Py_ssize_t count, bool is_backward) {
    Call call;
    cattn_plan plan;
    if (!start_call(arguments, count, 2, &call))
        return NULL;
    call.is_backward = is_backward;
    if (!read_pass(&call, arguments[1]))
        return NULL;
    find_longest_keys(&call);
    if ((call.device == HOST && !find_workers(&call)) || !make_plan(&call, &plan))
        return NULL;
    return Py_BuildValue("sKii", plan.kernel, (unsigned long long)plan.workspace_bytes,
                         plan.tile_queries, plan.tile_keys);
}

PyObject *plan_forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    return plan_pass(arguments, count, false);
}

PyObject *plan_backward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    return plan_pass(arguments, count, true);
}
