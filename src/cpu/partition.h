/* How the backward pass is dealt out to threads.
 *
 * A head's steps form a grid of tiles by blocks. dq is summed along the grid's rows, and dk and dv
 * down its columns. A slice owns some rows and some columns, and takes every step in either, so it
 * finishes its gradients alone and adds them up in the grid's own order. Hence threads never wait
 * for each other, and the result does not depend on how many slices there are:
 *
 *                 blocks            A step in both an owned row and an owned column takes five
 *             . . . k k . . .       products. Any other is taken by two slices, and costs three for
 *     tiles   q q q * * q q q       dq and four for dk and dv. So a head stays whole unless
 *             . . . k k . . .       threads would be idle otherwise.
 *
 * dbias goes with the columns. The heads that add to the same elements of it, because the bias is
 * broadcast over sequences or heads, form a bias group. They are all cut at the same keys, and a
 * thread takes its slice of one after the other. Without dbias, each head is a bias group of its
 * own.
 */
#ifndef CATTN_CPU_PARTITION_H
#define CATTN_CPU_PARTITION_H

#include "cpu/tiles.h"

#include <stdatomic.h>

typedef struct Partition {
    const Problem *problem;
    const Kernels *kernels;
    int32_t threads;
    int32_t most_keys; /* that a slice may own: a thread holds their gradients in fp32 */
    int32_t bias_group_sequences, bias_group_kv_heads;
    double cost;
    int64_t slices_per_claim;
    _Atomic int64_t claimed;
} Partition;

/* A thread's latest claim. Zero it before the first. */
typedef struct Slice {
    Head head;
    int64_t first_tile, end_tile, tiles_in_head;
    Range keys; /* whole blocks, but for the head's last, which ends on a whole step */

    int64_t index;         /* among the head's slices */
    Range bias_group_keys; /* `keys`, in the bias group's longest sequence */
    int64_t members_left;  /* of the bias group, after this head */
    bool is_first_member;

    /* Claims only move forward, so the search for the next one's sequence resumes here. */
    int32_t next_sequence, longest_keys;
    int64_t slices_per_head, slices_before_next;
    int64_t next_slice, end_slice; /* what is left of the claim, among all slices */
} Slice;

/* Settles, by the shapes alone, what the workspace's size depends on. */
void cattn_plan_partition(Partition *partition, const Problem *problem, const Kernels *kernels,
                          int32_t threads);

/* Lowers partition->threads to what the actual lengths are worth. */
void cattn_start_partition(Partition *partition);

/* Moves on to the next head of the bias group, or else to another slice. False once none is
 * left. */
bool cattn_claim_slice(Partition *partition, Slice *slice);

#endif
