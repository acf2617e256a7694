/* Attention over a KV cache, and appending to one. Arrays that cannot be read in place are refused
 * here, and converted by the layers. */
#include "extension.h"

/* The fields of a cattn._library.Cache, and of a NewTokens. */
enum { PAGE_TABLE, CACHE_ROWS, K_SCALE, V_SCALE, TREE_MASK, SCALE_BLOCK, CACHE_FIELDS };
enum { NEW_K, NEW_V, COS, SIN, SLOTS, POSITIONS, INTERLEAVED, COLUMN, NEW_FIELDS };

static bool unpack(PyObject *tuple, PyObject **fields, int count) {
    for (int i = 0; i < count; i++) {
        fields[i] = PyTuple_GetItem(tuple, i);
        if (!fields[i])
            return false;
    }
    return true;
}

static bool refuse_shape(const char *name, PyObject *object, const char *axes, int rank,
                         int64_t first, int64_t second) {
    char wanted[128];
    (void)PyOS_snprintf(wanted, sizeof wanted,
                        rank == 1 ? "%s, which is [%lld]" : "%s, which is [%lld, %lld]", axes,
                        (long long)first, (long long)second);
    return refuse_attribute(PyExc_ValueError, name, object, "shape", wanted);
}

/* ---- The cache ---- */

static bool read_rows(const Call *call, const char *name, PyObject *object, cattn_tensor *tensor) {
    Array array;
    if (!borrow_beside(call, name, object, &array))
        return false;
    if (array.view.dtype <= CATTN_ABSENT || array.view.dtype == CATTN_BOOL)
        return refuse_attribute(PyExc_TypeError, name, object, "dtype",
                                "float32, bfloat16, float16 or float8_e4m3fn");
    *tensor = array.view;
    return array.rank == 4 || refuse_attribute(PyExc_ValueError, name, object, "shape",
                                               "[batch or pages, tokens, kv_heads, dim]");
}

/* cache_rows is a page table of one column. */
static bool read_table(Call *call, PyObject *const fields[CACHE_FIELDS]) {
    bool is_paged = fields[PAGE_TABLE] != Py_None;
    if (is_paged && fields[CACHE_ROWS] != Py_None)
        return RAISE(PyExc_ValueError, "page_table and cache_rows are both given; to pick rows of "
                                       "a table, pass page_table[cache_rows]");
    const char *name = is_paged ? "page_table" : "cache_rows";
    PyObject *object = fields[is_paged ? PAGE_TABLE : CACHE_ROWS];
    Array array;
    call->has_rows = fields[CACHE_ROWS] != Py_None;
    if (object == Py_None)
        return true;
    if (!borrow_beside(call, name, object, &array))
        return false;
    cattn_attention *problem = &call->problem;
    const cattn_tensor *table = &array.view;
    int64_t columns = is_paged ? table->shape[1] : 1;
    if (array.rank != 1 + is_paged || table->shape[0] != problem->sequences)
        return refuse_shape(name, object, is_paged ? "[sequences, pages]" : "[sequences]",
                            1 + is_paged, problem->sequences, columns);
    if (table->dtype != INT32 || (columns > 1 && table->stride[1] != 1) ||
        (table->shape[0] > 1 && table->stride[0] < columns))
        return RAISE(PyExc_TypeError, "%s must be int32 with contiguous rows", name);
    if (columns == 0)
        return refuse_attribute(PyExc_ValueError, name, object, "shape", "of at least one column");
    problem->page_table = table->data;
    problem->pages_per_sequence = columns;
    problem->page_table_stride = table->shape[0] > 1 ? table->stride[0] : columns;
    return true;
}

/* For an array that takes fewer dtypes than read_over_scores would offer in its error. */
static bool expect_dtype(const Call *call, const char *name, PyObject *object, int32_t dtype,
                         const char *wanted) {
    Array array;
    return borrow_beside(call, name, object, &array) &&
           (array.view.dtype == dtype ||
            refuse_attribute(PyExc_TypeError, name, object, "dtype", wanted));
}

