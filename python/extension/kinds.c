/* How each kind of field is read. This checks only what a descriptor cannot express, such as types,
 * ranks, devices and the sizes of index arrays. The library judges the values. */
#include "extension.h"

#define NUMBERS_IN_WORDS "float32, bfloat16 or float16"

static bool refuse_shape(const Call *call, const Field *field, PyObject *object,
                         const char *wanted) {
    return refuse_attribute(call, PyExc_ValueError, field->name, object, "shape", wanted);
}

static bool refuse_sizes(const Call *call, const Field *field, PyObject *object, const char *axes,
                         int rank, int64_t first, int64_t second) {
    char wanted[128];
    (void)PyOS_snprintf(wanted, sizeof wanted,
                        rank == 1 ? "%s, which is [%lld]" : "%s, which is [%lld, %lld]", axes,
                        (long long)first, (long long)second);
    return refuse_shape(call, field, object, wanted);
}

/* ---- Tensors of tokens ---- */

static bool take_axes(Call *call, const Field *field, PyObject *object, const Array *array,
                      Axes axes) {
    static const char *const shapes[2][2] = {
        {"[batch, tokens, heads, dim]", "[tokens, heads, dim]"},
        {"[batch, heads, queries]", "[heads, queries]"}};
    if (call->packing == BY_RANK)
        call->packing = array->rank < (int)axes ? PACKED : DENSE;
    bool packed = call->packing == PACKED;
    if (array->rank != (int)axes - packed)
        return refuse_shape(call, field, object, shapes[axes == PER_QUERY][packed]);
    cattn_tensor *tensor = &AT(cattn_tensor, field->at);
    *tensor = array->view;
    for (int axis = 3; packed && axis >= 0; axis--) {
        tensor->shape[axis] = axis ? tensor->shape[axis - 1] : 1;
        tensor->stride[axis] = axis ? tensor->stride[axis - 1] : 0;
    }
    if (axes == PER_QUERY)
        tensor->shape[3] = 1;
    return true;
}

/* `also` keeps the object of a tensor that may be a result. */
static bool read_tokens(Call *call, const Field *field, PyObject *object, const Array *array) {
    if (array->view.dtype == CATTN_F8_E4M3 && !PyDict_GetItemString(call->record, "q_scale"))
        return refuse_attribute(call, PyExc_TypeError, field->name, object, "dtype",
                                NUMBERS_IN_WORDS " (FP8 goes in a cattn.Quantized)");
    if (!take_axes(call, field, object, array, PER_ELEMENT))
        return false;
    if (call->heads_first)
        swap_tokens_and_heads(&AT(cattn_tensor, field->at));
    if (field->also)
        AT(PyObject *, field->also) = object;
    if (!call->problem.has_sequences)
        call->problem.sequences = AT(cattn_tensor, field->at).shape[0];
    call->problem.has_sequences = true;
    return true;
}
const Kind tokens_kind = {"tokens", read_tokens, NUMBERS | BIT(CATTN_F8_E4M3), NUMBERS_IN_WORDS};
const Kind remainder_kind = {"remainder", read_tokens, BIT(CATTN_U8), "uint8"};

static bool read_per_query(Call *call, const Field *field, PyObject *object, const Array *array) {
    return take_axes(call, field, object, array, PER_QUERY);
}
const Kind per_query_kind = {"per_query", read_per_query, NUMBERS, "float32"};

#define CACHES_IN_WORDS                                                                            \
    "float32, bfloat16, float16 or float8_e4m3fn (for q8_0 and q4_0, uint8 in a "                  \
    "cattn.QuantBlocks)"

/* From a view of the bytes of quantised blocks to one of their elements. */
static bool count_elements(const Call *call, const Field *field, cattn_dtype format,
                           cattn_tensor *view) {
    int64_t block = (int64_t)cattn_dtype_bytes(format);
    bool is_whole = view->shape[3] % block == 0 && view->stride[3] == 1;
    for (int axis = 0; axis < 3; axis++) {
        is_whole &= view->shape[axis] <= 1 || view->stride[axis] % block == 0;
        view->stride[axis] = view->stride[axis] / block * CATTN_QUANT_BLOCK;
    }
    view->dtype = format;
    view->shape[3] = view->shape[3] / block * CATTN_QUANT_BLOCK;
    bool is_empty = !(view->shape[0] && view->shape[1] && view->shape[2]);
    return is_whole || is_empty ||
           refuse(call, PyExc_ValueError, field->name,
                  "is %s; its rows must be contiguous, and their size and the other strides "
                  "multiples of %d bytes",
                  cattn_dtype_name(format), (int)block);
}

