#include "cpu/dequantize.h"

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

size_t cattn_describe_dequantized(const Problem *fp8, void *workspace, Problem *dequantized) {
    int32_t dtype = working_dtype(fp8);
    size_t used = 0;
    *dequantized = *fp8;
    make_room(&dequantized->q, &dequantized->q_scale, dtype, workspace, &used);
    if (!fp8->has_cache)
        make_room(&dequantized->k, &dequantized->k_scale, dtype, workspace, &used);
    if (!fp8->has_cache && !fp8->weighing)
        make_room(&dequantized->v, &dequantized->v_scale, dtype, workspace, &used);
    return used;
}

typedef struct Dequantization {
    const cattn_tensor *to, *from, *scale;
    const Sequences *side;
    const Problem *problem;
    const Kernels *kernels;
} Dequantization;

static void dequantize_token(const void *argument, int32_t batch, int32_t token) {
    const Dequantization *d = argument;
    int32_t sequence = sequence_of_token(d->side, d->problem->sequences, batch, token);
    int32_t block = token >> d->problem->scale_block_log2;
    FloatRow row;
    for (int32_t head = 0; head < d->from->shape[HEAD]; head++) {
        float scale = is_empty(d->scale) ? 1 : *(float *)row_at(d->scale, sequence, block, head);
        cattn_read_row(d->kernels, &row, d->from, row_at(d->from, batch, token, head));
        for (int64_t column = 0; column < d->from->shape[DIM]; column++)
            row.columns[column] *= scale;
        cattn_write_row(d->kernels, d->to, row_at(d->to, batch, token, head), &row);
    }
}

void cattn_dequantize(const Problem *fp8, const Problem *dequantized, const Kernels *kernels,
                      const cattn_where *where) {
    kernels = float_kernels(kernels);
    const Dequantization all[] = {
        {&dequantized->q, &fp8->q, &fp8->q_scale, &fp8->queries, fp8, kernels},
        {&dequantized->k, &fp8->k, &fp8->k_scale, &fp8->keys, fp8, kernels},
        {&dequantized->v, &fp8->v, &fp8->v_scale, &fp8->keys, fp8, kernels}};
    int count = fp8->has_cache ? 1 : fp8->weighing ? 2 : 3;
    for (const Dequantization *d = all; d < all + count; d++)
        cattn_for_each_token(d->from, d->from->shape[HEAD] * d->from->shape[DIM], dequantize_token,
                             d, where);
}
