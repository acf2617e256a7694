/* Tensors in FP8 with their scales, and quantising. */
#include "extension.h"

/* The fields of a cattn._fp8.Opened. */
enum { DATA, SCALE, BLOCK, DTYPE_INDEX };

static bool read_fp8(Call *call, const char *name, PyObject *object, cattn_tensor *tensor) {
    Array array;
    if (!borrow_beside(call, name, object, &array))
        return false;
    if (array.view.dtype != CATTN_F8_E4M3)
        return refuse_attribute(PyExc_TypeError, name, object, "dtype", "float8_e4m3fn");
    return take_axes(call, name, object, PER_ELEMENT, &array, tensor);
}

/* The layers have seen to it that all the blocks of a call have one size. */
static bool read_quantized(Call *call, const char *data_name, const char *scale_name,
                           PyObject *opened, cattn_tensor *tensor, cattn_tensor *scale) {
    PyObject *data = PyTuple_GetItem(opened, DATA);
    PyObject *scales = data ? PyTuple_GetItem(opened, SCALE) : NULL;
    PyObject *block = scales ? PyTuple_GetItem(opened, BLOCK) : NULL;
    bool has_blocks;
    if (!block || !read_fp8(call, data_name, data, tensor) ||
        !read_integer("block", block, &call->problem.scale_block, &has_blocks))
        return false;
    return has_blocks ? read_tensor(call, scale_name, scales, PER_QUERY, scale)
                      : read_over_scores(call, scale_name, scales, HEADS, scale);
}

bool start_with_fp8_q(PyObject *const *arguments, Call *call) {
    Array array;
    cattn_attention *problem = &call->problem;
    PyObject *q = arguments[Q], *index = PyTuple_GetItem(q, DTYPE_INDEX);
    if (!index || !read_library(arguments[LIBRARY], &call->library) ||
        !borrow_array(&call->library, "q.data", PyTuple_GetItem(q, DATA), &array))
        return false;
    start_on_device(call, "q.data", array.device);
    if (!read_dtype_index(index, &problem->out.dtype))
        return false;
    problem->wide_dtype = problem->out.dtype == CATTN_F16 ? CATTN_F16 : CATTN_BF16;
    return read_quantized(call, "q.data", "q.scale", q, &problem->q, &problem->q_scale);
}

bool start_with_fp8_qkv(PyObject *const *arguments, Call *call) {
    cattn_attention *problem = &call->problem;
    return start_with_fp8_q(arguments, call) &&
           read_quantized(call, "k.data", "k.scale", arguments[K], &problem->k,
                          &problem->k_scale) &&
           read_quantized(call, "v.data", "v.scale", arguments[V], &problem->v, &problem->v_scale);
}

PyObject *quantize(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { INPUT = LIBRARY + 1, OUT, SCALES, SCALE_BLOCK, ROTATE, END };
    Call call;
    Team team;
    Array array;
    cattn_quantization q = {.size = sizeof q};
    bool given;
    if (!expect_count(count, END) || !read_library(arguments[LIBRARY], &call.library) ||
        !borrow_array(&call.library, "input", arguments[INPUT], &array))
        return NULL;
    call.packed = array.rank == 3;
    if (!start_call(arguments[LIBRARY], "input", arguments[INPUT], &call, &q.input) ||
        !read_fp8(&call, "out", arguments[OUT], &q.out) ||
        !read_tensor(&call, "scale", arguments[SCALES], PER_QUERY, &q.scale) ||
        !read_integer("block", arguments[SCALE_BLOCK], &q.scale_block, &given) ||
        !read_flag(arguments[ROTATE], &q.rotate) || !find_workers(&call, &team))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    cattn_status status = cattn_quantize(&q, &call.where);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? Py_NewRef(Py_None) : NULL;
}
