#include "base/summary.h"

int64_t cattn_cells_along(const cattn_tensor *tensor, int axis) {
    int64_t size = size_without_repeats(tensor, axis);
    return axis == TOKEN || axis == DIM ? CEIL_DIV(size, SUMMARY_CELL) : size;
}

int64_t cattn_count_cells(const cattn_tensor *tensor) {
    int64_t cells = 1;
    for (int axis = 0; axis < AXES; axis++)
        cells *= cattn_cells_along(tensor, axis);
    return cells;
}

static Cells cells_of_summary(const cattn_tensor *tensor, const void *summary) {
    int64_t heads = cattn_cells_along(tensor, HEAD), rows = cattn_cells_along(tensor, TOKEN);
    int64_t columns = cattn_cells_along(tensor, DIM);
    return (Cells){.kinds = is_empty(tensor) ? NULL : summary,
                   .sequence_stride = tensor->stride[BATCH] ? heads * rows * columns : 0,
                   .head_stride = heads > 1 ? rows * columns : 0,
                   .query_stride = rows > 1 ? columns : 0,
                   .key_stride = columns > 1,
                   .queries = SUMMARY_CELL,
                   .keys = SUMMARY_CELL,
                   .has_heads = tensor->shape[HEAD] > 1};
}

void cattn_find_cells(const Problem *p, Cells cells[SOURCES]) {
    const int64_t *stride = p->block_mask.stride;
    cells[OF_MASK] = cells_of_summary(&p->mask, p->mask_summary.data);
    cells[OF_BIAS] = cells_of_summary(&p->bias, p->bias_summary.data);
    cells[OF_BLOCK_MASK] = (Cells){.kinds = is_empty(&p->block_mask) ? NULL : p->block_mask.data,
                                   .sequence_stride = stride[BATCH],
                                   .head_stride = stride[HEAD],
                                   .query_stride = stride[TOKEN],
                                   .key_stride = stride[DIM],
                                   .queries = p->block_queries,
                                   .keys = p->block_keys,
                                   .are_booleans = true,
                                   .has_heads = p->block_mask.shape[HEAD] > 1};
}
