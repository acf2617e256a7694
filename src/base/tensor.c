#include "base/tensor.h"

cattn_tensor cattn_dense(const void *data, cattn_dtype dtype, int64_t size0, int64_t size1,
                         int64_t size2, int64_t size3) {
    cattn_tensor tensor = {
        .data = (void *)data, .dtype = dtype, .shape = {size0, size1, size2, size3}};
    uint64_t stride = 1; /* unsigned, so that absurd sizes wrap here and are refused by the call */
    for (int axis = AXES - 1; axis >= 0; axis--) {
        tensor.stride[axis] = (int64_t)stride;
        stride *= (uint64_t)tensor.shape[axis];
    }
    return tensor;
}
