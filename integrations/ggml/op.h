/* GGML_OP_FLASH_ATTN_EXT in cattn's terms. */
#ifndef CATTN_GGML_OP_H
#define CATTN_GGML_OP_H

#include <cattn.h>
#include <ggml.h>

/* The axes of an op's tensors, fastest first as in ggml. A mask's columns are keys. */
enum { COLUMN, TOKEN, HEAD, SEQUENCE, AXES };

/* A ggml tensor, or a slice of one. */
typedef struct View {
    char *data;
    enum ggml_type type;
    int64_t shape[AXES];
    size_t stride[AXES]; /* in bytes */
} View;

/* An optional view that is absent is all zeros. */
typedef struct Op {
    View q, k, v, out;
    View mask;  /* optional; its heads and sequences repeat to fill those of q */
    View sinks; /* optional: one for each head */
    View rows;  /* optional: for each sequence, the row of k and v that each mask column means */
    float scale, max_bias, softcap;
    bool is_sparse; /* each query sees a few keys of its own choice */
} Op;

static inline bool is_present(const View *view) {
    return view->shape[COLUMN] != 0;
}

static inline View slice(View view, int axis, int64_t first, int64_t count) {
    if (is_present(&view)) {
        view.data += first * view.stride[axis];
        view.shape[axis] = count;
    }
    return view;
}

/* The index counts through the tokens, then the heads, then the sequences. */
static inline void *row_at(const View *view, int64_t index) {
    char *row = view->data;
    for (int axis = TOKEN; axis < AXES; index /= view->shape[axis++])
        row += index % view->shape[axis] * view->stride[axis];
    return row;
}

static inline int64_t count_rows(const View *view) {
    return view->shape[TOKEN] * view->shape[HEAD] * view->shape[SEQUENCE];
}

/* A contiguous view in the same shape, whose data is yet to be set. */
View dense_like(View view, enum ggml_type type);

static inline size_t dense_bytes(const View *view) {
    return view->shape[SEQUENCE] * view->stride[SEQUENCE];
}

Op read_op(const struct ggml_tensor *node);

/* All of the op but its mask. */
cattn_attention describe(const Op *op);

/* Has the problem take a view as its bias. */
void set_bias(cattn_attention *problem, const View *bias);

/* The name of the kernel that cattn would choose, or NULL if it refuses. It reads no data. */
const char *kernel_for(const Op *op);

/* Why ggml must keep this node, or NULL. It reads no tensor's data. */
const char *reason_to_decline(const struct ggml_tensor *node);

#endif
