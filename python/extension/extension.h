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

/* The headers of 3.12 define these without counting the reference, which 3.10 and 3.11 need. Return
 * Py_NewRef(Py_None) instead. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#undef Py_RETURN_RICHCOMPARE

#define RAISE(type, ...) (PyErr_Format(type, __VA_ARGS__), false)

/* A device is a GPU's ordinal, or this. */
enum { HOST = -1 };

/* NumPy or PyTorch. The references are borrowed from a cattn.arrays.Library, which describes each
 * member. */
typedef struct Library {
    PyObject *allocators, *dtypes, *to_dlpack, *current_stream, *count_threads, *openmp;
    PyObject *tensor_type, *parameter_type, *guards, *admit, *note_writes;
    const DLPackExchangeAPI *exchange; /* or NULL */
} Library;

/* An array's memory, valid while the array lives. */
typedef struct Array {
    cattn_tensor view; /* only the first `rank` axes are set; CATTN_ABSENT for a foreign dtype */
    int32_t rank, device;
    int64_t further_shape[CATTN_MAX_RANK - 4], further_stride[CATTN_MAX_RANK - 4]; /* after those */
} Array;

/* The threads of the OpenMP runtime that an array library has loaded. */
typedef struct Team {
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    unsigned threads;
} Team;

enum { MOST_FIELDS = 128 };

/* A score or mask function, with the arrays that its descriptor points to. */
typedef struct UserFunction {
    cattn_function descriptor;
    cattn_captured captured[CATTN_MAX_CAPTURED];
    cattn_operation operations[CATTN_MAX_OPERATIONS];
} UserFunction;

/* Whether tensors lack their batch axis. */
typedef enum Packing { DENSE, PACKED, BY_RANK } Packing;

/* One call: its record, and the descriptors that are filled from that. */
typedef struct Call {
    Library library;
    PyObject *record;
    cattn_attention problem;
    cattn_new_tokens tokens;
    cattn_gradients gradients;
    cattn_where where;
    Team team;

    const char *leader; /* the first array, which decides the device and the number of sequences */
    int32_t device;
    Packing packing;
    bool is_backward;
    const cattn_weights *weights; /* while the pass is cattn_weigh */
    bool is_tentative;            /* a refusal sets no exception, and only plain types are lent */
    bool takes_host_indices;      /* as cattn_check_indices does */
    uint64_t on_host;             /* the cattn_index_arrays that were */

    uint64_t signature; /* a hash of the record, but for where its arrays lie */

    /* The fields that have no member of their own in a descriptor. */
    cattn_tensor k_cache, v_cache;
    int64_t q_block, k_block, v_block, cache_scale_block;
    int32_t dtype, out_dtype, k_format, v_format;
    bool return_lse, return_remainders, return_tangents, return_row_max, return_key_totals;
    bool heads_first; /* the caller's tensors of tokens are [batch, heads, tokens, dim] */

    /* Borrowed from the record. */
    PyObject *out, *dq, *dk, *dv;
    PyObject *return_weights; /* a tuple of queries, or NULL */
    int array_count;
    PyObject *arrays[MOST_FIELDS]; /* from here on, start_call clears nothing */

    cattn_tangents tangents; /* with return_tangents */
    UserFunction score_mod, mask_mod;
    cattn_captured dcaptured[CATTN_MAX_CAPTURED];
} Call;

/* The axes of a tensor, of which Python sees neither a packed batch nor the LSE's last. */
typedef enum Axes { PER_QUERY = 3, PER_ELEMENT = 4 } Axes;

/* ---- arrays.c: borrowing and allocating ---- */

bool read_library(PyObject *record, Library *library);
bool borrow_array(const Library *library, const char *name, PyObject *object, Array *array);
bool find_stream(const Library *library, int32_t device, void **stream);

/* A new contiguous array with the dtype, shape and device of `array`, whose data it sets. */
PyObject *allocate_array(const Library *library, Array *array);

/* ---- kinds.c: how each kind of field is read ---- */

#define AT(type, offset) (*(type *)((char *)call + (offset)))
#define BIT(dtype) (1U << (dtype))
#define NUMBERS (BIT(CATTN_F32) | BIT(CATTN_BF16) | BIT(CATTN_F16))

typedef struct Field Field;

/* `array` is what `object` lent, or NULL for a kind that is no array. */
typedef bool Reader(Call *call, const Field *field, PyObject *object, const Array *array);

typedef struct Kind {
    const char *name;
    Reader *read;
    uint32_t dtypes;    /* of an array, as bits; 0 for anything else */
    const char *wanted; /* those in words */
} Kind;

