/* Masks, biases and the other modifiers, their gradients and their summaries. cattn._modifiers has
 * explained most mistakes by now, and the library checks the shapes again. */
#include "extension.h"

/* The fields of a cattn._library.Modifiers. */
enum {
    BIAS,
    SINKS,
    ALIBI,
    BIAS_SUMMARY,
    MASK,
    MASK_SUMMARY,
    BLOCK_MASK,
    SEED_ARRAY,
    BLOCK_QUERIES,
    BLOCK_KEYS,
    SOFTCAP,
    DROPOUT,
    SEED,
    OFFSET,
    FIELDS
};

/* Gives an array the four axes of the scores, with its own last one at `last`. */
static bool align_axes(const char *name, PyObject *object, const Array *array, ScoreAxis last,
                       cattn_tensor *tensor) {
    if (array->view.dtype <= CATTN_ABSENT || array->view.dtype > CATTN_BOOL)
        return refuse_attribute(PyExc_TypeError, name, object, "dtype",
                                "bool, float32, bfloat16 or float16");
    int first = (int)last + 1 - array->rank;
    if (first < 0)
        return refuse_attribute(PyExc_ValueError, name, object, "shape",
                                last == KEYS ? "of at most 4 axes" : "of at most 2 axes");
    *tensor =
        (cattn_tensor){.data = array->view.data, .dtype = array->view.dtype, .shape = {1, 1, 1, 1}};
    for (int axis = 0; axis < array->rank; axis++) {
        tensor->shape[first + axis] = array->view.shape[axis];
        tensor->stride[first + axis] = array->view.stride[axis];
    }
    return true;
}

bool read_over_scores(const Call *call, const char *name, PyObject *object, ScoreAxis last,
                      cattn_tensor *tensor) {
    Array array;
    return object == Py_None || (borrow_beside(call, name, object, &array) &&
                                 align_axes(name, object, &array, last, tensor));
}

static bool borrow_summary(const Call *call, const char *name, PyObject *object, Array *array) {
    if (!borrow_beside(call, name, object, array))
        return false;
    const cattn_tensor *view = &array->view;
    return (view->dtype == UINT8 && array->rank == 1 &&
            (view->shape[0] <= 1 || view->stride[0] == 1)) ||
           RAISE(PyExc_TypeError, "%s must be as cattn.summarize made it", name);
}

static bool read_summary(const Call *call, const char *name, PyObject *object, const void **data,
                         size_t *bytes) {
    Array array;
    if (object == Py_None)
        return true;
    if (!borrow_summary(call, name, object, &array))
        return false;
    *bytes = (size_t)array.view.shape[0];
    *data = *bytes ? array.view.data : NULL;
    return true;
}

static bool read_seed_array(Call *call, PyObject *object) {
    Array array;
    if (object == Py_None)
        return true;
    if (!borrow_beside(call, "seed", object, &array))
        return false;
    if (array.view.dtype != INT64)
        return refuse_attribute(PyExc_TypeError, "seed", object, "dtype", "int64");
    if (array.rank != 1 || array.view.shape[0] != 2)
        return refuse_attribute(PyExc_ValueError, "seed", object, "shape", "[2]");
    call->problem.dropout_seed_at = array.view.data;
    call->problem.dropout_offset_at = call->problem.dropout_seed_at + array.view.stride[0];
    return true;
}

/* Modulo 2^64. */
static bool read_word(PyObject *object, uint64_t *word) {
    *word = PyLong_AsUnsignedLongLongMask(object);
    return !PyErr_Occurred();
}

static bool read_numbers(PyObject *const fields[FIELDS], cattn_attention *problem) {
    bool given;
    return read_integer("block_queries", fields[BLOCK_QUERIES], &problem->block_queries, &given) &&
           read_integer("block_keys", fields[BLOCK_KEYS], &problem->block_keys, &given) &&
           read_number("softcap", fields[SOFTCAP], &problem->softcap, &given) &&
           read_number("dropout", fields[DROPOUT], &problem->dropout, &given) &&
           read_word(fields[SEED], &problem->dropout_seed) &&
           read_word(fields[OFFSET], &problem->dropout_offset);
}

bool read_modifiers(Call *call, PyObject *modifiers) {
    PyObject *fields[FIELDS];
    for (int i = 0; i < FIELDS; i++) {
        fields[i] = PyTuple_GetItem(modifiers, i);
        if (!fields[i])
            return false;
    }
    cattn_attention *problem = &call->problem;
    return read_over_scores(call, "mask", fields[MASK], KEYS, &problem->mask) &&
           read_over_scores(call, "bias", fields[BIAS], KEYS, &problem->bias) &&
           read_over_scores(call, "block_mask", fields[BLOCK_MASK], KEYS, &problem->block_mask) &&
           read_over_scores(call, "alibi", fields[ALIBI], HEADS, &problem->alibi) &&
           read_over_scores(call, "sinks", fields[SINKS], HEADS, &problem->sinks) &&
           read_summary(call, "mask's summary", fields[MASK_SUMMARY], &problem->mask_summary,
                        &problem->mask_summary_bytes) &&
           read_summary(call, "bias's summary", fields[BIAS_SUMMARY], &problem->bias_summary,
                        &problem->bias_summary_bytes) &&
           read_seed_array(call, fields[SEED_ARRAY]) && read_numbers(fields, problem);
}

/* The arguments are (library, mask_or_bias), which `own` more must follow. */
static bool read_summarized(PyObject *const *arguments, Py_ssize_t count, int own, Call *call,
                            cattn_tensor *tensor) {
    Array array;
    if (!expect_count(count, 2 + own) || !read_library(arguments[0], &call->library) ||
        !borrow_array(&call->library, "mask_or_bias", arguments[1], &array))
        return false;
    call->leader = "mask_or_bias";
    call->device = array.device;
    call->where = where_on(array.device);
    return align_axes("mask_or_bias", arguments[1], &array, KEYS, tensor);
}

PyObject *plan_summary(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    cattn_tensor tensor;
    size_t bytes;
    if (!read_summarized(arguments, count, 0, &call, &tensor) ||
        !succeeded(cattn_plan_summary(&tensor, &call.where, &bytes)))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

PyObject *summarize(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    Team team;
    cattn_tensor tensor;
    Array summary;
    if (!read_summarized(arguments, count, 1, &call, &tensor) ||
        !borrow_summary(&call, "summary", arguments[2], &summary) || !find_workers(&call, &team))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    cattn_status status =
        cattn_summarize(&tensor, summary.view.data, (size_t)summary.view.shape[0], &call.where);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? Py_NewRef(arguments[2]) : NULL;
}
