/* How kernels are told where a tensor lies. */
#ifndef CATTN_CUDA_HOST_TENSOR_MAP_H
#define CATTN_CUDA_HOST_TENSOR_MAP_H

#include "base/tensor.h"
#include "cuda/abi/cache.h"

/* Whether the kernels can use this layout in place. If not, it is staged through the workspace. */
bool cattn_is_mappable(const cattn_tensor *tensor);

/* With a size of 1 along each axis that it is broadcast over. */
static inline cattn_tensor without_repeats(cattn_tensor tensor) {
    for (int axis = 0; axis < AXES; axis++)
        tensor.shape[axis] = size_without_repeats(&tensor, axis);
    return tensor;
}

/* TMA and Hopper's kernels count columns in units of 16 bits. */
static inline int32_t stored_dim(const cattn_tensor *tensor) {
    return (int32_t)(tensor->shape[DIM] * element_bytes(tensor->dtype) / 2);
}

/* Describes a mappable tensor of those units to TMA, for tiles of `tile_rows` tokens.
 */
cattn_status cattn_map_tensor(const cattn_tensor *tensor, int32_t tile_rows, TensorMap *map);

/* The same for tiles of so many tokens in so many heads, which lie head after head. */
cattn_status cattn_map_packed(const cattn_tensor *tensor, int32_t tokens, int32_t heads,
                              TensorMap *map);

/* For tiles of one head that leave out their first rows, not their last. */
cattn_status cattn_map_late_rows(const cattn_tensor *tensor, int32_t tile_rows, TensorMap *map);

/* A map of one element of `some` mappable tensor, to load zeros from beside it. */
cattn_status cattn_map_blank(const cattn_tensor *some, int32_t tile_columns, TensorMap *map);

View cattn_view(const cattn_tensor *tensor);
Extent cattn_extent(const cattn_tensor *tensor);
Elements cattn_elements(const cattn_tensor *tensor);

#endif