/* `also` is the format of its quantised blocks, if it has those. */
static bool read_cache(Call *call, const Field *field, PyObject *object, const Array *array) {
    cattn_dtype format = (cattn_dtype)AT(int32_t, field->also);
    if ((array->view.dtype == CATTN_U8) != (format != CATTN_ABSENT))
        return refuse_attribute(call, PyExc_TypeError, field->name, object, "dtype",
                                format ? "uint8, in a cattn.QuantBlocks" : CACHES_IN_WORDS);
    if (array->rank != 4)
        return refuse_shape(call, field, object, "[batch or pages, tokens, kv_heads, dim]");
    AT(cattn_tensor, field->at) = array->view;
    return !format || count_elements(call, field, format, &AT(cattn_tensor, field->at));
}
const Kind cache_kind = {"cache", read_cache, NUMBERS | BIT(CATTN_F8_E4M3) | BIT(CATTN_U8),
                         CACHES_IN_WORDS};

static bool read_angles(Call *call, const Field *field, PyObject *object, const Array *array) {
    const cattn_tensor *view = &array->view;
    AT(cattn_tensor, field->at) =
        (cattn_tensor){.data = view->data,
                       .dtype = view->dtype,
                       .shape = {1, view->shape[0], 1, view->shape[1]},
                       .stride = {0, view->stride[0], 0, view->stride[1]}};
    return array->rank == 2 || refuse_shape(call, field, object, "[positions, pairs]");
}
const Kind angles_kind = {"angles", read_angles, NUMBERS, "float32 or k's"};

/* ---- Tensors with the axes of the scores: [sequences, heads, queries, keys] ---- */

enum { SEQUENCE, HEAD, QUERY, KEY };

/* Puts the array's last axis at `last`, and gives the other axes a size of 1. */
static bool align_axes(Call *call, const Field *field, PyObject *object, const Array *array,
                       int last) {
    int first = last + 1 - array->rank;
    if (first < 0)
        return refuse_shape(call, field, object,
                            last == KEY ? "of at most 4 axes" : "of at most 2 axes");
    cattn_tensor *tensor = &AT(cattn_tensor, field->at);
    *tensor =
        (cattn_tensor){.data = array->view.data, .dtype = array->view.dtype, .shape = {1, 1, 1, 1}};
    for (int axis = 0; axis < array->rank; axis++) {
        tensor->shape[first + axis] = array->view.shape[axis];
        tensor->stride[first + axis] = array->view.stride[axis];
    }
    return true;
}

static bool read_over_scores(Call *call, const Field *field, PyObject *object, const Array *array) {
    return align_axes(call, field, object, array, KEY);
}
const Kind mask_kind = {"mask", read_over_scores, BIT(CATTN_BOOL), "bool"};
const Kind bias_kind = {"bias", read_over_scores, NUMBERS, NUMBERS_IN_WORDS};
const Kind summarized_kind = {"summarized", read_over_scores, NUMBERS | BIT(CATTN_BOOL),
                              "bool, " NUMBERS_IN_WORDS};

static bool read_slopes(Call *call, const Field *field, PyObject *object, const Array *array) {
    return align_axes(call, field, object, array, HEAD);
}
const Kind slopes_kind = {"slopes", read_slopes, NUMBERS, NUMBERS_IN_WORDS};

static bool read_per_head(Call *call, const Field *field, PyObject *object, const Array *array) {
    return array->rank == 1 ? align_axes(call, field, object, array, HEAD)
                            : refuse_shape(call, field, object, "[heads]");
}
const Kind per_head_kind = {"per_head", read_per_head, NUMBERS, NUMBERS_IN_WORDS};

