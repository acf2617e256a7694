/* Stands for src/cuda/ptx/arithmetic.cuh, which says what each of these does. The others there
 * serve only the routines, which spliced.py translates from their PTX. */
#ifndef CATTN_CUDA_PTX_ARITHMETIC_CUH
#define CATTN_CUDA_PTX_ARITHMETIC_CUH

#include "base/freestanding.h"

INLINE void add_float_unless_0(float *to, float term) {
    *to += term;
}

INLINE void add_integer_unless_0(int64_t *to, int64_t term) {
    *to += term;
}

#endif