static bool read_scale(const Call *call, const char *name, PyObject *object, cattn_tensor *scale,
                       bool *is_by_row) {
    if (object == Py_None)
        return true;
    const cattn_attention *problem = &call->problem;
    bool by_page = problem->cache_scale_block != 0;
    Array array;
    if (!expect_dtype(call, name, object, CATTN_F32, "float32") ||
        !borrow_beside(call, name, object, &array))
        return false;
    if (by_page && array.rank == 3) {
        *scale = array.view;
        scale->shape[3] = 1;
        *is_by_row = problem->cache_scale_block == 1;
        return true;
    }
    int64_t first = by_page ? problem->k.shape[0] : problem->sequences,
            kv_heads = problem->k.shape[2];
    return read_over_scores(call, name, object, HEADS, scale) &&
           (((scale->shape[0] == 1 || scale->shape[0] == first) &&
             (scale->shape[1] == 1 || scale->shape[1] == kv_heads)) ||
            refuse_shape(name, object,
                         by_page ? "[kv_heads] or [pages, kv_heads]"
                                 : "[kv_heads] or [sequences, kv_heads]",
                         2, first, kv_heads));
}

static bool read_scale_block(Call *call, PyObject *object) {
    int64_t block = 0;
    bool is_given;
    if (!read_integer("cache_scale_block", object, &block, &is_given))
        return false;
    if (is_given && (block < 1 || block > INT32_MAX))
        return RAISE(PyExc_ValueError,
                     "cache_scale_block is %R; it must be a power of two, up to 2**30", object);
    call->problem.cache_scale_block = (int32_t)block;
    return true;
}

/* Moves an axis to the place before it, whose size is 1. */
static void raise_axis(cattn_tensor *tensor, int axis) {
    tensor->shape[axis - 1] = tensor->shape[axis];
    tensor->stride[axis - 1] = tensor->stride[axis];
    tensor->shape[axis] = 1;
}

static bool read_tree(Call *call, PyObject *object) {
    cattn_tensor *tree = &call->problem.tree_mask;
    Array array;
    if (object == Py_None)
        return true;
    if (!expect_dtype(call, "tree_mask", object, CATTN_BOOL, "bool") ||
        !borrow_array(&call->library, "tree_mask", object, &array) ||
        !read_over_scores(call, "tree_mask", object, KEYS, tree))
        return false;
    if (array.rank < 2 || array.rank > 3 || tree->shape[2] != tree->shape[3] ||
        (tree->shape[1] != 1 && tree->shape[1] != call->problem.sequences))
        return refuse_attribute(PyExc_ValueError, "tree_mask", object, "shape",
                                "[n, n] or [sequences, n, n]");
    raise_axis(tree, 1);
    return true;
}

/* Needs the problem's sequences, and its k. */
static bool read_cache(Call *call, PyObject *cache) {
    PyObject *fields[CACHE_FIELDS];
    call->problem.has_cache = true;
    call->has_row_scales[0] = call->has_row_scales[1] = false;
    return unpack(cache, fields, CACHE_FIELDS) && read_table(call, fields) &&
           read_scale_block(call, fields[SCALE_BLOCK]) &&
           read_scale(call, "k_scale", fields[K_SCALE], &call->problem.k_scale,
                      &call->has_row_scales[0]) &&
           read_scale(call, "v_scale", fields[V_SCALE], &call->problem.v_scale,
                      &call->has_row_scales[1]) &&
           read_tree(call, fields[TREE_MASK]);
}

/* ---- New tokens ---- */

/* Slots or positions, one for each of k's tokens. */
static bool read_per_token(const Call *call, const char *name, PyObject *object,
                           const cattn_tensor *k, const int32_t **data) {
    Array array;
    if (object == Py_None)
        return true;
    if (!borrow_beside(call, name, object, &array))
        return false;
    const cattn_tensor *view = &array.view;
    int last = !call->packed;
    int64_t batch = k->shape[0], tokens = k->shape[1];
    if (array.rank != last + 1 || view->shape[last] != tokens || (last && view->shape[0] != batch))
        return last ? refuse_shape(name, object, "[batch, tokens]", 2, batch, tokens)
                    : refuse_shape(name, object, "[tokens]", 1, tokens, 0);
    *data = view->data;
    bool is_contiguous =
        (tokens == 1 || view->stride[last] == 1) && (batch == 1 || view->stride[0] == tokens);
    return (view->dtype == INT32 && (is_contiguous || batch == 0 || tokens == 0)) ||
           RAISE(PyExc_TypeError, "%s must be contiguous int32", name);
}

