/* The module cattn._native, and its functions that take no arrays. */
#include "extension.h"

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
    return succeeded(NULL, cattn_count_devices(CATTN_CUDA, &count)) ? PyLong_FromLong(count) : NULL;
}

static PyObject *describe_device(PyObject *module, PyObject *ordinal) {
    (void)module;
    cattn_where where;
    cattn_device device = {.size = sizeof device};
    if (!read_device(ordinal, &where) || !succeeded(NULL, cattn_describe_device(&where, &device)))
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

static PyObject *get_spare(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromLongLong(spare_multiprocessors);
}

static PyObject *set_spare(PyObject *module, PyObject *count) {
    (void)module;
    int value;
    if (!PyArg_Parse(count, "i", &value))
        return NULL;
    spare_multiprocessors = value;
    return Py_NewRef(Py_None);
}

static PyObject *version(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyUnicode_FromString(cattn_version());
}

static PyObject *fields(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return describe_fields();
}

#define FAST(function) #function, (PyCFunction)(void (*)(void))(function), METH_FASTCALL, NULL

static PyMethodDef functions[] = {
    {FAST(forward)},
    {FAST(forward_if_plain)},
    {FAST(backward)},
    {FAST(append)},
    {FAST(append_if_plain)},
    {FAST(plan_forward)},
    {FAST(plan_backward)},
    {FAST(check_indices)},
    {FAST(merge)},
    {FAST(quantize)},
    {FAST(plan_summary)},
    {FAST(summarize)},
    {FAST(plan_mask_mod_summary)},
    {FAST(summarize_mask_mod)},
    {FAST(describe_for_xla)},
    {"xla_handler", xla_handler, METH_NOARGS, NULL},
    {"fields", fields, METH_NOARGS, NULL},
    {"get_spare_multiprocessors", get_spare, METH_NOARGS, NULL},
    {"set_spare_multiprocessors", set_spare, METH_O, NULL},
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
