/* What the headers that both the C compiler and the CUDA compiler read have in common. */
#ifndef CATTN_BASE_FREESTANDING_H
#define CATTN_BASE_FREESTANDING_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define ROLLED_FOR _Pragma("unroll 1") for /* nvcc unrolls even what is rarely long */
#else
#define INLINE static inline
#define ROLLED_FOR for
#endif

INLINE int32_t min32(int32_t a, int32_t b) {
    return a < b ? a : b;
}

INLINE int32_t max32(int32_t a, int32_t b) {
    return a > b ? a : b;
}

INLINE int32_t clamp32(int32_t x, int32_t low, int32_t high) {
    return min32(max32(x, low), high);
}

INLINE int64_t min64(int64_t a, int64_t b) {
    return a < b ? a : b;
}

INLINE int64_t max64(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* These two serve integers of any width that are not negative. */
#define CEIL_DIV(x, step) (((x) + (step)-1) / (step))
#define ROUND_UP(x, step) (CEIL_DIV(x, step) * (step))

#endif