static bool read_tree(Call *call, const Field *field, PyObject *object, const Array *array) {
    cattn_tensor *tree = &AT(cattn_tensor, field->at);
    if (array->rank < 2 || array->rank > 3 || !align_axes(call, field, object, array, KEY) ||
        tree->shape[QUERY] != tree->shape[KEY] ||
        (tree->shape[HEAD] != 1 && tree->shape[HEAD] != call->problem.sequences))
        return refuse_shape(call, field, object, "[n, n] or [sequences, n, n]");
    tree->shape[SEQUENCE] = tree->shape[HEAD];
    tree->stride[SEQUENCE] = tree->stride[HEAD];
    tree->shape[HEAD] = 1;
    return true;
}
const Kind tree_kind = {"tree", read_tree, BIT(CATTN_BOOL), "bool"};

/* A cache's scales by block, [pages, kv_heads, blocks]. `also` says that an append finds them. */
static bool read_per_row(Call *call, const Field *field, PyObject *object, const Array *array) {
    if (field->kind == &per_row_kind)
        AT(bool, field->also) = true;
    return array->rank == 3 ? align_axes(call, field, object, array, QUERY)
                            : refuse_shape(call, field, object, "[pages, kv_heads, blocks]");
}
const Kind per_row_kind = {"per_row", read_per_row, BIT(CATTN_F32), "float32"};

/* `also` is the block of the tensor that it scales. All that are given have one size. */
static bool read_scale(Call *call, const Field *field, PyObject *object, const Array *array) {
    int64_t block = AT(int64_t, field->also);
    if (block) {
        call->problem.scale_block = block;
        return take_axes(call, field, object, array, PER_QUERY);
    }
    bool by_block = call->cache_scale_block && array->rank == 3;
    return by_block ? read_per_row(call, field, object, array)
                    : align_axes(call, field, object, array, HEAD);
}
const Kind scale_kind = {"scale", read_scale, BIT(CATTN_F32), "float32"};

/* `also` is its size. */
static bool read_summary(Call *call, const Field *field, PyObject *object, const Array *array) {
    if (call->is_tentative)
        return false; /* the layer must first ask whether it is out of date */
    int64_t bytes = array->view.shape[0];
    if (array->rank != 1 || (bytes > 1 && array->view.stride[0] != 1))
        return refuse_shape(call, field, object, "as cattn.summarize made it");
    AT(const void *, field->at) = bytes ? array->view.data : NULL;
    AT(size_t, field->also) = (size_t)bytes;
    return true;
}
const Kind summary_kind = {"summary", read_summary, BIT(CATTN_U8), "as cattn.summarize made it"};

/* `also` is the address of its second element. */
static bool read_seed(Call *call, const Field *field, PyObject *object, const Array *array) {
    if (array->rank != 1 || array->view.shape[0] != 2)
        return refuse_shape(call, field, object, "[2]");
    const uint64_t *seed = array->view.data;
    AT(const uint64_t *, field->at) = seed;
    AT(const uint64_t *, field->also) = seed + array->view.stride[0];
    return true;
}
const Kind seed_kind = {"seed", read_seed, BIT(CATTN_I64), "int64"};

/* ---- Indices ---- */

#define INDICES BIT(CATTN_I32) | BIT(CATTN_I64), "int32 or int64"

static bool take_indices(Call *call, const Field *field, const Array *array, bool is_contiguous) {
    AT(const int32_t *, field->at) = array->view.data;
    if (array->view.dtype == CATTN_I64)
        call->problem.int64_arrays |= field->bit;
    if (array->device == HOST)
        call->on_host |= field->bit;
    return is_contiguous || refuse(call, PyExc_TypeError, field->name, "must be contiguous");
}

static bool read_vector(Call *call, const Field *field, PyObject *object, const Array *array) {
    bool is_offsets = field->kind == &offsets_kind;
    long long entries = array->view.shape[0];
    if (array->rank != 1 || (is_offsets && entries == 0))
        return refuse_shape(call, field, object, is_offsets ? "[sequences + 1]" : "[sequences]");
    if (field->bit == CATTN_Q_OFFSETS)
        call->problem.sequences = entries - 1;
    long long sequences = call->problem.sequences;
    if (entries != sequences + is_offsets)
        return refuse(call, PyExc_ValueError, field->name,
                      "has %lld entries; it must have %lld, for %lld sequences", entries,
                      sequences + is_offsets, sequences);
    return take_indices(call, field, array, entries <= 1 || array->view.stride[0] == 1);
}
const Kind offsets_kind = {"offsets", read_vector, INDICES};
const Kind per_sequence_kind = {"per_sequence", read_vector, INDICES};

