/* Raising errors. cattn._errors words them as the caller knows the arguments. */
#include "extension.h"

#include <stdarg.h>

/* Raises what function(record, type, field, text) returns, and takes the reference to `text`. */
static bool raise_as_worded(const Call *call, const char *function, PyObject *type,
                            const char *field, PyObject *text) {
    PyObject *module = text ? PyImport_ImportModule("cattn._errors") : NULL;
    PyObject *error =
        module ? PyObject_CallMethod(module, function, "OOzO", call->record, type, field, text)
               : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(text);
    Py_XDECREF(module);
    Py_XDECREF(error);
    return false;
}

bool refuse(const Call *call, PyObject *type, const char *name, const char *format, ...) {
    if (call->is_tentative)
        return false;
    va_list arguments;
    va_start(arguments, format);
    PyObject *text = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    return raise_as_worded(call, "refusal", type, name, text);
}

bool refuse_attribute(const Call *call, PyObject *type, const char *name, PyObject *object,
                      const char *attribute, const char *wanted) {
    PyObject *value = PyObject_GetAttrString(object, attribute);
    if (value && PyTuple_Check(value)) { /* a shape, which reads alike in every library as a list */
        PyObject *shape = value;
        value = PySequence_List(shape);
        Py_DECREF(shape);
    }
    if (value)
        refuse(call, type, name, "has %s %S; it must be %s", attribute, value, wanted);
    Py_XDECREF(value);
    return false;
}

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

bool succeeded(const Call *call, cattn_status status) {
    if (status == CATTN_OK)
        return true;
    if (!call)
        return RAISE(exception_for(status), "%s", cattn_last_error());
    return raise_as_worded(call, "failure", exception_for(status), cattn_last_error_field(),
                           PyUnicode_FromString(cattn_last_error_template()));
}
