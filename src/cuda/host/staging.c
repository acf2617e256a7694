#include "cuda/host/staging.h"

#include "base/backend.h"
#include "cuda/abi/params.h"
#include "cuda/host/kernels.h"
#include "cuda/host/tensor_map.h"

void *cattn_take(Arena *arena, size_t bytes) {
    void *start = arena->base ? arena->base + arena->used : NULL;
    arena->used += ROUND_UP(bytes, WORKSPACE_ALIGNMENT);
    return start;
}

cattn_tensor cattn_stage(Arena *arena, const cattn_tensor *tensor) {
    const int64_t *shape = tensor->shape;
    int64_t bytes = element_bytes(tensor->dtype);
    int64_t padded_dim = ROUND_UP(shape[DIM], ROW_ALIGNMENT / bytes);
    void *data = cattn_take(arena, shape[BATCH] * shape[TOKEN] * shape[HEAD] * padded_dim * bytes);
    cattn_tensor staged =
        cattn_dense(data, tensor->dtype, shape[BATCH], shape[TOKEN], shape[HEAD], padded_dim);
    staged.shape[DIM] = shape[DIM];
    return staged;
}

cattn_status cattn_copy(const cattn_tensor *to, const cattn_tensor *from, const Gpu *gpu,
                        CUstream stream) {
    if (to->data == from->data)
        return CATTN_OK;
    const int64_t *shape = to->shape;
    CopyParams params = {.to = cattn_view(to),
                         .from = cattn_view(from),
                         .rows = shape[BATCH] * shape[TOKEN] * shape[HEAD],
                         .tokens = (int32_t)shape[TOKEN],
                         .heads = (int32_t)shape[HEAD],
                         .dim = (int32_t)shape[DIM],
                         .element_bytes = (int32_t)element_bytes(to->dtype)};
    int64_t resident_blocks = (int64_t)gpu->multiprocessors * (2048 / COPY_THREADS);
    int64_t blocks = min64(CEIL_DIV(params.rows, COPY_THREADS / 32), resident_blocks);
    return cattn_launch(&cattn_copy_kernel, gpu, stream, blocks, &params);
}