/* cache_rows is a page table of one column. */
static bool read_table(Call *call, const Field *field, PyObject *object, const Array *array) {
    cattn_attention *problem = &call->problem;
    if (problem->pages_per_sequence)
        return refuse(call, PyExc_ValueError, "page_table",
                      "and cache_rows are both given; to pick rows of a table, pass "
                      "page_table[cache_rows]");
    const cattn_tensor *table = &array->view;
    bool is_paged = field->kind == &table_kind;
    int64_t columns = is_paged ? table->shape[1] : 1;
    if (is_paged && array->rank != 2)
        return refuse_shape(call, field, object, "[sequences, pages]");
    if (array->rank != 1 + is_paged || table->shape[0] != problem->sequences)
        return refuse_sizes(call, field, object, is_paged ? "[sequences, pages]" : "[sequences]",
                            1 + is_paged, problem->sequences, columns);
    if (columns == 0)
        return refuse_shape(call, field, object, "of at least one column");
    problem->pages_per_sequence = columns;
    problem->page_table_stride = table->shape[0] > 1 ? table->stride[0] : columns;
    bool has_contiguous_rows = columns == 1 || table->stride[1] == 1;
    return take_indices(call, field, array,
                        has_contiguous_rows && problem->page_table_stride >= columns);
}
const Kind table_kind = {"table", read_table, INDICES};
const Kind rows_kind = {"rows", read_table, INDICES};

static bool read_per_token(Call *call, const Field *field, PyObject *object, const Array *array) {
    if (!call->problem.k.dtype)
        return refuse(call, PyExc_TypeError, "k", "is None; %s needs new keys", field->name);
    const cattn_tensor *view = &array->view;
    int last = call->packing == DENSE;
    int64_t batch = call->problem.k.shape[0], tokens = call->problem.k.shape[1];
    if (array->rank != last + 1 || view->shape[last] != tokens || (last && view->shape[0] != batch))
        return last ? refuse_sizes(call, field, object, "[batch, tokens]", 2, batch, tokens)
                    : refuse_sizes(call, field, object, "[tokens]", 1, tokens, 0);
    bool is_contiguous =
        (tokens == 1 || view->stride[last] == 1) && (batch == 1 || view->stride[0] == tokens);
    return take_indices(call, field, array, is_contiguous || batch == 0 || tokens == 0);
}
const Kind per_token_kind = {"per_token", read_per_token, INDICES};

/* ---- Flags and numbers. `also` is the flag which says that a zero is meant. ---- */

/* An array converts to a number or a truth value too, but would wait for its device. */
static bool has_length(PyObject *object) {
    return PyType_GetSlot(Py_TYPE(object), Py_mp_length) != NULL;
}

static bool read_flag(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    if (!PyBool_Check(object) && has_length(object))
        return refuse(call, PyExc_TypeError, field->name, "is a %R; it must be True or False",
                      Py_TYPE(object));
    int truth = PyObject_IsTrue(object);
    AT(bool, field->at) = truth > 0;
    return truth >= 0;
}
const Kind flag_kind = {.name = "flag", .read = read_flag};

/* Says that all tensors of tokens are PyTorch's [batch, heads, tokens, dim], and is its enable_gqa.
 * Then out keeps the order that q's axes have in memory. This takes only the two usual orders, with
 * the heads or the tokens outside. */