static bool read_angles(const Call *call, const char *name, PyObject *object, cattn_tensor *table) {
    Array array;
    if (object == Py_None)
        return true;
    if (!borrow_beside(call, name, object, &array))
        return false;
    const cattn_tensor *view = &array.view;
    if (view->dtype < CATTN_F32 || view->dtype > CATTN_F16)
        return refuse_attribute(PyExc_TypeError, name, object, "dtype", "float32 or k's");
    if (array.rank != 2)
        return refuse_attribute(PyExc_ValueError, name, object, "shape", "[positions, pairs]");
    *table = (cattn_tensor){.data = view->data,
                            .dtype = view->dtype,
                            .shape = {1, view->shape[0], 1, view->shape[1]},
                            .stride = {0, view->stride[0], 0, view->stride[1]}};
    return true;
}

/* All but k, which `tokens` has already. */
static bool read_new_tokens(const Call *call, PyObject *const fields[NEW_FIELDS],
                            cattn_new_tokens *tokens) {
    bool given;
    tokens->finds_k_scale = call->has_row_scales[0];
    tokens->finds_v_scale = call->has_row_scales[1] && fields[NEW_V] != Py_None;
    return (fields[NEW_V] == Py_None ||
            read_tensor(call, "v", fields[NEW_V], PER_ELEMENT, &tokens->v)) &&
           read_angles(call, "rotary.cos", fields[COS], &tokens->cos) &&
           read_angles(call, "rotary.sin", fields[SIN], &tokens->sin) &&
           read_per_token(call, "slots", fields[SLOTS], &tokens->k, &tokens->slots) &&
           read_per_token(call, "positions", fields[POSITIONS], &tokens->k, &tokens->positions) &&
           read_flag(fields[INTERLEAVED], &tokens->interleaved) &&
           read_integer("rotary.column", fields[COLUMN], &tokens->rotary_column, &given);
}

static bool run_append(const Call *call, const cattn_new_tokens *tokens) {
    PyThreadState *thread = PyEval_SaveThread();
    cattn_status status = cattn_append(&call->problem, tokens, &call->where);
    PyEval_RestoreThread(thread);
    return call_succeeded(call, status);
}

/* ---- The calls ---- */

static bool read_packing(PyObject *sequences, Call *call) {
    PyObject *offsets = PyTuple_GetItem(sequences, Q_OFFSETS);
    call->packed = offsets != Py_None;
    return offsets != NULL;
}

/* Slots place packed tokens without any offsets. */
static bool read_packing_of_slots(PyObject *library, PyObject *slots, Call *call) {
    Array array;
    if (call->packed || slots == Py_None)
        return true;
    if (!read_library(library, &call->library) ||
        !borrow_array(&call->library, "slots", slots, &array))
        return false;
    call->packed = array.rank == 1;
    return true;
}

PyObject *append(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { CACHE = SEQUENCES + 1, NEW, END };
    static const char *const names[SEQUENCE_FIELDS] = {"offsets",   "k_offsets", "lengths",
                                                       "k_lengths", "starts",    "k_starts"};
    Call call;
    Team team;
    cattn_attention *problem = &call.problem;
    cattn_new_tokens tokens = {.size = sizeof tokens};
    PyObject *fields[NEW_FIELDS];
    if (!expect_count(count, END) || !unpack(arguments[NEW], fields, NEW_FIELDS) ||
        !read_packing(arguments[SEQUENCES], &call) ||
        !read_packing_of_slots(arguments[LIBRARY], fields[SLOTS], &call) ||
        !start_call(arguments[LIBRARY], "k", fields[NEW_K], &call, &tokens.k) ||
        (arguments[Q] != Py_None &&
         !read_tensor(&call, "q", arguments[Q], PER_ELEMENT, &problem->q)) ||
        !read_rows(&call, "k_cache", arguments[K], &problem->k) ||
        !read_rows(&call, "v_cache", arguments[arguments[V] == Py_None ? K : V], &problem->v) ||
        !read_sequences(&call, names, arguments[SEQUENCES], tokens.k.shape[0]) ||
        !read_cache(&call, arguments[CACHE]) || !read_new_tokens(&call, fields, &tokens) ||
        !find_workers(&call, &team))
        return NULL;
    tokens.rotated_q = problem->q;
    return run_append(&call, &tokens) ? Py_NewRef(Py_None) : NULL;
}

