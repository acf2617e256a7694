/* Hopper's asynchronous matrix product. A warpgroup of 128 threads computes
 * d[64, n] = a[64, 16] b[16, n], plus d if `add`, on DTYPE inputs. n is a literal. */
#ifndef CATTN_CUDA_PTX_WGMMA_CUH
#define CATTN_CUDA_PTX_WGMMA_CUH

#include "cuda/ptx/operands.cuh"
#include "cuda/ptx/warp.cuh"

/* The low half of the descriptor of an operand in shared memory. `box_bytes` leads to the next 64
 * columns of a transposed operand. */
INLINE uint32_t wgmma_descriptor(uint32_t address, uint32_t box_bytes) {
    return address >> 4 | box_bytes >> 4 << 16;
}

/* The same operand, `bytes` further on. */
INLINE uint32_t wgmma_advance(uint32_t descriptor, uint32_t bytes) {
    return descriptor + (bytes >> 4);
}

/* The high half is always the same: the 128-byte swizzle, and 1024 bytes to eight rows. */
// clang-format off
#define WGMMA_DESCRIPTOR(name, number) \
    ".reg .b64 " #name "; mov.b64 " #name ", {%" #number ", 0x40000040};\n"
#define WGMMA_SET_UP(add, b_number, a_number, ...) \
    "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0;\n" \
    WGMMA_DESCRIPTOR(b, b_number) WGMMA_DESCRIPTOR(a, a_number)
#define WGMMA_A_IN_SHARED(...) ", a"
#define WGMMA_A_IN_REGISTERS(add, b, a0, a1, a2, a3, ...) \
    ", {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}"
#define WGMMA_OF(n, k, type, A) \
    WITH_INPUT_NUMBERS(n, WGMMA_SET_UP) \
    "wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." type "." type " " \
    ACCUMULATOR_NAMES(n) WITH_INPUT_NUMBERS(n, A) ", b, add, 1, 1"
#define WGMMA_TEXT(n, A) WGMMA_OF(n, 16, QUOTE(DTYPE), A) ", "
// clang-format on

/* a and b are descriptors. The summed index runs along their rows in memory or, if they are
 * `transposed` (0 or 1), counts their rows. */
#define WGMMA_FROM_SHARED(n, d, a, b, transposed, add)                                             \
    asm volatile(WGMMA_TEXT(n, WGMMA_A_IN_SHARED) #transposed ", " #transposed "; }"               \
                 : ACCUMULATOR_OPERANDS(n, d)                                                      \
                 : "r"((int)(add)), "r"(b), "r"(a))

/* a is four registers of pairs, and only b can be transposed. */
#define WGMMA_FROM_REGISTERS(n, d, a, b, transposed, add)                                          \
    asm volatile(WGMMA_TEXT(n, WGMMA_A_IN_REGISTERS) #transposed "; }"                             \
                 : ACCUMULATOR_OPERANDS(n, d)                                                      \
                 : "r"((int)(add)), "r"(b), "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]))

/* The same on fp16, whatever DTYPE is. */
#define WGMMA_FP16_FROM_REGISTERS(n, d, a, b, add)                                                 \
    asm volatile(WGMMA_OF(n, 16, "f16", WGMMA_A_IN_REGISTERS) ", 0; }"                             \
                 : ACCUMULATOR_OPERANDS(n, d)                                                      \
                 : "r"((int)(add)), "r"(b), "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]))

/* The same on e4m3, with two elements in place of each one, and so 32 terms. Nothing can be
 * transposed, and the sums keep only about 14 bits. */
#define WGMMA_FP8_FROM_SHARED(n, d, a, b, add)                                                     \
    asm volatile(WGMMA_OF(n, 32, "e4m3", WGMMA_A_IN_SHARED) "; }"                                  \
                 : ACCUMULATOR_OPERANDS(n, d)                                                      \
                 : "r"((int)(add)), "r"(b), "r"(a))

#define WGMMA_FP8_FROM_REGISTERS(n, d, a, b, add)                                                  \
    asm volatile(WGMMA_OF(n, 32, "e4m3", WGMMA_A_IN_REGISTERS) "; }"                               \
                 : ACCUMULATOR_OPERANDS(n, d)                                                      \
                 : "r"((int)(add)), "r"(b), "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]))

/* Goes between ordinary use of registers and a product that uses them. */
INLINE void wgmma_fence(void) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Closes a batch of products. */
INLINE void wgmma_commit(void) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Returns when at most the newest `pending` batches, 0 to 2, still run. */
INLINE void await_products(int pending) {
    if (pending == 0)
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    else if (pending == 1)
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
    else
        asm volatile("wgmma.wait_group.sync.aligned 2;" ::: "memory");
}

/* The compiler does not know that fences and waits concern registers. These keep it from moving
 * their uses across one. */
INLINE void pin_floats(float *values, int count) {
#pragma unroll
    for (int i = 0; i < count; i++)
        asm volatile("" : "+f"(values[i])::"memory");
}

/* A product that overwrites its accumulator still counts as reading it. This ends that bond. */
INLINE void forget_floats(float *values, int count) {
#pragma unroll
    for (int i = 0; i < count; i++)
        asm volatile("" : "=f"(values[i]));
}

INLINE void pin_pairs(uint32_t *pairs, int count) {
#pragma unroll
    for (int i = 0; i < count; i++)
        asm volatile("" : "+r"(pairs[i])::"memory");
}

#endif
