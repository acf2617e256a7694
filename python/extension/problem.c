/* From Python arguments to a cattn_attention. This checks only what the descriptor cannot express,
 * such as ranks, devices and the sizes of offsets. The library checks the rest. */
#include "extension.h"

#include <string.h>

int64_t spare_multiprocessors;

cattn_where where_on(int32_t device) {
    cattn_where where = {.size = sizeof where, .spare_multiprocessors = spare_multiprocessors};
    if (device != HOST) {
        where.backend = CATTN_CUDA;
        where.device = device;
    }
    return where;
}

typedef struct DeviceName {
    char text[24];
} DeviceName;

static DeviceName name_device(int32_t device) {
    DeviceName name = {"cpu"};
    if (device != HOST)
        (void)PyOS_snprintf(name.text, sizeof name.text, "cuda:%d", device);
    return name;
}

static bool expect_device(const Call *call, const char *name, const Array *array) {
    return array->device == call->device ||
           RAISE(PyExc_ValueError, "%s is on %s; it must be on %s, like %s", name,
                 name_device(array->device).text, name_device(call->device).text, call->leader);
}

bool borrow_beside(const Call *call, const char *name, PyObject *object, Array *array) {
    return borrow_array(&call->library, name, object, array) && expect_device(call, name, array);
}

bool refuse_attribute(PyObject *type, const char *name, PyObject *object, const char *attribute,
                      const char *wanted) {
    PyObject *value = PyObject_GetAttrString(object, attribute);
    if (value && PyTuple_Check(value)) { /* a shape, which reads alike in every library as a list */
        PyObject *shape = value;
        value = PySequence_List(shape);
        Py_DECREF(shape);
    }
    if (value)
        PyErr_Format(type, "%s has %s %S; it must be %s", name, attribute, value, wanted);
    Py_XDECREF(value);
    return false;
}

bool take_axes(const Call *call, const char *name, PyObject *object, Axes axes, const Array *array,
               cattn_tensor *tensor) {
    static const char *const shapes[2][2] = {
        {"[batch, tokens, heads, dim]", "[tokens, heads, dim]"},
        {"[batch, heads, queries]", "[heads, queries]"}};
    if (array->rank != (int)axes - call->packed)
        return refuse_attribute(PyExc_ValueError, name, object, "shape",
                                shapes[axes == PER_QUERY][call->packed]);
    *tensor = array->view;
    for (int axis = 3; call->packed && axis >= 0; axis--) {
        tensor->shape[axis] = axis ? tensor->shape[axis - 1] : 1;
        tensor->stride[axis] = axis ? tensor->stride[axis - 1] : 0;
    }
    if (axes == PER_QUERY)
        tensor->shape[3] = 1;
    return true;
}

static bool read_array(const Call *call, const char *name, PyObject *object, Axes axes,
                       Array *array, cattn_tensor *tensor) {
    if (!borrow_array(&call->library, name, object, array))
        return false;
    if (array->view.dtype < CATTN_F32 || array->view.dtype > CATTN_F16)
        return refuse_attribute(PyExc_TypeError, name, object, "dtype",
                                axes == PER_QUERY ? "float32"
                                : array->view.dtype == CATTN_F8_E4M3
                                    ? "float32, bfloat16 or float16 (FP8 goes in a cattn.Quantized)"
                                    : "float32, bfloat16 or float16");
    return take_axes(call, name, object, axes, array, tensor);
}

bool read_tensor(const Call *call, const char *name, PyObject *object, Axes axes,
                 cattn_tensor *tensor) {
    Array array;
    return read_array(call, name, object, axes, &array, tensor) &&
           expect_device(call, name, &array);
}

static PyObject *list_of(const int64_t *shape, int first, int end) {
    static const char *const formats[] = {"[LL]", "[LLL]"};
    long long sizes[3] = {0};
    for (int axis = first; axis < end; axis++)
        sizes[axis - first] = shape[axis];
    return Py_BuildValue(formats[end - first - 2], sizes[0], sizes[1], sizes[2]);
}

/* The library's own message would show axes that Python does not see, if there are any. */
static bool expect_shape(const Call *call, const char *name, const cattn_tensor *tensor, Axes axes,
                         const int64_t shape[4], const char *reason) {
    if ((axes == PER_ELEMENT && !call->packed) ||
        memcmp(tensor->shape, shape, sizeof tensor->shape) == 0)
        return true;
    PyObject *given = list_of(tensor->shape, call->packed, (int)axes);
    PyObject *wanted = given ? list_of(shape, call->packed, (int)axes) : NULL;
    if (wanted)
        PyErr_Format(PyExc_ValueError, "%s has shape %S; it must be %S, %s", name, given, wanted,
                     reason);
    Py_XDECREF(given);
    Py_XDECREF(wanted);
    return false;
}

