/* Borrowing and allocating the arrays of a library. */
#include "extension.h"

#include <string.h>

enum { MAX_RANK = 4 };

static bool open_library(PyObject *record, Library *library) {
    PyObject *exchange;
    const struct {
        const char *name;
        PyObject **value;
    } members[] = {{"allocators", &library->allocators},
                   {"dtypes", &library->dtypes},
                   {"to_dlpack", &library->to_dlpack},
                   {"current_stream", &library->current_stream},
                   {"count_threads", &library->count_threads},
                   {"openmp", &library->openmp},
                   {"tensor_type", &library->tensor_type},
                   {"parameter_type", &library->parameter_type},
                   {"guards", &library->guards},
                   {"admit", &library->admit},
                   {"note_writes", &library->note_writes},
                   {"exchange", &exchange}};
    for (size_t i = 0; i < sizeof members / sizeof *members; i++) {
        PyObject *value = *members[i].value = PyObject_GetAttrString(record, members[i].name);
        if (!value)
            return false;
        Py_DECREF(value); /* the record, which cannot change, keeps it alive */
    }
    library->exchange = NULL;
    if (exchange == Py_None)
        return true;
    const DLPackExchangeAPI *api = PyCapsule_GetPointer(exchange, "dlpack_exchange_api");
    if (api && api->header.version.major == DLPACK_MAJOR_VERSION &&
        api->dltensor_from_py_object_no_sync)
        library->exchange = api;
    return api != NULL;
}

/* The latest is kept, with a reference so that no other record takes its address. The GIL guards
 * it. */
bool read_library(PyObject *record, Library *library) {
    static PyObject *latest_record;
    static Library latest;
    if (record == latest_record) {
        *library = latest;
        return true;
    }
    if (!open_library(record, library))
        return false;
    PyObject *before = latest_record;
    latest_record = Py_NewRef(record);
    latest = *library;
    Py_XDECREF(before);
    return true;
}

static int32_t dtype_of(DLDataType type) {
    if (type.lanes == 1 && type.bits == 16 && type.code == kDLBfloat)
        return CATTN_BF16;
    if (type.lanes == 1 && type.bits == 16 && type.code == kDLFloat)
        return CATTN_F16;
    if (type.lanes == 1 && type.bits == 32 && type.code == kDLFloat)
        return CATTN_F32;
    if (type.lanes == 1 && type.bits == 8 && type.code == kDLFloat8_e4m3fn)
        return CATTN_F8_E4M3;
    if (type.lanes == 1 && type.bits == 32 && type.code == kDLInt)
        return CATTN_I32;
    if (type.lanes == 1 && type.bits == 64 && type.code == kDLInt)
        return CATTN_I64;
    if (type.lanes == 1 && type.bits == 8 && type.code == kDLUInt)
        return CATTN_U8;
    return type.lanes == 1 && type.bits == 8 && type.code == kDLBool ? CATTN_BOOL : CATTN_ABSENT;
}

static bool read_dltensor(const char *name, const DLTensor *tensor, Array *array) {
    DLDeviceType device = tensor->device.device_type;
    if (device != kDLCPU && device != kDLCUDAHost && device != kDLCUDA)
        return RAISE(PyExc_NotImplementedError,
                     "%s is on a device of DLPack type %d; it must be on the CPU or a CUDA GPU",
                     name, (int)device);
    *array = (Array){.view.dtype = dtype_of(tensor->dtype),
                     .rank = tensor->ndim,
                     .device = device == kDLCUDA ? tensor->device.device_id : HOST};
    if (tensor->data)
        array->view.data = (char *)tensor->data + tensor->byte_offset;
    uint64_t dense = 1;
    for (int axis = array->rank <= CATTN_MAX_RANK ? array->rank - 1 : -1; axis >= 0; axis--) {
        bool is_further = axis >= MAX_RANK;
        (is_further ? array->further_shape : array->view.shape)[axis % MAX_RANK] =
            tensor->shape[axis];
        (is_further ? array->further_stride : array->view.stride)[axis % MAX_RANK] =
            tensor->strides ? tensor->strides[axis] : (int64_t)dense;
        dense *= (uint64_t)tensor->shape[axis];
    }
    return true;
}

