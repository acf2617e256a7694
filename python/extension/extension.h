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

/* Beside the cattn_dtypes: those of offsets and lengths, of a seed, and of a summary. */
enum { INT32 = -1, INT64 = -2, UINT8 = -3 };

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

/* The arguments that all calls start with. _native.pyi gives their types, and the others. */
enum { LIBRARY, Q, K, V, SEQUENCES, RULES, MODIFIERS, SHARED_ARGUMENTS };

typedef struct Call {
    Library library;
    cattn_attention problem;
    const cattn_gradients *gradients; /* NULL in the forward pass */
    cattn_where where;
    const char *leader; /* the name of the argument that decides the device */
    int32_t device;
    bool packed;
    bool has_rows;          /* with a cache: its page table is Python's cache_rows */
    bool has_row_scales[2]; /* k_cache and v_cache have a scale for each row */
} Call;

/* The axes of a tensor, of which Python sees neither a packed batch nor the LSE's last. */
typedef enum Axes { PER_QUERY = 3, PER_ELEMENT = 4 } Axes;

/* Reads the shared arguments, which `own` more must follow. It leaves out and lse absent. */
bool read_call(PyObject *const *arguments, Py_ssize_t count, int own, Call *call);
bool read_flag(PyObject *object, bool *flag);

/* The parts of read_call. start_call needs call->packed, and leaves an empty problem. */
bool expect_count(Py_ssize_t count, int wanted);
void start_on_device(Call *call, const char *leader, int32_t device);
bool start_call(PyObject *library, const char *leader, PyObject *object, Call *call,
                cattn_tensor *tensor);
bool read_tensor(const Call *call, const char *name, PyObject *object, Axes axes,
                 cattn_tensor *tensor);
bool take_axes(const Call *call, const char *name, PyObject *object, Axes axes, const Array *array,
               cattn_tensor *tensor);
bool start_with_qkv(PyObject *const *arguments, Call *call);
bool read_rules(PyObject *rules, cattn_attention *problem);

/* The fields of a cattn._library.Sequences. */
enum { Q_OFFSETS, K_OFFSETS, Q_LENGTHS, K_LENGTHS, Q_STARTS, K_STARTS, SEQUENCE_FIELDS };
extern const char *const sequence_names[SEQUENCE_FIELDS];
bool read_sequences(Call *call, const char *const names[SEQUENCE_FIELDS], PyObject *sequences,
                    int64_t batch);

/* For a tensor whose shape is described already, and must stay the same, for that `reason`. */
bool read_described(const Call *call, const char *name, PyObject *object, Axes axes,
                    const char *reason, cattn_tensor *tensor);

/* None leaves the value unset. Integers beyond 64 bits saturate. */
bool read_integer(const char *name, PyObject *object, int64_t *value, bool *given);
bool read_number(const char *name, PyObject *object, double *value, bool *given);

/* From a place among a Library's dtypes. */
bool read_dtype_index(PyObject *object, int32_t *dtype);

/* Borrows an array that must be on the call's device. */
bool borrow_beside(const Call *call, const char *name, PyObject *object, Array *array);
bool refuse_attribute(PyObject *type, const char *name, PyObject *object, const char *attribute,
                      const char *wanted);

/* Describes out and lse as contiguous, without memory. */
void describe_outputs(cattn_attention *problem, bool fp32_out, bool with_lse);

/* A new array for a contiguous tensor, whose data it sets. */
PyObject *allocate_tensor(const Call *call, Axes axes, cattn_tensor *tensor);

/* The process's setting, which where_on passes on. The GIL guards it. */
extern int64_t spare_multiprocessors;
cattn_where where_on(int32_t device);

/* ---- passes.c ---- */

bool succeeded(cattn_status status);

/* Likewise, but with the names that Python has for a cache's arguments. */
bool call_succeeded(const Call *call, cattn_status status);

/* Puts the library's threads or its current stream in call->where. `team` must outlive the call. */
struct Team;
bool find_workers(Call *call, struct Team *team);

/* Plans the pass and gives it its workspace. `owner` gets a reference to that, or NULL for none. */
bool provide_workspace(Call *call, PyObject **owner);
cattn_status run_without_gil(const Call *call);

/* Allocates the problem's out, and its lse if that is described: gives out or (out, lse). */
PyObject *allocate_outputs(Call *call);

typedef PyObject *Function(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
Function forward, forward_guarded, backward, plan_forward, plan_backward;

/* ---- modifiers.c ---- */

/* Where among the scores' axes an array's last one belongs. */
typedef enum ScoreAxis { HEADS = 1, KEYS = 3 } ScoreAxis;

/* None leaves the tensor as it is. */
bool read_over_scores(const Call *call, const char *name, PyObject *object, ScoreAxis last,
                      cattn_tensor *tensor);
bool read_modifiers(Call *call, PyObject *modifiers);

Function plan_summary, summarize;

/* ---- fp8.c ---- */

/* In place of an array, q, k and v may each be a cattn._fp8.Opened. */
static inline bool is_opened_fp8(PyObject *q) {
    return PyTuple_CheckExact(q);
}

/* Like start_with_qkv, but they leave in out the dtype that q stands for. */
bool start_with_fp8_q(PyObject *const *arguments, Call *call);
bool start_with_fp8_qkv(PyObject *const *arguments, Call *call);

Function quantize;

/* ---- cache.c and merge.c ---- */

Function cache_forward, append, merge;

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