bool read_described(const Call *call, const char *name, PyObject *object, Axes axes,
                    const char *reason, cattn_tensor *tensor) {
    cattn_tensor described = *tensor;
    return read_tensor(call, name, object, axes, tensor) &&
           expect_shape(call, name, tensor, axes, described.shape, reason);
}

static bool check_packed_keys(const Call *call) {
    const cattn_attention *problem = &call->problem;
    const int64_t *k = problem->k.shape;
    return expect_shape(call, "k", &problem->k, PER_ELEMENT,
                        (int64_t[]){1, k[1], k[2], problem->q.shape[3]},
                        "with q's head dimension") &&
           expect_shape(call, "v", &problem->v, PER_ELEMENT,
                        (int64_t[]){1, k[1], k[2], problem->v.shape[3]}, "with k's keys and heads");
}

const char *const sequence_names[SEQUENCE_FIELDS] = {"q_offsets", "k_offsets", "q_lengths",
                                                     "k_lengths", "q_starts",  "k_starts"};

bool read_sequences(Call *call, const char *const names[SEQUENCE_FIELDS], PyObject *sequences,
                    int64_t batch) {
    cattn_attention *problem = &call->problem;
    const int32_t **fields[] = {&problem->q_offsets, &problem->k_offsets, &problem->q_lengths,
                                &problem->k_lengths, &problem->q_starts,  &problem->k_starts};
    problem->sequences = batch;
    problem->has_sequences = true;
    for (int i = 0; i < SEQUENCE_FIELDS; i++) {
        PyObject *object = PyTuple_GetItem(sequences, i);
        Array array;
        if (object == Py_None)
            continue;
        if (!object || !borrow_beside(call, names[i], object, &array))
            return false;
        bool is_offsets = i <= K_OFFSETS;
        long long entries = array.view.shape[0];
        if (array.rank != 1 || (is_offsets && entries == 0))
            return refuse_attribute(PyExc_ValueError, names[i], object, "shape",
                                    is_offsets ? "[sequences + 1]" : "[sequences]");
        if (array.view.dtype != INT32 || (entries > 1 && array.view.stride[0] != 1))
            return RAISE(PyExc_TypeError, "%s must be contiguous int32", names[i]);
        if (i == Q_OFFSETS)
            problem->sequences = entries - 1;
        long long wanted = problem->sequences + is_offsets;
        if (entries != wanted)
            return RAISE(PyExc_ValueError,
                         "%s has %lld entries; it must have %lld, for %lld sequences", names[i],
                         entries, wanted, (long long)problem->sequences);
        *fields[i] = array.view.data;
    }
    return true;
}

bool read_integer(const char *name, PyObject *object, int64_t *value, bool *given) {
    *given = object != Py_None;
    if (!*given)
        return true;
    if (!PyIndex_Check(object) || PyBool_Check(object))
        return RAISE(PyExc_TypeError, "%s is %R; it must be an integer or None", name, object);
    *value = PyNumber_AsSsize_t(object, NULL);
    return *value != -1 || !PyErr_Occurred();
}

static bool read_bound(const char *name, PyObject *object, int64_t *value, bool *given) {
    return read_integer(name, object, value, given) &&
           (!*given || *value >= 0 ||
            RAISE(PyExc_ValueError, "%s is %R; it must be at least 0, or None for no bound", name,
                  object));
}

static bool read_window(PyObject *window, cattn_attention *problem) {
    if (window == Py_None)
        return true;
    if (!(PyTuple_Check(window) || PyList_Check(window)) || PySequence_Size(window) != 2)
        return RAISE(PyExc_TypeError, "window is %R; it must be (left, right) or None", window);
    PyObject *left = PySequence_GetItem(window, 0);
    PyObject *right = left ? PySequence_GetItem(window, 1) : NULL;
    bool done = right &&
                read_bound("window[0]", left, &problem->window_left, &problem->has_window_left) &&
                read_bound("window[1]", right, &problem->window_right, &problem->has_window_right);
    Py_XDECREF(left);
    Py_XDECREF(right);
    return done;
}

bool read_number(const char *name, PyObject *object, double *value, bool *given) {
    *given = object != Py_None;
    if (!*given)
        return true;
    /* A tensor converts to a float too, but would wait for its device and lose its gradient. */
    if (!PyNumber_Check(object) || PyType_GetSlot(Py_TYPE(object), Py_mp_length))
        return RAISE(PyExc_TypeError, "%s is %R; it must be a number or None", name, object);
    *value = PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}

/* A mask or a word in a flag's place would have a truth value too, or a puzzling error. */
static bool read_switch(const char *name, PyObject *object, bool *flag) {
    if (!PyBool_Check(object) && PyType_GetSlot(Py_TYPE(object), Py_mp_length))
        return RAISE(PyExc_TypeError, "%s is a %R; it must be True or False", name,
                     Py_TYPE(object));
    return read_flag(object, flag);
}

