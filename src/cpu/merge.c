#include "cpu/merge.h"

#include "cpu/tokens.h"

#include <math.h>

typedef struct Call {
    const Merge *merge;
    const Kernels *kernels;
} Call;

/* It reads all its inputs before it writes, since the first part may be the result too. */
static void merge_row(const Call *call, int32_t batch, int32_t token, int32_t head) {
    const Merge *merge = call->merge;
    int32_t count = merge->count;
    float lses[CATTN_MAX_PARTS], weights[CATTN_MAX_PARTS], lse_max = -INFINITY, sum = 0;
    for (int32_t part = 0; part < count; part++) {
        lses[part] = *(const float *)row_at(&merge->lses[part], batch, token, head);
        lse_max = lses[part] > lse_max ? lses[part] : lse_max;
    }
    for (int32_t part = 0; part < count; part++) {
        weights[part] = lses[part] == -INFINITY ? 0 : expf(lses[part] - lse_max);
        sum += weights[part];
    }

    FloatRow total, row;
    int64_t dim = merge->out.shape[DIM];
    memset(total.columns, 0, sizeof(float) * ROUND_UP(dim, LINE_WORDS));
    for (int32_t part = 0; part < count; part++) {
        const cattn_tensor *out = &merge->outs[part];
        if (lses[part] == -INFINITY)
            continue;
        cattn_read_row(call->kernels, &row, out, row_at(out, batch, token, head));
        float share = weights[part] / sum;
        for (int64_t column = 0; column < dim; column++)
            total.columns[column] += share * row.columns[column];
    }
    cattn_write_row(call->kernels, &merge->out, row_at(&merge->out, batch, token, head), &total);
    if (is_given(&merge->lse))
        *(float *)row_at(&merge->lse, batch, token, head) =
            sum == 0 ? -INFINITY : lse_max + logf(sum);
}

static void merge_token(const void *argument, int32_t batch, int32_t token) {
    const Call *call = argument;
    for (int32_t head = 0; head < call->merge->out.shape[HEAD]; head++)
        merge_row(call, batch, token, head);
}

void cattn_cpu_merge(const Merge *merge, const Kernels *kernels, const cattn_where *where) {
    const cattn_tensor *out = &merge->out;
    cattn_for_each_token(out, merge->count * out->shape[HEAD] * out->shape[DIM], merge_token,
                         &(Call){merge, float_kernels(kernels)}, where);
}
