/* A thread block's copy, in shared memory, of the arrays that describe one side's sequences. */
#ifndef CATTN_CUDA_KERNELS_DECODE_SNAPSHOT_CUH
#define CATTN_CUDA_KERNELS_DECODE_SNAPSHOT_CUH

#include "base/sequences.h"

#define SNAPSHOT_SEQUENCES 512

typedef int32_t Snapshot[3][SNAPSHOT_SEQUENCES + 1];

INLINE const int32_t *copy_of(int32_t *copy, const int32_t *array, bool is_int64, int count) {
    if (!array)
        return NULL;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x)
        copy[i] = low_word_at(array, is_int64, i);
    return copy;
}

/* The same side, but read from the snapshot once the block has passed a barrier. */
INLINE Sequences take_snapshot(Snapshot snapshot, const Sequences *side, int sequences) {
    return Sequences{copy_of(snapshot[0], side->offsets, side->int64_offsets, sequences + 1),
                     copy_of(snapshot[1], side->lengths, side->int64_lengths, sequences),
                     copy_of(snapshot[2], side->starts, side->int64_starts, sequences),
                     side->tokens, side->longest};
}

INLINE int32_t changed_bits(const int32_t *copy, const int32_t *array, bool is_int64, int count) {
    int32_t changed = 0;
    if (!array)
        return 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x)
        changed |= copy[i] ^ low_word_at(array, is_int64, i);
    return changed;
}

/* In this thread's part of it. */
INLINE bool differs(const Snapshot snapshot, const Sequences *side, int sequences) {
    return changed_bits(snapshot[0], side->offsets, side->int64_offsets, sequences + 1) |
           changed_bits(snapshot[1], side->lengths, side->int64_lengths, sequences) |
           changed_bits(snapshot[2], side->starts, side->int64_starts, sequences);
}

#endif
