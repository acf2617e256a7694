/* Score and mask functions, and the tensors that they capture. */
#include "extension.h"

#include <stddef.h>
#include <string.h>

static bool read_word(PyObject *words, Py_ssize_t *next, int32_t *word) {
    PyObject *item = PyTuple_GetItem(words, (*next)++);
    *word = item ? (int32_t)PyLong_AsLong(item) : -1;
    return *word != -1 || !PyErr_Occurred();
}

/* The words are the opcode, the constant or the tensor, the count of operands, and those. */
static bool read_operation(PyObject *words, Py_ssize_t *next, cattn_operation *operation) {
    int32_t count;
    *operation = (cattn_operation){0};
    if (!read_word(words, next, &operation->opcode) ||
        !read_word(words, next, &operation->integer) || !read_word(words, next, &count))
        return false;
    operation->tensor = operation->integer;
    memcpy(&operation->number, &operation->integer, sizeof operation->number);
    if (count > CATTN_MAX_RANK)
        return RAISE(PyExc_ValueError, "a captured tensor has %d axes; it must have at most %d",
                     count, CATTN_MAX_RANK);
    for (int i = 0; i < count; i++)
        if (!read_word(words, next, &operation->operands[i]))
            return false;
    return true;
}

/* A tuple of words. `also` is the problem's pointer to the function. */
static bool read_function(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    UserFunction *function = &AT(UserFunction, field->at);
    Py_ssize_t words = PyTuple_Size(object);
    int64_t count = 0;
    for (Py_ssize_t next = 0; next < words; count++) {
        if (count == CATTN_MAX_OPERATIONS)
            return refuse(call, PyExc_ValueError, field->name, "has more than %d operations",
                          CATTN_MAX_OPERATIONS);
        if (!read_operation(object, &next, &function->operations[count]))
            return false;
    }
    function->descriptor = (cattn_function){.size = sizeof function->descriptor,
                                            .operations = function->operations,
                                            .operation_count = count,
                                            .captured = function->captured};
    AT(const cattn_function *, field->also) = &function->descriptor;
    return words >= 0;
}
const Kind function_kind = {.name = "function", .read = read_function};

static cattn_captured captured_of(const Array *array) {
    cattn_captured captured = {
        .data = array->view.data, .dtype = array->view.dtype, .rank = array->rank};
    memcpy(captured.shape, array->view.shape, sizeof array->view.shape);
    memcpy(captured.stride, array->view.stride, sizeof array->view.stride);
    memcpy(captured.shape + 4, array->further_shape, sizeof array->further_shape);
    memcpy(captured.stride + 4, array->further_stride, sizeof array->further_stride);
    return captured;
}

/* `at` is its function, and `also` its place among that one's tensors. */
static bool read_captured(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)object;
    UserFunction *function = &AT(UserFunction, field->at);
    const cattn_function *given = &function->descriptor;
    if ((call->problem.score_mod != given && call->problem.mask_mod != given) ||
        given->captured_count != (int64_t)field->also)
        return refuse(call, PyExc_ValueError, field->name,
                      "needs its function, and the tensors before it");
    function->captured[function->descriptor.captured_count++] = captured_of(array);
    return true;
}
const Kind captured_kind = {"captured", read_captured,
                            NUMBERS | BIT(CATTN_BOOL) | BIT(CATTN_U8) | BIT(CATTN_I32) |
                                BIT(CATTN_I64),
                            "float32, bfloat16, float16, bool, uint8, int32 or int64"};

/* `also` is the place of its tensor. */
static bool read_dcaptured(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)object;
    if (!call->gradients.dcaptured)
        memset(call->dcaptured, 0, sizeof call->dcaptured);
    call->gradients.dcaptured = call->dcaptured;
    call->dcaptured[field->also] = captured_of(array);
    return true;
}
const Kind dcaptured_kind = {"captured", read_dcaptured, BIT(CATTN_F32), "float32"};

/* (library, record). A summary reads no values, so the keys stand in for them. */
static bool read_summarized(PyObject *const *arguments, Py_ssize_t count, Call *call) {
    if (!start_call(arguments, count, 2, call) || !read_record(call, arguments[1]))
        return false;
    call->problem.v = call->problem.k;
    describe_outputs(call);
    return true;
}

PyObject *plan_mask_mod_summary(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    size_t bytes;
    if (!read_summarized(arguments, count, &call) ||
        !succeeded(&call, cattn_plan_mask_mod_summary(&call.problem, &call.where, &bytes)))
        return NULL;
    return PyLong_FromSize_t(bytes);
}

/* It writes the record's mask_mod_summary. */
PyObject *summarize_mask_mod(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    Call call;
    if (!read_summarized(arguments, count, &call) || !find_workers(&call))
        return NULL;
    void *summary = (void *)call.problem.mask_mod_summary;
    size_t bytes = call.problem.mask_mod_summary_bytes;
    call.problem.mask_mod_summary = NULL;
    call.problem.mask_mod_summary_bytes = 0;
    cattn_status status;
    WITHOUT_GIL(status = cattn_summarize_mask_mod(&call.problem, summary, bytes, &call.where));
    return succeeded(&call, status) ? Py_NewRef(Py_None) : NULL;
}
