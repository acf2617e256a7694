/* What the host passes to the kernels for short sequences, which hold whole sequences in shared
 * memory. Their time is that of reading and writing each tensor once. */
#ifndef CATTN_CUDA_ABI_SHORT_H
#define CATTN_CUDA_ABI_SHORT_H

#include "cuda/abi/params.h"

/* A warp has a strip of 16 tokens. A team of 1, 2 or 4 warps has one head of a sequence. */
#define SHORT_WARPS 4
#define LONGEST_SHORT (16 * SHORT_WARPS) /* queries, and keys */

INLINE int32_t team_for(int32_t queries, int32_t keys) {
    int32_t tokens = max32(queries, keys);
    return tokens <= 16 ? 1 : tokens <= 32 ? 2 : 4;
}

/* For each warp: its strip of the inputs, and in the backward pass its weights, its dscores and its
 * sums for dbias. */
#define SHORT_SHARED_BYTES(part, dim)                                                              \
    (SHORT_WARPS * ((part) == SHORT_FORWARD ? TILE_BYTES(16, 3 * (dim))                            \
                                            : TILE_BYTES(16, 4 * (dim)) + 16 * LONGEST_SHORT * 8))

enum { SHORT_Q, SHORT_K, SHORT_V, SHORT_DOUT };

/* A task is so many heads of one sequence: query heads in the forward pass, and KV heads in the
 * backward. The schedule's rows are the queries, and its `sharers` the size of a GQA group. */
typedef struct ShortParams {
    AttentionParams attention;
    View inputs[4];
    Elements outputs[3]; /* out; or dQ, dK and dV */
    Modifiers modifiers;
    uint32_t block_kind; /* of every block: each mask or bias that there is must be read */
    int32_t team;        /* or 0 if each sequence has its own, and the long ones are left out */
    int32_t heads_in_task, tasks_of_sequence;

    /* If `sums_dbias`, a thread block has the same heads in all its tasks, and adds them up. Then
     * the first axis counts the thread blocks that have those heads, and not the sequences. */
    Elements dbias; /* its data may be NULL */
    bool sums_dbias;
    bool is_ragged;
} ShortParams;

#endif
