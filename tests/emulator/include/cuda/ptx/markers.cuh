/* Stands for src/cuda/ptx/markers.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_MARKERS_CUH
#define CATTN_CUDA_PTX_MARKERS_CUH

#include "base/freestanding.h"

#define GPU_REGISTER(name, i) gpu_registers[threadIdx.x].name[(i) % 64]

#define MARKER(name, ...) gpu_run_marker(#name)
#define PUT_INT(name, i, x) GPU_REGISTER(name, i) = (x)
#define GET_INT(name, i, x) (x) = GPU_REGISTER(name, i)
#define PUT_FLOAT(name, i, x) GPU_REGISTER(name, i) = __float_as_uint(x)
#define GET_FLOAT(name, i, x) (x) = __uint_as_float(GPU_REGISTER(name, i))
#define GET_CONSTANT(name, x) GET_INT(name, 0, x)

INLINE uint64_t parameter_word(uint64_t offset) {
    return *(const uint64_t *)((const char *)gpu_second_parameter + offset);
}

#endif
