/* The gradients of captured tensors, while all threads add to them.
 *
 * Any step may add to any element, so no order of the additions can be fixed. Instead they are
 * exact, in integers, and so their order does not matter (Demmel and Nguyen's binned summation). */
#ifndef CATTN_CPU_CAPTURED_SUMS_H
#define CATTN_CPU_CAPTURED_SUMS_H

#include "cpu/evaluator.h"

#include <pthread.h>

enum { SUM_LOCKS = 64 };

typedef struct CapturedSums {
    const Program *program;
    struct BinnedSum *sums; /* of the wanted tensors, end to end */
    pthread_mutex_t locks[SUM_LOCKS];
} CapturedSums;

/* A multiple of a cache line; 0 if no gradient is wanted. */
size_t cattn_captured_sums_bytes(const Problem *problem);

void cattn_start_captured_sums(CapturedSums *sums, const Program *program, void *memory);

/* Adds each of `addends` to the element that `elements` has in the same place, and clears it. */
void cattn_move_to_sums(CapturedSums *sums, int32_t tensor, const Layout *elements, Value *addends);

/* Writes the gradients, once every thread is done. */
void cattn_finish_captured_sums(CapturedSums *sums);

#endif
