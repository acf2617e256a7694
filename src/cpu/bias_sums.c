#include "cpu/bias_sums.h"

static int64_t heads_of_bias_group(const Problem *p) {
    return p->dbias.shape[HEAD] == 1 ? 1 : group_size(p);
}

size_t cattn_count_bias_sums(const Problem *p, int32_t owned_keys) {
    const int64_t *shape = p->dbias.shape;
    bool has_sums = shape[BATCH] < p->sequences || shape[HEAD] < p->heads ||
                    (shape[TOKEN] == 1 && p->queries.tokens > 1) ||
                    (shape[DIM] == 1 && p->keys.tokens > 1);
    if (is_empty(&p->dbias) || p->dbias.dtype == CATTN_F32 || !has_sums)
        return 0;
    return (size_t)(heads_of_bias_group(p) * shape[TOKEN] * min64(owned_keys, shape[DIM]));
}

void cattn_clear_tensor(const cattn_tensor *tensor) {
    if (is_empty(tensor))
        return;
    for (int64_t batch = 0; batch < tensor->shape[BATCH]; batch++) {
        for (int64_t head = 0; head < tensor->shape[HEAD]; head++) {
            for (int64_t token = 0; token < tensor->shape[TOKEN]; token++) {
                void *row = row_at(tensor, batch, token, head);
                if (tensor->stride[DIM] == 1)
                    memset(row, 0, (size_t)(tensor->shape[DIM] * element_bytes(tensor->dtype)));
                else
                    for (int64_t c = 0; c < tensor->shape[DIM]; c++)
                        store_element(row, tensor->dtype, c * tensor->stride[DIM], 0);
            }
        }
    }
}

/* A contiguous fp32 tensor of the same shape, with each head's rows together. */
static cattn_tensor floats_like(cattn_tensor tensor, float *memory) {
    tensor.data = memory;
    tensor.dtype = CATTN_F32;
    tensor.stride[DIM] = tensor.stride[DIM] != 0;
    tensor.stride[TOKEN] = tensor.shape[TOKEN] > 1 ? tensor.shape[DIM] : 0;
    tensor.stride[HEAD] = tensor.shape[HEAD] > 1 ? tensor.shape[TOKEN] * tensor.shape[DIM] : 0;
    return tensor;
}

void cattn_clear_bias_sums(BiasSums *sums, const Slice *slice) {
    const Head *head = &slice->head;
    const Problem *p = head->problem;
    cattn_tensor bias_group = p->dbias;
    bias_group.data =
        row_at(&bias_group, head->sequence, 0, (int64_t)head->kv_head * group_size(p));
    bias_group.shape[BATCH] = 1;
    bias_group.shape[HEAD] = heads_of_bias_group(p);

    Range keys = {slice->bias_group_keys.begin,
                  (int32_t)min64(slice->bias_group_keys.end, bias_group.shape[DIM])};
    sums->first_key = keys.begin;
    sums->owned = columns_of(&bias_group, keys);
    sums->sums = sums->memory ? floats_like(sums->owned, sums->memory) : sums->owned;
    cattn_clear_tensor(&sums->sums);
    if (slice->index == slice->slices_per_head - 1 && keys.end < bias_group.shape[DIM]) {
        cattn_tensor rest = columns_of(&bias_group, (Range){keys.end, 0});
        rest.shape[DIM] = bias_group.shape[DIM] - keys.end;
        cattn_clear_tensor(&rest);
    }
}

void cattn_find_bias_sums(BiasSums *sums, const Head *head, const QueryTile *tile,
                          const Step *step) {
    Range keys = keys_of_step(head, tile, step);
    sums->columns =
        columns_of(&sums->sums, (Range){keys.begin - sums->first_key, keys.end - sums->first_key});
    Head first_of_bias_group = {.problem = head->problem};
    cattn_find_pairs(&first_of_bias_group, tile, &sums->columns, &sums->rows);
    cattn_prefetch_rows(&sums->rows, step->upcoming);
}

void cattn_store_bias_sums(const BiasSums *sums, const Kernels *kernels) {
    const cattn_tensor *owned = &sums->owned;
    if (!sums->memory || is_empty(owned))
        return;
    for (int64_t head = 0; head < owned->shape[HEAD]; head++) {
        for (int64_t query = 0; query < owned->shape[TOKEN]; query++) {
            Rows row;
            row.tensor = owned;
            row.count = 1;
            row.at[0] = row_at(owned, 0, query, head);
            kernels->store_panel(&row, &(Panel){.words = row_at(&sums->sums, 0, query, head)}, 1);
        }
    }
}
