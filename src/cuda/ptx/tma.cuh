/* The tensor memory accelerator, which copies boxes of a five-dimensional tensor between global
 * and shared memory. What lies out of bounds is loaded as zero, and not stored. */
#ifndef CATTN_CUDA_PTX_TMA_CUH
#define CATTN_CUDA_PTX_TMA_CUH

#include "base/freestanding.h"

/* The first corner of a box, innermost dimension first. */
typedef struct Corner {
    int32_t at[5];
} Corner;

#define CORNER_OPERANDS(c) "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])

INLINE void tma_load(uint32_t to, const void *map, Corner corner, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%6], [%5, {%0, %1, %2, %3, %4}], [%7];" ::CORNER_OPERANDS(corner),
                 "l"(map), "r"(to), "r"(barrier)
                 : "memory");
}

INLINE void tma_store(uint32_t from, const void *map, Corner corner) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group "
                 "[%5, {%0, %1, %2, %3, %4}], [%6];" ::CORNER_OPERANDS(corner),
                 "l"(map), "r"(from)
                 : "memory");
}

/* One lane of the calling warp adds a run of floats to global memory, each atomically, unless
 * `bytes` is 0. */
INLINE void tma_add_floats(void *to, uint32_t from, int bytes) {
    asm volatile("{ .reg .pred go; elect.sync _|go, 0xffffffff; setp.gt.and.s32 go, %2, 0, go;\n"
                 "@go cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group; }" ::"l"(to),
                 "r"(from), "r"(bytes)
                 : "memory");
}

/* Brings a box as far as the L2 cache. */
INLINE void tma_prefetch(const void *map, Corner corner) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global "
                 "[%5, {%0, %1, %2, %3, %4}];" ::CORNER_OPERANDS(corner),
                 "l"(map));
}

/* Waits until this thread's stores have been read out of shared memory. */
INLINE void tma_await_stores(void) {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

INLINE void tma_prefetch_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

#endif
