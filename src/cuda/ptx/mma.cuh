/* A warp's matrix products on the tensor cores, in the layouts of kernels/fragment.cuh. */
#ifndef CATTN_CUDA_PTX_MMA_CUH
#define CATTN_CUDA_PTX_MMA_CUH

#include "cuda/ptx/warp.cuh"

#define MMA(shape, type, sums, a, b)                                                               \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                            \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/* sums [16, 8] += a [16, 16] b [16, 8], of pairs in DTYPE. */
INLINE void mma_pairs(float sums[4], const uint32_t a[4], const uint32_t b[2]) {
    MMA("m16n8k16", QUOTE(DTYPE), sums, a, b);
}

/* sums [16, 8] += a [16, 8] b [8, 8], of floats whose last 13 bits are ignored. */
INLINE void mma_tf32(float sums[4], const uint32_t a[4], const uint32_t b[2]) {
    MMA("m16n8k8", "tf32", sums, a, b);
}

/* What is left of a float beyond the bits that mma_tf32 reads of `high`. It is volatile so that
 * what is held in registers through a loop is not split ahead, into twice as many. */
INLINE uint32_t rest_of_tf32(uint32_t word, uint32_t high) {
    uint32_t rest;
    asm volatile("{ .reg .b32 read; and.b32 read, %2, 0xffffe000; sub.f32 %0, %1, read; }"
                 : "=r"(rest)
                 : "r"(word), "r"(high));
    return rest;
}

#endif
