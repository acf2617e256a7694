/* Asynchronous copies from global to shared memory by single threads. */
#ifndef CATTN_CUDA_PTX_COPY_CUH
#define CATTN_CUDA_PTX_COPY_CUH

#include "base/freestanding.h"

/* Copies a float if it `exists`, and otherwise stores 0 and reads nothing. */
INLINE void copy_float_async(uint32_t to, const void *from, bool exists) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(exists ? 4 : 0)
                 : "memory");
}

/* Arrives on an mbarrier once this thread's copies so far have landed. */
INLINE void arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

#endif
