/* Stands for src/cuda/ptx/copy.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_COPY_CUH
#define CATTN_CUDA_PTX_COPY_CUH

#include "base/freestanding.h"

INLINE void copy_float_async(uint32_t to, const void *from, bool exists) {
    gpu_copy(to, exists ? from : NULL, 4);
}

INLINE void copy_piece_async(uint32_t to, const void *from, uint32_t exists) {
    gpu_copy(to, exists ? from : NULL, 16);
}

INLINE void copy_piece_once_async(uint32_t to, const void *from, uint32_t exists) {
    copy_piece_async(to, from, exists);
}

INLINE uint32_t in_one_register(uint32_t piece) {
    return __shfl_xor_sync(0xffffffff, piece ^ 16, 1);
}

INLINE void prefetch_line(const void *) {}

INLINE void commit_copies(void) {
    gpu_commit_copies();
}

#define AWAIT_ALL_GROUPS_BUT(newest) gpu_await_copies(newest)

INLINE void await_own_copies(void) {
    gpu_commit_copies();
    gpu_await_copies(0);
}

INLINE void arrive_after_copies(uint32_t barrier) {
    gpu_arrive_after_copies(barrier);
}

#endif