/* The attention is planned first, so that a mistake in its arguments leaves the cache alone. */
static bool append_and_attend(Call *call, const cattn_new_tokens *tokens) {
    cattn_tensor given = call->problem.q;
    cattn_tensor attending = tokens && tokens->rotated_q.dtype ? tokens->rotated_q : given;
    PyObject *workspace;
    call->problem.q = attending;
    bool done = provide_workspace(call, &workspace);
    call->problem.q = given;
    done = done && (!tokens || run_append(call, tokens));
    call->problem.q = attending;
    done = done && call_succeeded(call, run_without_gil(call));
    Py_XDECREF(workspace);
    return done;
}

static bool run_step(Call *call, PyObject *new_tokens) {
    if (new_tokens == Py_None)
        return append_and_attend(call, NULL);
    cattn_new_tokens tokens = {.size = sizeof tokens};
    PyObject *fields[NEW_FIELDS];
    const cattn_tensor *q = &call->problem.q;
    if (!unpack(new_tokens, fields, NEW_FIELDS) ||
        !read_tensor(call, "k", fields[NEW_K], PER_ELEMENT, &tokens.k))
        return false;
    if (tokens.k.shape[0] != q->shape[0] || tokens.k.shape[1] != q->shape[1])
        return refuse_attribute(PyExc_ValueError, "k", fields[NEW_K], "shape",
                                "like q's before the heads, with a new key for each query");
    if (!read_new_tokens(call, fields, &tokens))
        return false;
    if (tokens.cos.dtype == CATTN_ABSENT)
        return append_and_attend(call, &tokens);
    tokens.rotated_q = cattn_dense(NULL, (cattn_dtype)q->dtype, q->shape[0], q->shape[1],
                                   q->shape[2], q->shape[3]);
    PyObject *rotated = allocate_tensor(call, PER_ELEMENT, &tokens.rotated_q);
    bool done = rotated && append_and_attend(call, &tokens);
    Py_XDECREF(rotated);
    return done;
}

PyObject *cache_forward(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { CACHE = SHARED_ARGUMENTS, NEW, FP32_OUT, RETURN_LSE, END };
    Call call;
    Team team;
    cattn_attention *problem = &call.problem;
    bool fp32_out, return_lse;
    if (!expect_count(count, END) || !read_packing(arguments[SEQUENCES], &call) ||
        !(is_opened_fp8(arguments[Q])
              ? start_with_fp8_q(arguments, &call)
              : start_call(arguments[LIBRARY], "q", arguments[Q], &call, &problem->q)) ||
        !read_rows(&call, "k_cache", arguments[K], &problem->k) ||
        !read_rows(&call, "v_cache", arguments[V], &problem->v) ||
        !read_rules(arguments[RULES], problem) ||
        !read_sequences(&call, sequence_names, arguments[SEQUENCES], problem->q.shape[0]) ||
        (arguments[MODIFIERS] != Py_None && !read_modifiers(&call, arguments[MODIFIERS])) ||
        !read_cache(&call, arguments[CACHE]) || !read_flag(arguments[FP32_OUT], &fp32_out) ||
        !read_flag(arguments[RETURN_LSE], &return_lse) || !find_workers(&call, &team))
        return NULL;
    describe_outputs(problem, fp32_out, return_lse);
    PyObject *results = allocate_outputs(&call);
    if (results && !run_step(&call, arguments[NEW]))
        Py_CLEAR(results);
    return results;
}