/* `at` and `also` are offsets in a Call: of the value, and of what its kind sets beside it. */
struct Field {
    const char *name;
    const Kind *kind;
    size_t at, also;
    cattn_index_array bit;
};

extern const Kind tokens_kind, remainder_kind, cache_kind, per_query_kind, mask_kind, bias_kind,
    summarized_kind, tree_kind, slopes_kind, per_head_kind, scale_kind, per_row_kind, angles_kind,
    summary_kind, seed_kind, offsets_kind, per_sequence_kind, table_kind, rows_kind, per_token_kind,
    flag_kind, gradient_kind, sdpa_kind, number_kind, rate_kind, bound_kind, size_kind,
    integer_kind, word_kind, block_kind, dtype_kind, format_kind, tangents_kind, queries_kind;
extern const Kind function_kind, captured_kind, dcaptured_kind; /* in functions.c */

bool read_field(Call *call, const Field *field, PyObject *object);

/* ---- fields.c: the table of fields, and from a record to descriptors ---- */

/* A new dict from each field's name to that of its kind. */
PyObject *describe_fields(void);

/* Checks the count of arguments, of which the first is the library, and leaves an empty call. */
bool start_call(PyObject *const *arguments, Py_ssize_t count, int wanted, Call *call);
bool read_record(Call *call, PyObject *record);

/* ---- errors.c ---- */

/* Raises "<the field as the caller knows it> <the formatted text>". */
bool refuse(const Call *call, PyObject *type, const char *name, const char *format, ...);
bool refuse_attribute(const Call *call, PyObject *type, const char *name, PyObject *object,
                      const char *attribute, const char *wanted);

/* Raises the library's error, if there is one. `call` may be NULL. */
bool succeeded(const Call *call, cattn_status status);

/* ---- calls.c and helpers.c ---- */

/* The process's setting, which where_on passes on. The GIL guards it. */
extern int64_t spare_multiprocessors;
cattn_where where_on(int32_t device);

/* Completes call->where, with the library's threads or its current stream. */
bool find_workers(Call *call);

static inline void swap_tokens_and_heads(cattn_tensor *tensor) {
    cattn_tensor given = *tensor;
    for (int axis = 1; axis <= 2; axis++) {
        tensor->shape[axis] = given.shape[3 - axis];
        tensor->stride[axis] = given.stride[3 - axis];
    }
}

/* Describes a contiguous out, and lse if it is asked for, unless the record has them. */
void describe_outputs(Call *call);

/* Allocates those two likewise, and gives out or (out, lse). The remainders may follow those. */
PyObject *provide_outputs(Call *call);

/* Reads the record, and describes all that the pass will write. */
bool read_pass(Call *call, PyObject *record);
bool read_append(Call *call, PyObject *record);
bool make_plan(const Call *call, cattn_plan *plan);

/* Runs the pass that has been read, whose results all have memory. */
bool run_call(Call *call);

/* A new array for a described tensor, which loses its batch axis if `is_packed`. */
PyObject *allocate_result(const Call *call, Axes axes, bool is_packed, cattn_tensor *tensor);

/* From the record's q to its out and its q_scale. */
cattn_quantization quantization_of(const Call *call, bool rotate);

typedef PyObject *Function(PyObject *module, PyObject *const *arguments, Py_ssize_t count);
Function forward, forward_if_plain, backward, append, append_if_plain, plan_forward, plan_backward;
Function check_indices, merge, quantize, plan_summary, summarize;
Function plan_mask_mod_summary, summarize_mask_mod;

/* A GPU call gives up the GIL too: a launch blocks when the stream's queue is full. */
#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *thread = PyEval_SaveThread();                                               \
        statement;                                                                                 \
        PyEval_RestoreThread(thread);                                                              \
    } while (0)

/* ---- statistics.c: the calls of cattn_weigh that follow a forward pass ---- */

static inline bool wants_weights(const Call *call) {
    return call->return_key_totals || call->return_weights;
}

/* Appends the key totals and the chosen queries' weights to a list, if they are asked for. */
bool weigh(Call *call, PyObject *results);

/* ---- xla.c: calls from JAX ---- */

Function describe_for_xla;

/* A capsule with the function that XLA calls. */
PyObject *xla_handler(PyObject *module, PyObject *unused);

/* ---- threads.c ---- */

bool watch_for_forks(void);

/* Makes a CPU call use the library's threads. `team` must outlive the call. */
bool choose_threads(const Library *library, Team *team, cattn_where *where);

#endif