/* The library would not lend the array: it is sparse, say, or has no memory. */
static bool blame_argument(const char *name) {
    PyObject *type, *reason, *traceback;
    PyErr_Fetch(&type, &reason, &traceback);
    PyErr_Format(PyExc_TypeError, "%s must be a strided tensor with memory of its own: %S", name,
                 reason ? reason : Py_None);
    Py_XDECREF(type);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    return false;
}

static bool borrow_by_capsule(PyObject *to_dlpack, const char *name, PyObject *object,
                              Array *array) {
    PyObject *capsule = PyObject_CallFunctionObjArgs(to_dlpack, object, NULL);
    if (!capsule)
        return blame_argument(name);
    const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
    bool done = managed && read_dltensor(name, &managed->dl_tensor, array);
    Py_DECREF(capsule);
    return done;
}

/* The start of what NumPy's __array_struct__ points to. Unlike DLPack, it lends read-only arrays in
 * every version, and bfloat16; and the buffer protocol is not in the stable ABI of Python 3.10. */
typedef struct ArrayInterface {
    int two, rank;
    char kind;
    int element_bytes, flags;
    const Py_intptr_t *shape, *byte_strides;
    void *data;
} ArrayInterface;

/* Of the opaque kind 'V', cattn.arrays.numpy passes only bfloat16 and float8_e4m3fn. */
static uint8_t code_of(const ArrayInterface *lent) {
    switch (lent->kind) {
    case 'f':
        return kDLFloat;
    case 'V':
        return lent->element_bytes == 1 ? kDLFloat8_e4m3fn : kDLBfloat;
    case 'b':
        return kDLBool;
    case 'i':
        return kDLInt;
    case 'u':
        return kDLUInt;
    default:
        return kDLOpaqueHandle;
    }
}

/* cattn.arrays.numpy passes only aligned arrays in native byte order. */
static bool borrow_from_numpy(const char *name, PyObject *object, Array *array) {
    PyObject *capsule = PyObject_GetAttrString(object, "__array_struct__");
    const ArrayInterface *lent = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    bool done = false;
    if (lent) {
        int64_t shape[CATTN_MAX_RANK] = {0}, strides[CATTN_MAX_RANK] = {0};
        DLTensor tensor = {.data = lent->data,
                           .device = {kDLCPU, 0},
                           .ndim = lent->rank,
                           .dtype = {code_of(lent), (uint8_t)(8 * lent->element_bytes), 1},
                           .shape = shape,
                           .strides = strides};
        for (int axis = 0; axis < lent->rank && axis < CATTN_MAX_RANK; axis++) {
            shape[axis] = lent->shape[axis];
            strides[axis] = lent->byte_strides[axis] / lent->element_bytes;
            if (shape[axis] == 0) /* NumPy calls an empty array aligned wherever it lies */
                tensor.data = NULL;
        }
        done = read_dltensor(name, &tensor, array);
    }
    Py_XDECREF(capsule);
    return done;
}

static bool borrow_by_exchange(const DLPackExchangeAPI *api, const char *name, PyObject *object,
                               Array *array) {
    DLTensor tensor;
    if (api->dltensor_from_py_object_no_sync(object, &tensor) != 0)
        return blame_argument(name);
    return read_dltensor(name, &tensor, array);
}

/* PyTorch lends a tensor whose storage has no memory (a freed shard, or a wrapper made by
 * torch.func) as NULL plus its offset. Real memory seldom lies that low, so few calls must ask. */
