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

/* Likewise 16 bytes, past the L1 cache. */
INLINE void copy_piece_async(uint32_t to, const void *from, bool exists) {
    asm volatile("{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(to),
                 "l"(from), "r"((int)exists)
                 : "memory");
}

/* Closes a group of copies, which may be empty. */
INLINE void commit_copies(void) {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

#define AWAIT_ALL_GROUPS_BUT(newest)                                                               \
    asm volatile("cp.async.wait_group %0;" ::"n"(newest) : "memory")

INLINE void await_own_copies(void) {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Arrives on an mbarrier once this thread's copies so far have landed. */
INLINE void arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

#endif
