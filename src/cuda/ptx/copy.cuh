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
INLINE void copy_piece_async(uint32_t to, const void *from, uint32_t exists) {
    asm volatile("{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(to),
                 "l"(from), "r"(exists)
                 : "memory");
}

/* The same for what is read only once, and so should be the first to leave the L2 cache.
 *
 * If part of `to` is in a scalar register, ptxas 13.0 makes an illegal instruction of this. So `to`
 * must come from in_one_register, and only code for Hopper, which has been run, gives the hint. */
INLINE void copy_piece_once_async(uint32_t to, const void *from, uint32_t exists) {
#if __CUDA_ARCH__ == 900
    asm volatile(
        "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;\n"
        ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, policy; }" ::"r"(
            to),
        "l"(from), "r"(exists)
        : "memory");
#else
    copy_piece_async(to, from, exists);
#endif
}

/* For lanes whose addresses are those of a row's pieces. Each gets its own back from its neighbour,
 * so ptxas cannot take it apart. */
INLINE uint32_t in_one_register(uint32_t piece) {
    return __shfl_xor_sync(0xffffffff, piece ^ 16, 1);
}

/* Brings the line of this address into the L2 cache. */
INLINE void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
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