bool read_flag(PyObject *object, bool *flag) {
    int truth = PyBool_Check(object) ? object == Py_True : PyObject_IsTrue(object);
    *flag = truth > 0;
    return truth >= 0;
}

/* `rules` is (causal, scale, window, chunk, query_position, invariant). */
bool read_rules(PyObject *rules, cattn_attention *problem) {
    if (PyTuple_Size(rules) != 6)
        return RAISE(PyExc_TypeError, "rules must be a tuple of 6");
    bool has_chunk;
    if (!read_switch("causal", PyTuple_GetItem(rules, 0), &problem->causal) ||
        !read_number("scale", PyTuple_GetItem(rules, 1), &problem->scale, &problem->has_scale) ||
        !read_window(PyTuple_GetItem(rules, 2), problem) ||
        !read_integer("chunk", PyTuple_GetItem(rules, 3), &problem->chunk, &has_chunk) ||
        !read_integer("query_position", PyTuple_GetItem(rules, 4), &problem->query_position,
                      &problem->has_query_position) ||
        !read_switch("invariant", PyTuple_GetItem(rules, 5), &problem->invariant))
        return false;
    return !has_chunk || problem->chunk > 0 ||
           RAISE(PyExc_ValueError, "chunk is %lld; it must be positive or None",
                 (long long)problem->chunk);
}

bool expect_count(Py_ssize_t count, int wanted) {
    return count == wanted ||
           RAISE(PyExc_TypeError, "expected %d arguments, got %zd", wanted, count);
}

bool read_dtype_index(PyObject *object, int32_t *dtype) {
    long index = PyLong_AsLong(object);
    if (index < 0 || index > CATTN_F16 - CATTN_F32)
        return RAISE(PyExc_TypeError, "dtype_index must be 0, 1 or 2");
    *dtype = (int32_t)(CATTN_F32 + index);
    return true;
}

void start_on_device(Call *call, const char *leader, int32_t device) {
    call->problem = (cattn_attention){.size = sizeof call->problem};
    call->gradients = NULL;
    call->leader = leader;
    call->device = device;
    call->where = where_on(device);
}

bool start_call(PyObject *library, const char *leader, PyObject *object, Call *call,
                cattn_tensor *tensor) {
    Array array;
    cattn_tensor read;
    if (!read_library(library, &call->library) ||
        !read_array(call, leader, object, PER_ELEMENT, &array, &read))
        return false;
    start_on_device(call, leader, array.device);
    *tensor = read;
    return true;
}

bool start_with_qkv(PyObject *const *arguments, Call *call) {
    return start_call(arguments[LIBRARY], "q", arguments[Q], call, &call->problem.q) &&
           read_tensor(call, "k", arguments[K], PER_ELEMENT, &call->problem.k) &&
           read_tensor(call, "v", arguments[V], PER_ELEMENT, &call->problem.v);
}

bool read_call(PyObject *const *arguments, Py_ssize_t count, int own, Call *call) {
    if (!expect_count(count, SHARED_ARGUMENTS + own))
        return false;
    PyObject *sequences = arguments[SEQUENCES];
    PyObject *q_offsets = sequences == Py_None ? Py_None : PyTuple_GetItem(sequences, Q_OFFSETS);
    call->packed = q_offsets != Py_None;
    cattn_attention *problem = &call->problem;
    return q_offsets &&
           (is_opened_fp8(arguments[Q]) ? start_with_fp8_qkv : start_with_qkv)(arguments, call) &&
           read_rules(arguments[RULES], problem) &&
           (sequences == Py_None ||
            (read_sequences(call, sequence_names, sequences, problem->q.shape[0]) &&
             check_packed_keys(call))) &&
           (arguments[MODIFIERS] == Py_None || read_modifiers(call, arguments[MODIFIERS]));
}

void describe_outputs(cattn_attention *problem, bool fp32_out, bool with_lse) {
    const int64_t *shape = problem->q.shape;
    int32_t dtype = problem->q.dtype == CATTN_F8_E4M3 ? problem->out.dtype : problem->q.dtype;
    problem->out = cattn_dense(NULL, fp32_out ? CATTN_F32 : (cattn_dtype)dtype, shape[0], shape[1],
                               shape[2], problem->v.shape[3]);
    if (with_lse)
        problem->lse = cattn_dense(NULL, CATTN_F32, shape[0], shape[2], shape[1], 1);
}

PyObject *allocate_tensor(const Call *call, Axes axes, cattn_tensor *tensor) {
    int first = call->packed;
    Array array = {.view.dtype = tensor->dtype, .rank = (int)axes - first, .device = call->device};
    for (int axis = 0; axis < array.rank; axis++) {
        array.view.shape[axis] = tensor->shape[first + axis];
        array.view.stride[axis] = tensor->stride[first + axis];
    }
    PyObject *object = allocate_array(&call->library, &array);
    tensor->data = array.view.data;
    return object;
}