static bool read_sdpa(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    cattn_attention *problem = &call->problem;
    const int64_t *q = problem->q.shape, *stride = problem->q.stride, dim = problem->v.shape[3];
    bool has_heads_outside = !(0 < stride[1] && stride[1] < stride[2]);
    bool has_batch_inside = 0 < stride[0] && (stride[0] < stride[1] || stride[0] < stride[2]);
    if (!call->is_backward && (stride[3] != 1 || has_batch_inside))
        return refuse(call, PyExc_ValueError, "q", "must have its batch outside, and whole rows");
    if (object != Py_True && problem->k.shape[1] != q[1] && problem->k.shape[1] != 1)
        return refuse(call, PyExc_ValueError, "k", "must have q's heads, or 1");
    if (has_heads_outside) {
        problem->out = cattn_dense(NULL, (cattn_dtype)problem->q.dtype, q[0], q[1], q[2], dim);
        swap_tokens_and_heads(&problem->out);
    }
    swap_tokens_and_heads(&problem->q);
    swap_tokens_and_heads(&problem->k);
    swap_tokens_and_heads(&problem->v);
    AT(bool, field->at) = true;
    return true;
}
const Kind sdpa_kind = {.name = "flag", .read = read_sdpa};

/* For a plan: asks for a contiguous gradient, without memory, of the tensor at `also`. */
static bool read_gradient(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    const cattn_tensor *of = &AT(cattn_tensor, field->also);
    if (object == Py_True)
        AT(cattn_tensor, field->at) = cattn_dense(NULL, (cattn_dtype)of->dtype, of->shape[0],
                                                  of->shape[1], of->shape[2], of->shape[3]);
    return true;
}
const Kind gradient_kind = {.name = "flag", .read = read_gradient};

/* Only a call that has this pays for clearing the tangents, which are read after it. */
static bool read_tangents(Call *call, const Field *field, PyObject *object, const Array *array) {
    call->tangents = (cattn_tangents){.size = sizeof call->tangents};
    return read_flag(call, field, object, array);
}
const Kind tangents_kind = {.name = "flag", .read = read_tangents};

/* A tuple of indices along q's tokens. Negative ones count from the end. */
static bool read_queries(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    long long queries = call->problem.q.shape[1];
    Py_ssize_t count = PyTuple_Size(object);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *entry = PyTuple_GetItem(object, i);
        long long query = PyNumber_AsSsize_t(entry, NULL);
        if (PyErr_Occurred())
            return false;
        if (query < -queries || query >= queries)
            return refuse(call, PyExc_ValueError, field->name,
                          "has the index %S; q has only %lld queries", entry, queries);
    }
    AT(PyObject *, field->at) = object;
    return count >= 0;
}
const Kind queries_kind = {.name = "queries", .read = read_queries};

/* True would count as 1, which is a valid cap and a valid rate. NumPy's is a type of its own. */
static bool is_truth_value(PyObject *object) {
    if (PyFloat_CheckExact(object))
        return false;
    PyObject *name = PyObject_GetAttrString((PyObject *)Py_TYPE(object), "__name__");
    bool is_bool = name && (PyUnicode_CompareWithASCIIString(name, "bool") == 0 ||
                            PyUnicode_CompareWithASCIIString(name, "bool_") == 0);
    Py_XDECREF(name);
    return is_bool;
}

static bool read_number(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    if (is_truth_value(object))
        return refuse(call, PyExc_TypeError, field->name, "is %S; it must be a number", object);
    if (!PyNumber_Check(object) || has_length(object))
        return refuse(call, PyExc_TypeError, field->name, "is %R; it must be a number or None",
                      object);
    if (field->also)
        AT(bool, field->also) = true;
    AT(double, field->at) = PyFloat_AsDouble(object);
    return !PyErr_Occurred();
}
const Kind number_kind = {.name = "number", .read = read_number};
const Kind rate_kind = {.name = "rate", .read = read_number};

/* Integers beyond 64 bits saturate. */
static bool read_integer(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    if (!PyIndex_Check(object) || PyBool_Check(object))
        return refuse(call, PyExc_TypeError, field->name, "is %R; it must be an integer or None",
                      object);
    if (field->also)
        AT(bool, field->also) = true;
    AT(int64_t, field->at) = PyNumber_AsSsize_t(object, NULL);
    return !PyErr_Occurred();
}
const Kind integer_kind = {.name = "integer", .read = read_integer};
const Kind bound_kind = {.name = "bound", .read = read_integer};

