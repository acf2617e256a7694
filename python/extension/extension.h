/* The Python extension. It uses only the stable ABI, and reaches arrays through DLPack and NumPy's
 * array interface, so one binary serves every Python, NumPy and PyTorch.
 *
 * A function that returns false or NULL has set a Python exception. */
#ifndef CATTN_EXTENSION_H
#define CATTN_EXTENSION_H

#include <Python.h>

#include <cattn.h>
#include <dlpack.h>

#if DLPACK_MAJOR_VERSION != 1 || DLPACK_MINOR_VERSION < 2
#error "dlpack.h must be version 1.2 or later; pip install apache-tvm-ffi provides it"
#endif

#define RAISE(type, ...) (PyErr_Format(type, __VA_ARGS__), false)

/* A device is a GPU's ordinal, or this. */
enum { HOST = -1 };

/* Beside the cattn_dtypes: offsets and lengths. */
enum { INT32 = -1 };

/* NumPy or PyTorch. The references are borrowed from a cattn._library.Library, which describes
 * each field. */
typedef struct Library {
    PyObject *allocators, *dtypes, *to_dlpack, *current_stream, *count_threads, *openmp;
    const DLPackExchangeAPI *exchange; /* or NULL */
} Library;

/* An array's memory, valid while the array lives. */
typedef struct Array {
    cattn_tensor view; /* only the first `rank` axes are set; CATTN_ABSENT for a foreign dtype */
    int32_t rank, device;
} Array;

/* ---- arrays.c ---- */

bool read_library(PyObject *tuple, Library *library);
bool borrow_array(const Library *library, const char *name, PyObject *object, Array *array);
bool find_stream(const Library *library, int32_t device, void **stream);

/* A new contiguous array with the dtype, shape and device of `array`, whose data it sets. */
PyObject *allocate_array(const Library *library, Array *array);

/* ---- problem.c ---- */

/* The arguments of forward and plan, in order. _native.pyi gives their types. */
enum { LIBRARY, Q, K, V, SEQUENCES, RULES, FP32_OUT, RETURN_LSE, ARGUMENTS };

/* A call with its outputs described but not yet allocated. */
typedef struct Call {
    Library library;
    cattn_attention problem;
    cattn_where where;
    Array out, lse; /* as Python sees them: without the batch axis if packed */
} Call;

bool read_call(PyObject *const *arguments, Py_ssize_t count, Call *call);
cattn_where where_on(int32_t device);

/* ---- threads.c ---- */

/* The threads of the OpenMP runtime that an array library has loaded. */
typedef struct Team {
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    unsigned threads;
} Team;

bool watch_for_forks(void);

/* Makes a CPU call use the library's threads. `team` must outlive the call. */
bool choose_threads(const Library *library, Team *team, cattn_where *where);

#endif
