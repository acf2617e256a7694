/* From Python arguments to a cattn_attention. This checks only what the descriptor cannot express,
 * such as ranks, devices and the sizes of offsets. The library checks the rest. */
#include "extension.h"

cattn_where where_on(int32_t device) {
    cattn_where where = {.size = sizeof where};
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

static bool expect_device(const char *name, const Array *array, int32_t device) {
    return array->device == device ||
           RAISE(PyExc_ValueError, "%s is on %s; it must be on %s, like q", name,
                 name_device(array->device).text, name_device(device).text);
}

static bool refuse_attribute(PyObject *type, const char *name, PyObject *object,
                             const char *attribute, const char *wanted) {
    PyObject *value = PyObject_GetAttrString(object, attribute);
    if (value)
        PyErr_Format(type, "%s has %s %S; it must be %s", name, attribute, value, wanted);
    Py_XDECREF(value);
    return false;
}

/* Packed arrays gain a batch axis of 1. */
static bool read_input(const Library *library, const char *name, PyObject *object, bool packed,
                       Array *array) {
    if (!borrow_array(library, name, object, array))
        return false;
    if (array->view.dtype == CATTN_ABSENT || array->view.dtype == INT32)
        return refuse_attribute(PyExc_TypeError, name, object, "dtype",
                                "float32, bfloat16 or float16");
    if (array->rank != (packed ? 3 : 4))
        return refuse_attribute(PyExc_ValueError, name, object, "shape",
                                packed ? "[tokens, heads, dim]" : "[batch, tokens, heads, dim]");
    cattn_tensor *view = &array->view;
    for (int axis = 3; packed && axis >= 0; axis--) {
        view->shape[axis] = axis ? view->shape[axis - 1] : 1;
        view->stride[axis] = axis ? view->stride[axis - 1] : 0;
    }
    return true;
}

/* `sequences` is (q_offsets, k_offsets, q_lengths, k_lengths). */
static bool read_sequences(const Library *library, PyObject *sequences, int32_t device,
                           cattn_attention *problem) {
    enum { OFFSETS = 2 }; /* the first ones */
    static const char *const names[] = {"q_offsets", "k_offsets", "q_lengths", "k_lengths"};
    const int32_t **fields[] = {&problem->q_offsets, &problem->k_offsets, &problem->q_lengths,
                                &problem->k_lengths};
    problem->sequences = problem->q.shape[0];
    for (int i = 0; i < 4; i++) {
        PyObject *object = PyTuple_GetItem(sequences, i);
        Array array;
        if (object == Py_None)
            continue;
        if (!object || !borrow_array(library, names[i], object, &array) ||
            !expect_device(names[i], &array, device))
            return false;
        long long entries = array.view.shape[0];
        if (array.rank != 1 || (i < OFFSETS && entries == 0))
            return refuse_attribute(PyExc_ValueError, names[i], object, "shape",
                                    i < OFFSETS ? "[sequences + 1]" : "[sequences]");
        if (array.view.dtype != INT32 || (entries > 1 && array.view.stride[0] != 1))
            return RAISE(PyExc_TypeError, "%s must be contiguous int32", names[i]);
        if (i == 0)
            problem->sequences = entries - 1;
        long long wanted = problem->sequences + (i < OFFSETS);
        if (entries != wanted)
            return RAISE(PyExc_ValueError,
                         "%s has %lld entries; it must have %lld, for %lld sequences", names[i],
                         entries, wanted, (long long)problem->sequences);
        *fields[i] = array.view.data;
    }
    return true;
}

/* None leaves the field unset. Integers beyond 64 bits saturate. */
static bool read_integer(const char *name, PyObject *object, int64_t *value, bool *given) {
    *given = object != Py_None;
    if (!*given)
        return true;
    if (!PyIndex_Check(object) || PyBool_Check(object))
        return RAISE(PyExc_TypeError, "%s is %R; it must be an integer or None", name, object);
    *value = PyNumber_AsSsize_t(object, NULL);
    return *value != -1 || !PyErr_Occurred();
}

static bool read_window(PyObject *window, cattn_attention *problem) {
    if (window == Py_None)
        return true;
    if (!(PyTuple_Check(window) || PyList_Check(window)) || PySequence_Size(window) != 2)
        return RAISE(PyExc_TypeError, "window is %R; it must be (left, right) or None", window);
    PyObject *left = PySequence_GetItem(window, 0);
    PyObject *right = left ? PySequence_GetItem(window, 1) : NULL;
    bool done =
        right &&
        read_integer("window[0]", left, &problem->window_left, &problem->has_window_left) &&
        read_integer("window[1]", right, &problem->window_right, &problem->has_window_right);
    Py_XDECREF(left);
    Py_XDECREF(right);
    return done;
}

static bool read_scale(PyObject *scale, cattn_attention *problem) {
    problem->has_scale = scale != Py_None;
    if (!problem->has_scale)
        return true;
    /* A tensor converts to a float too, but would wait for its device and lose its gradient. */
    if (!PyNumber_Check(scale) || PyType_GetSlot(Py_TYPE(scale), Py_mp_length))
        return RAISE(PyExc_TypeError, "scale is %R; it must be a number or None", scale);
    problem->scale = PyFloat_AsDouble(scale);
    return !PyErr_Occurred();
}

static bool read_flag(PyObject *object, bool *flag) {
    int truth = PyObject_IsTrue(object);
    *flag = truth > 0;
    return truth >= 0;
}

/* `rules` is (causal, scale, window, chunk, query_position). */
static bool read_rules(PyObject *rules, cattn_attention *problem) {
    if (PyTuple_Size(rules) != 5)
        return RAISE(PyExc_TypeError, "rules must be a tuple of 5");
    bool has_chunk;
    if (!read_flag(PyTuple_GetItem(rules, 0), &problem->causal) ||
        !read_scale(PyTuple_GetItem(rules, 1), problem) ||
        !read_window(PyTuple_GetItem(rules, 2), problem) ||
        !read_integer("chunk", PyTuple_GetItem(rules, 3), &problem->chunk, &has_chunk) ||
        !read_integer("query_position", PyTuple_GetItem(rules, 4), &problem->query_position,
                      &problem->has_query_position))
        return false;
    return !has_chunk || problem->chunk > 0 ||
           RAISE(PyExc_ValueError, "chunk is %lld; it must be positive or None",
                 (long long)problem->chunk);
}

/* The axes from `first` up to `end`; those left out have size 1. */
static Array as_array(const cattn_tensor *tensor, int first, int end, int32_t device) {
    Array array = {.view.dtype = tensor->dtype, .rank = end - first, .device = device};
    for (int axis = first; axis < end; axis++) {
        array.view.shape[axis - first] = tensor->shape[axis];
        array.view.stride[axis - first] = tensor->stride[axis];
    }
    return array;
}

bool read_call(PyObject *const *arguments, Py_ssize_t count, Call *call) {
    if (count != ARGUMENTS)
        return RAISE(PyExc_TypeError, "expected %d arguments, got %zd", ARGUMENTS, count);
    const Library *library = &call->library;
    PyObject *sequences = arguments[SEQUENCES];
    PyObject *q_offsets = sequences == Py_None ? Py_None : PyTuple_GetItem(sequences, 0);
    bool packed = q_offsets != Py_None, fp32_out, return_lse;
    Array q, k, v;
    if (!q_offsets || !read_library(arguments[LIBRARY], &call->library) ||
        !read_input(library, "q", arguments[Q], packed, &q) ||
        !read_input(library, "k", arguments[K], packed, &k) ||
        !read_input(library, "v", arguments[V], packed, &v) || !expect_device("k", &k, q.device) ||
        !expect_device("v", &v, q.device) || !read_flag(arguments[FP32_OUT], &fp32_out) ||
        !read_flag(arguments[RETURN_LSE], &return_lse))
        return false;

    const int64_t *shape = q.view.shape;
    cattn_attention *problem = &call->problem;
    *problem = (cattn_attention){.size = sizeof *problem, .q = q.view, .k = k.view, .v = v.view};
    problem->out = cattn_dense(NULL, fp32_out ? CATTN_F32 : (cattn_dtype)q.view.dtype, shape[0],
                               shape[1], shape[2], v.view.shape[3]);
    call->out = as_array(&problem->out, packed, 4, q.device);
    if (return_lse) {
        problem->lse = cattn_dense(NULL, CATTN_F32, shape[0], shape[2], shape[1], 1);
        call->lse = as_array(&problem->lse, packed, 3, q.device);
    }
    call->where = where_on(q.device);
    return read_rules(arguments[RULES], problem) &&
           (sequences == Py_None || read_sequences(library, sequences, q.device, problem));
}
