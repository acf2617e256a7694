#include "op.h"

#include <math.h>
#include <string.h>

/* The places in a node's src and op_params. */
enum { Q, K, V, MASK, SINKS, ROWS, KNOWN_SOURCES };
enum { SCALE, MAX_BIAS, SOFTCAP, PRECISION, MOST_SEEN_KEYS, KNOWN_PARAMS };

static cattn_dtype dtype_of(enum ggml_type type) {
    switch (type) {
    case GGML_TYPE_F32:
        return CATTN_F32;
    case GGML_TYPE_F16:
        return CATTN_F16;
    case GGML_TYPE_BF16:
        return CATTN_BF16;
    case GGML_TYPE_Q8_0:
        return CATTN_Q8_0;
    case GGML_TYPE_Q4_0:
        return CATTN_Q4_0;
    default: /* older versions of ggml have no constant for FP8 */
        return strcmp(ggml_type_name(type), "f8_e4m3") == 0 ? CATTN_F8_E4M3 : CATTN_ABSENT;
    }
}

static View view_of(const struct ggml_tensor *tensor) {
    if (!tensor)
        return (View){0};
    View view = {.data = tensor->data, .type = tensor->type};
    memcpy(view.shape, tensor->ne, sizeof view.shape);
    memcpy(view.stride, tensor->nb, sizeof view.stride);
    return view;
}

static View swap_axes(View view, int a, int b) {
    View swapped = view;
    swapped.shape[a] = view.shape[b], swapped.stride[a] = view.stride[b];
    swapped.shape[b] = view.shape[a], swapped.stride[b] = view.stride[a];
    return swapped;
}

View dense_like(View view, enum ggml_type type) {
    view.type = type;
    view.stride[COLUMN] = ggml_type_size(type);
    for (int axis = TOKEN; axis < AXES; axis++)
        view.stride[axis] = view.stride[axis - 1] * view.shape[axis - 1];
    return view;
}

static float float_param(const struct ggml_tensor *node, int index) {
    float value;
    memcpy(&value, &node->op_params[index], sizeof value);
    return value;
}

Op read_op(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[Q];
    return (Op){.q = view_of(q),
                .k = view_of(node->src[K]),
                .v = view_of(node->src[V]),
                .out = swap_axes(view_of(node), TOKEN, HEAD),
                /* Some programs pad the mask with more rows. */
                .mask = slice(view_of(node->src[MASK]), TOKEN, 0, q->ne[TOKEN]),
                .sinks = swap_axes(view_of(node->src[SINKS]), COLUMN, HEAD),
                .rows = swap_axes(view_of(node->src[ROWS]), TOKEN, SEQUENCE),
                .scale = float_param(node, SCALE),
                .max_bias = float_param(node, MAX_BIAS),
                .softcap = float_param(node, SOFTCAP),
                .is_sparse = node->op_params[MOST_SEEN_KEYS] > 0};
}

/* cattn lists axes slowest first, and counts strides in elements, even in quantised blocks. */
static cattn_tensor tensor_of(View view) {
    cattn_tensor tensor = {.data = view.data, .dtype = dtype_of(view.type)};
    size_t block_bytes = ggml_type_size(view.type);
    int64_t block = ggml_blck_size(view.type);
    for (int axis = COLUMN; axis < AXES; axis++) {
        tensor.shape[AXES - 1 - axis] = view.shape[axis];
        tensor.stride[AXES - 1 - axis] =
            (int64_t)(view.stride[axis] / block_bytes) * (axis == COLUMN ? 1 : block);
    }
    return tensor;
}

/* [sequences, tokens, heads, columns] */
static cattn_tensor tokens_of(View view) {
    return tensor_of(swap_axes(view, TOKEN, HEAD));
}

/* A list of rows is a page table for pages of one row. */
static cattn_tensor cache_of(const Op *op, View view) {
    return tokens_of(is_present(&op->rows) ? swap_axes(view, TOKEN, SEQUENCE) : view);
}

cattn_attention describe(const Op *op) {
    cattn_attention problem = {.size = sizeof problem,
                               .q = tokens_of(op->q),
                               .k = cache_of(op, op->k),
                               .v = cache_of(op, op->v),
                               .out = tokens_of(op->out),
                               .scale = op->scale,
                               .has_scale = true,
                               .softcap = fabsf(op->softcap),
                               .has_cache = true,
                               .page_table = (const int32_t *)op->rows.data,
                               .pages_per_sequence = op->rows.shape[COLUMN]};
    if (is_present(&op->sinks))
        problem.sinks = tensor_of(op->sinks);
    return problem;
}

void set_bias(cattn_attention *problem, const View *bias) {
    problem->bias = tensor_of(*bias);
}

const char *kernel_for(const Op *op) {
    static const int32_t unallocated_rows;
    cattn_attention problem = describe(op);
    if (is_present(&op->rows))
        problem.page_table = &unallocated_rows;
    cattn_plan plan = {.size = sizeof plan};
    cattn_where where = {.size = sizeof where, .threads = 1};
    return cattn_plan_forward(&problem, &where, &plan) == CATTN_OK ? plan.kernel : NULL;
}

static bool has_whole_strides(const View *view) {
    for (int axis = COLUMN; axis < AXES; axis++)
        if (view->stride[axis] % ggml_type_size(view->type))
            return false;
    return true;
}

static bool has_unknown_parts(const struct ggml_tensor *node) {
    for (int i = KNOWN_SOURCES; i < GGML_MAX_SRC; i++)
        if (node->src[i])
            return true;
    for (size_t i = KNOWN_PARAMS; i < sizeof node->op_params / sizeof *node->op_params; i++)
        if (node->op_params[i])
            return true;
    return false;
}

const char *reason_to_decline(const struct ggml_tensor *node) {
    if (has_unknown_parts(node))
        return "the op has an input or a parameter that this version of cattn does not know";
    Op op = read_op(node);
    if (op.q.type != GGML_TYPE_F32 || op.q.stride[COLUMN] != sizeof(float))
        return "the queries are not contiguous rows of f32";
    if (!dtype_of(op.k.type) || !dtype_of(op.v.type))
        return "the cache's type is none of f32, f16, bf16, f8_e4m3, q8_0 and q4_0";
    if (!has_whole_strides(&op.q) || !has_whole_strides(&op.k) || !has_whole_strides(&op.v))
        return "a stride is not a whole number of elements";
    int64_t keys = is_present(&op.rows) ? op.rows.shape[COLUMN] : op.k.shape[TOKEN];
    const struct ggml_tensor *mask = node->src[MASK];
    if (mask && (mask->type != GGML_TYPE_F16 || !ggml_is_contiguous(mask) ||
                 mask->ne[COLUMN] != keys || mask->ne[TOKEN] < op.q.shape[TOKEN]))
        return "the mask is not a contiguous f16 tensor with a number for each query and key";
    return kernel_for(&op) ? NULL : cattn_last_error();
}