/* To the library, a size of 0 would mean that there is none. */
static bool read_size(Call *call, const Field *field, PyObject *object, const Array *array) {
    if (!read_integer(call, field, object, array))
        return false;
    int64_t size = AT(int64_t, field->at);
    if (field->kind == &block_kind && size > INT32_MAX)
        return refuse(call, PyExc_ValueError, field->name, "is %R; it must fit in 32 bits", object);
    return size > 0 || refuse(call, PyExc_ValueError, field->name,
                              "is %R; it must be positive or None", object);
}
const Kind size_kind = {.name = "size", .read = read_size};
const Kind block_kind = {.name = "block", .read = read_size};

/* Modulo 2^64. */
static bool read_word(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    AT(uint64_t, field->at) = PyLong_AsUnsignedLongLongMask(object);
    return !PyErr_Occurred();
}
const Kind word_kind = {.name = "word", .read = read_word};

static bool read_dtype(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    Py_ssize_t index = PySequence_Index(call->library.dtypes, object);
    AT(int32_t, field->at) = (int32_t)(CATTN_F32 + index);
    if (index < 0)
        PyErr_Clear();
    return index >= 0 || refuse(call, PyExc_TypeError, field->name,
                                "is %R; it must be " NUMBERS_IN_WORDS, object);
}
const Kind dtype_kind = {.name = "dtype", .read = read_dtype};

static bool read_format(Call *call, const Field *field, PyObject *object, const Array *array) {
    (void)array;
    for (cattn_dtype format = CATTN_Q8_0; PyUnicode_Check(object) && format <= CATTN_Q4_0; format++)
        if (PyUnicode_CompareWithASCIIString(object, cattn_dtype_name(format)) == 0)
            AT(int32_t, field->at) = format;
    return AT(int32_t, field->at) || refuse(call, PyExc_ValueError, field->name,
                                            "is %R; it must be 'q8_0' or 'q4_0'", object);
}
const Kind format_kind = {.name = "format", .read = read_format};

/* ---- Any field ---- */

typedef struct DeviceName {
    char text[24];
} DeviceName;

static DeviceName name_device(int32_t device) {
    DeviceName name = {"cpu"};
    if (device != HOST)
        (void)PyOS_snprintf(name.text, sizeof name.text, "cuda:%d", device);
    return name;
}

static bool has_plain_type(const Library *library, PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == library->tensor_type || type == library->parameter_type;
}

static void sign(Call *call, const Field *field, uint64_t value) {
    call->signature = (call->signature ^ (uintptr_t)field) * 0x9e3779b97f4a7c15U + value;
}

static uint64_t hash_of_layout(const cattn_tensor *view) {
    uint64_t hash = (uintptr_t)view->data % 16 * 32 + (uint64_t)view->dtype;
    for (int axis = 0; axis < 4; axis++)
        hash = hash * 1000003 + (uint64_t)view->shape[axis] * 2654435761U +
               (uint64_t)view->stride[axis];
    return hash;
}

bool read_field(Call *call, const Field *field, PyObject *object) {
    const Kind *kind = field->kind;
    if (!kind->dtypes) {
        if (!kind->read(call, field, object, NULL))
            return false;
        sign(call, field, (uint64_t)PyObject_Hash(object));
        return !PyErr_Occurred();
    }
    Array array;
    if ((call->is_tentative && !has_plain_type(&call->library, object)) ||
        !borrow_array(&call->library, field->name, object, &array))
        return false;
    if (!call->leader) {
        call->leader = field->name;
        call->device = array.device;
        call->where = where_on(array.device);
    }
    if (!(kind->dtypes & BIT(array.view.dtype)))
        return refuse_attribute(call, PyExc_TypeError, field->name, object, "dtype", kind->wanted);
    bool may_differ = field->bit && call->takes_host_indices && array.device == HOST;
    if (array.device != call->device && !may_differ)
        return refuse(call, PyExc_ValueError, field->name, "is on %s; it must be on %s, like %s",
                      name_device(array.device).text, name_device(call->device).text, call->leader);
    sign(call, field, hash_of_layout(&array.view));
    if (call->is_tentative)
        call->arrays[call->array_count++] = object;
    return kind->read(call, field, object, &array);
}