static bool expect_memory(const char *name, PyObject *tensor, const Array *array) {
    uint64_t address = (uintptr_t)array->view.data;
    if (address >> 40 || array->view.dtype == CATTN_ABSENT || array->rank > CATTN_MAX_RANK)
        return true;
    for (int axis = 0; axis < array->rank; axis++)
        if ((axis < MAX_RANK ? array->view.shape : array->further_shape)[axis % MAX_RANK] == 0)
            return true;
    PyObject *result = PyObject_CallMethod(tensor, "storage_offset", NULL);
    uint64_t offset = result ? PyLong_AsUnsignedLongLong(result) : 0;
    Py_XDECREF(result);
    if (PyErr_Occurred())
        return false;
    return (address != 0 &&
            address != offset * cattn_dtype_bytes((cattn_dtype)array->view.dtype)) ||
           RAISE(PyExc_TypeError, "%s must be a strided tensor with memory of its own", name);
}

bool borrow_array(const Library *library, const char *name, PyObject *object, Array *array) {
    if (library->to_dlpack == Py_None)
        return borrow_from_numpy(name, object, array);
    bool lent = library->exchange ? borrow_by_exchange(library->exchange, name, object, array)
                                  : borrow_by_capsule(library->to_dlpack, name, object, array);
    return lent && expect_memory(name, object, array);
}

bool find_stream(const Library *library, int32_t device, void **stream) {
    if (library->exchange)
        return library->exchange->current_work_stream(kDLCUDA, device, stream) == 0;
    PyObject *address = PyObject_CallFunction(library->current_stream, "i", device);
    if (!address)
        return false;
    *stream = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    return !PyErr_Occurred();
}

static PyObject *new_tuple(const int64_t *values, int32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *value = PyLong_FromLongLong(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

typedef struct Request {
    int64_t rank, shape[MAX_RANK], stride[MAX_RANK];
    PyObject *dtype;
} Request;

/* An allocator's arguments. Calls tend to repeat them, so the latest are kept: for each rank,
 * and for bytes. The GIL guards those. */
static PyObject *arguments_for(const Array *array, PyObject *dtype) {
    static Request requests[MAX_RANK + 1];
    static PyObject *tuples[MAX_RANK + 1];
    int place = array->view.dtype == CATTN_U8 ? 0 : array->rank;
    Request request = {.dtype = dtype, .rank = array->rank}, *latest = &requests[place];
    PyObject **kept = &tuples[place];
    memcpy(request.shape, array->view.shape, sizeof request.shape);
    memcpy(request.stride, array->view.stride, sizeof request.stride);
    if (*kept && memcmp(latest, &request, sizeof request) == 0)
        return Py_NewRef(*kept);
    /* This may collect garbage, and so let other threads in. */
    PyObject *tuple = Py_BuildValue("NNO", new_tuple(request.shape, array->rank),
                                    new_tuple(request.stride, array->rank), dtype);
    PyObject *before = *kept;
    *kept = Py_XNewRef(tuple);
    *latest = request;
    Py_XDECREF(before);
    return tuple;
}

/* Indexing a subclass of dict is slow, so that is left for a device that is not in it yet. */
static PyObject *find_allocator(const Library *library, PyObject *device) {
    PyObject *known = PyDict_GetItemWithError(library->allocators, device);
    if (known)
        return Py_NewRef(known);
    return PyErr_Occurred() ? NULL : PyObject_GetItem(library->allocators, device);
}

PyObject *allocate_array(const Library *library, Array *array) {
    int32_t place = array->view.dtype == CATTN_U8 ? CATTN_F16 + 1 : array->view.dtype;
    PyObject *dtype = PyTuple_GetItem(library->dtypes, place - CATTN_F32);
    PyObject *device = dtype ? PyLong_FromLong(array->device) : NULL;
    PyObject *allocator = device ? find_allocator(library, device) : NULL;
    PyObject *arguments = allocator ? arguments_for(array, dtype) : NULL;
    PyObject *object = arguments ? PyObject_Call(allocator, arguments, NULL) : NULL;
    Py_XDECREF(device);
    Py_XDECREF(allocator);
    Py_XDECREF(arguments);
    if (object && !borrow_array(library, "a new array", object, array))
        Py_CLEAR(object);
    return object;
}
