/* Barriers and fences. A barrier is named by its 32-bit address in shared memory. */
#ifndef CATTN_CUDA_PTX_BARRIER_CUH
#define CATTN_CUDA_PTX_BARRIER_CUH

#include "base/freestanding.h"

INLINE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* An mbarrier completes a phase once `arrivals` threads have arrived and all the bytes that they
 * announced have landed. Then it starts over. */
INLINE void barrier_init(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

INLINE void barrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* An `if` around barrier_arrive can make ptxas lose sight of the warp's convergence, and with it
 * the use of the scalar unit for a whole loop. */
INLINE void barrier_arrive_if(uint32_t barrier, bool condition) {
    asm volatile("{ .reg .pred go; setp.ne.b32 go, %1, 0;\n"
                 "@go mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
                 "r"((int)condition)
                 : "memory");
}

INLINE void barrier_arrive_expecting(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Waits for a phase of this parity to complete. On a fresh barrier, parity 1 passes at once. */
INLINE void barrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{ .reg .pred done;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra AGAIN; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* The 16 numbered barriers of a thread block; __syncthreads has number 0. */
INLINE void named_barrier_wait(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

INLINE void named_barrier_arrive(int number, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/* Makes this thread's writes to shared memory visible to TMA and the tensor cores. */
INLINE void fence_async_proxy(void) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Programmatic dependent launch (PDL): a kernel may start before its predecessor on the stream has
 * ended, once all of that one's blocks have allowed it. It must then wait before it touches what
 * that one may touch. The host asks for this only of code that was compiled for Hopper. */
#define MAY_START_EARLY (__CUDA_ARCH__ == 900)
#if MAY_START_EARLY
#define ON_HOPPER(instruction) asm volatile(instruction ::: "memory")
#else
#define ON_HOPPER(instruction)
#endif

INLINE void let_next_kernel_start(void) {
    ON_HOPPER("griddepcontrol.launch_dependents;");
}

INLINE void await_previous_kernel(void) {
    ON_HOPPER("griddepcontrol.wait;");
}

/* What was read before that wait may be stale, and this drops it from the L1 cache. */
INLINE void forget_early_reads(void) {
    ON_HOPPER("fence.acquire.gpu;");
}

#endif
