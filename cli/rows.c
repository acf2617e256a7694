#include "rows.h"

#include "text.h"

cattn_tensor allocated_like(cattn_tensor tensor) {
    const int64_t *n = tensor.shape;
    void *data = allocate((size_t)(n[0] * n[1] * n[2] * n[3]) * sizeof(float));
    return cattn_dense(data, CATTN_F32, n[0], n[1], n[2], n[3]);
}

static int64_t bytes_of(const cattn_tensor *tensor, int64_t elements) {
    return elements * (int64_t)cattn_dtype_bytes((cattn_dtype)tensor->dtype);
}

int64_t run_length(const cattn_tensor *tensor) {
    return tensor->stride[DIM] == 1 ? tensor->shape[DIM] : 1;
}

char *row_address(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head) {
    const int64_t *stride = tensor->stride;
    return (char *)tensor->data +
           bytes_of(tensor, batch * stride[BATCH] + token * stride[TOKEN] + head * stride[HEAD]);
}

void load_row(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head, float *row) {
    const char *start = row_address(tensor, batch, token, head);
    for (int64_t c = 0, run = run_length(tensor); c < tensor->shape[DIM]; c += run)
        cattn_convert(row + c, CATTN_F32, start + bytes_of(tensor, c * tensor->stride[DIM]),
                      (cattn_dtype)tensor->dtype, (size_t)run);
}

void store_row(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head,
               const float *row) {
    char *start = row_address(tensor, batch, token, head);
    for (int64_t c = 0, run = run_length(tensor); c < tensor->shape[DIM]; c += run)
        cattn_convert(start + bytes_of(tensor, c * tensor->stride[DIM]), (cattn_dtype)tensor->dtype,
                      row + c, CATTN_F32, (size_t)run);
}
