/* The inner loop of a product on AVX2, for a patch of 4 rows by 3 vectors.
 *
 * That shape takes the fewest instructions to a multiply-add, which sets the speed when two threads
 * share a core. But it needs all 16 registers, and compilers then spill the sums. */
#ifndef CATTN_CPU_SIMD_AVX2_PATCH_H
#define CATTN_CPU_SIMD_AVX2_PATCH_H

#include "cpu/simd/avx2.h"

#define LOOP_WORDS 4

/* The address of x[n * stride + offset], and so of an element of `a` in either layout. */
#define STRIDES_0(x) "(%[" #x "])"
#define STRIDES_1(x) "(%[" #x "], %[" #x "_stride], 1)"
#define STRIDES_2(x) "(%[" #x "], %[" #x "_stride], 2)"
#define STRIDES_3(x) "(%[" #x "], %[" #x "_three_strides], 1)"
#define AT(x, n, offset) "4 * " #offset STRIDES_##n(x)
#define ALONG(row, word) AT(a, row, word)
#define ACROSS(row, word) AT(a, word, row)

// clang-format off
#define ROW(operation, layout, row, word)                                                          \
    "vbroadcastss " layout(row, word) ", %%ymm15\n"                                                \
    operation " %%ymm12, %%ymm15, %[sum" #row "0]\n"                                               \
    operation " %%ymm13, %%ymm15, %[sum" #row "1]\n"                                               \
    operation " %%ymm14, %%ymm15, %[sum" #row "2]\n"

#define TERM(operation, layout, word)                                                              \
    "vmovups " AT(b, word, 0) ", %%ymm12\n"                                                        \
    "vmovups " AT(b, word, 8) ", %%ymm13\n"                                                        \
    "vmovups " AT(b, word, 16) ", %%ymm14\n"                                                       \
    ROW(operation, layout, 0, word) ROW(operation, layout, 1, word)                                \
    ROW(operation, layout, 2, word) ROW(operation, layout, 3, word)

#define SUMS(row)                                                                                  \
    [sum##row##0] "=x"(sums[row][0]), [sum##row##1] "=x"(sums[row][1]),                            \
    [sum##row##2] "=x"(sums[row][2])

#define PATCH_LOOP(layout, a_step)                                                                 \
    __asm__(TERM("vmulps", layout, 0)                                                              \
            "jmp 2f\n"                                                                             \
            ".p2align 4\n"                                                                         \
            "1:\n"                                                                                 \
            TERM("vfmadd231ps", layout, 0)                                                         \
            "2:\n"                                                                                 \
            TERM("vfmadd231ps", layout, 1)                                                         \
            TERM("vfmadd231ps", layout, 2)                                                         \
            TERM("vfmadd231ps", layout, 3)                                                         \
            "prefetcht0 (%[stretch_end], %[word], 4)\n"                                            \
            "lea " a_step ", %[a]\n"                                                               \
            "lea (%[b], %[b_stride], 4), %[b]\n"                                                   \
            "add $4, %[word]\n"                                                                    \
            "jnz 1b\n"                                                                             \
            : SUMS(0), SUMS(1), SUMS(2), SUMS(3), [a] "+&r"(a), [b] "+&r"(b), [word] "+&r"(word)   \
            : [a_stride] "r"(a_stride * 4), [a_three_strides] "r"(a_stride * 12),                  \
              [b_stride] "r"(b_stride * 4), [b_three_strides] "r"(b_stride * 12),                  \
              [stretch_end] "r"(stretch + words * 4)                                               \
            : "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory")
// clang-format on

/* sums = a b, over a positive multiple of LOOP_WORDS. For each word it prefetches 4 bytes of
 * `stretch`. */
VECTOR_INLINE void loop_over_patch(Vector sums[][3], const float *a, int64_t a_stride,
                                   bool is_along, const float *b, int64_t b_stride, int64_t words,
                                   uintptr_t stretch) {
    int64_t word = -words;
    if (is_along)
        PATCH_LOOP(ALONG, "16(%[a])");
    else
        PATCH_LOOP(ACROSS, "(%[a], %[a_stride], 4)");
}

#endif
