/* Instructions that only users' functions need. The rough ones are good to a few last places, and
 * serve subnormal numbers too. */
#ifndef CATTN_CUDA_PTX_ARITHMETIC_CUH
#define CATTN_CUDA_PTX_ARITHMETIC_CUH

#include "base/freestanding.h"

INLINE float rough_quotient(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

INLINE float rough_root(float x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float rough_log2(float x) {
    asm("lg2.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

/* nvcc would branch around the one that is not chosen. */
INLINE float choose(bool condition, float yes, float no) {
    asm("{ .reg .pred chosen; setp.ne.s32 chosen, %2, 0; selp.f32 %0, %0, %1, chosen; }"
        : "+f"(yes)
        : "f"(no), "r"((int)condition));
    return yes;
}

/* These add to global memory, with no branch, and without waiting for the result. */
INLINE void add_float_unless_0(float *to, float term) {
    asm volatile("{ .reg .pred adds; setp.neu.f32 adds, %1, 0f00000000;\n"
                 "@adds red.global.add.f32 [%0], %1; }" ::"l"(__cvta_generic_to_global(to)),
                 "f"(term));
}

INLINE void add_integer_unless_0(int64_t *to, int64_t term) {
    asm volatile("{ .reg .pred adds; setp.ne.s64 adds, %1, 0;\n"
                 "@adds red.global.add.u64 [%0], %1; }" ::"l"(__cvta_generic_to_global(to)),
                 "l"(term));
}

#endif
