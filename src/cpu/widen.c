#include "cpu/widen.h"

#include "base/backend.h"
#include "cpu/tokens.h"

static void make_room(cattn_tensor *tensor, cattn_tensor *scale, int32_t dtype, char *workspace,
                      size_t *used) {
    const int64_t *shape = tensor->shape;
    size_t bytes = shape[BATCH] * shape[TOKEN] * shape[HEAD] * shape[DIM] * element_bytes(dtype);
    *tensor = cattn_dense(workspace ? workspace + *used : NULL, (cattn_dtype)dtype, shape[BATCH],
                          shape[TOKEN], shape[HEAD], shape[DIM]);
    *scale = (cattn_tensor){0};
    *used += ROUND_UP(bytes, WORKSPACE_ALIGNMENT);
}

size_t cattn_describe_widened(const Problem *narrow, void *workspace, Problem *wide) {
    int32_t dtype = working_dtype(narrow);
    size_t used = 0;
    *wide = *narrow;
    make_room(&wide->q, &wide->q_scale, dtype, workspace, &used);
    if (!narrow->has_cache) {
        make_room(&wide->k, &wide->k_scale, dtype, workspace, &used);
        make_room(&wide->v, &wide->v_scale, dtype, workspace, &used);
    }
    return used;
}

typedef struct Widening {
    const cattn_tensor *to, *from, *scale;
    const Sequences *side;
    const Problem *problem;
    const Kernels *kernels;
} Widening;

static void widen_token(const void *argument, int32_t batch, int32_t token) {
    const Widening *w = argument;
    int32_t sequence = sequence_of_token(w->side, w->problem->sequences, batch, token);
    int32_t block = token >> w->problem->scale_block_log2;
    FloatRow row;
    for (int32_t head = 0; head < w->from->shape[HEAD]; head++) {
        float scale = is_empty(w->scale) ? 1 : *(float *)row_at(w->scale, sequence, block, head);
        cattn_read_row(w->kernels, &row, w->from, row_at(w->from, batch, token, head));
        for (int64_t column = 0; column < w->from->shape[DIM]; column++)
            row.columns[column] *= scale;
        cattn_write_row(w->kernels, w->to, row_at(w->to, batch, token, head), &row);
    }
}

void cattn_widen(const Problem *narrow, const Problem *wide, const Kernels *kernels,
                 const cattn_where *where) {
    kernels = float_kernels(kernels);
    const Widening all[] = {
        {&wide->q, &narrow->q, &narrow->q_scale, &narrow->queries, narrow, kernels},
        {&wide->k, &narrow->k, &narrow->k_scale, &narrow->keys, narrow, kernels},
        {&wide->v, &narrow->v, &narrow->v_scale, &narrow->keys, narrow, kernels}};
    for (const Widening *w = all; w < all + (narrow->has_cache ? 1 : 3); w++)
        cattn_for_each_token(w->from, w->from->shape[HEAD] * w->from->shape[DIM], widen_token, w,
                             where);
}
