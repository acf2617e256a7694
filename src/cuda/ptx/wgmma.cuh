/* Hopper's asynchronous matrix product. A warpgroup of 128 threads computes
 * d[64, n] = a[64, 16] b[16, n], plus d if `add`, on DTYPE inputs. n is a literal. */
#ifndef CATTN_CUDA_PTX_WGMMA_CUH
#define CATTN_CUDA_PTX_WGMMA_CUH

#include "cuda/ptx/operands.cuh"
#include "cuda/ptx/warp.cuh"

/* Describes an operand in shared memory: 128-byte rows with the 128-byte swizzle, so that eight
 * rows take 1024 bytes. `box_bytes` leads to the next 64 columns of a transposed operand. */
INLINE uint64_t wgmma_descriptor(uint32_t address, uint32_t box_bytes) {
    return (uint64_t)(1024 >> 4 | 1U << 30) << 32 | (address >> 4 | box_bytes >> 4 << 16);
}

/* The same operand, `bytes` further on. Nothing carries into the upper half. */
INLINE uint64_t wgmma_advance(uint64_t descriptor, uint32_t bytes) {
    return descriptor >> 32 << 32 | ((uint32_t)descriptor + (bytes >> 4));
}

#define WGMMA_SET_ADD(add, ...) "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;\n"
#define WGMMA_SHARED_INPUTS(add, b, a, ...) ", %" #a ", %" #b
#define WGMMA_REGISTER_INPUTS(add, b, a0, a1, a2, a3, ...)                                         \
    ", {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b
#define WGMMA_TEXT(n, INPUTS)                                                                      \
    WITH_INPUT_NUMBERS(n, WGMMA_SET_ADD)                                                           \
    "wgmma.mma_async.sync.aligned.m64n" #n                                                         \
    "k16.f32." QUOTE(DTYPE) "." QUOTE(DTYPE) " " ACCUMULATOR_NAMES(n)                              \
        WITH_INPUT_NUMBERS(n, INPUTS) ", add, 1, 1, "

/* a and b are descriptors. The summed index runs along their rows in memory. */
#define WGMMA_FROM_SHARED(n, d, a, b, add)                                                         \
    asm volatile(WGMMA_TEXT(n, WGMMA_SHARED_INPUTS) "0, 0; }"                                      \
                 : ACCUMULATOR_OPERANDS(n, d)                                                      \
                 : "r"((int)(add)), "l"(b), "l"(a))

/* a is four registers of pairs. If b is `transposed` (0 or 1), its summed index counts its rows. */
#define WGMMA_FROM_REGISTERS(n, d, a, b, transposed, add)                                          \
    asm volatile(WGMMA_TEXT(n, WGMMA_REGISTER_INPUTS) #transposed "; }"                            \
                 : ACCUMULATOR_OPERANDS(n, d)                                                      \
                 : "r"((int)(add)), "l"(b), "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]))

/* Goes between ordinary use of registers and a product that uses them. */
INLINE void wgmma_fence(void) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Closes a batch of products. WGMMA_WAIT lets only the newest `pending` batches run on. */
INLINE void wgmma_commit(void) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

#define WGMMA_WAIT(pending) asm volatile("wgmma.wait_group.sync.aligned " #pending ";" ::: "memory")

/* The compiler does not know that fences and waits concern registers. These keep it from moving
 * their uses across one. */
INLINE void pin_floats(float *values, int count) {
#pragma unroll
    for (int i = 0; i < count; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

INLINE void pin_pairs(uint32_t *pairs, int count) {
#pragma unroll
    for (int i = 0; i < count; i++)
        asm volatile("" : "+r"(pairs[i])::"memory");
}

#endif
