/* What forward mode adds to the forward's loop nest. With the weights P and their row sums l:
 *
 *     tS = scale * (tQ K^T + Q tK^T) + tbias       H = P * tS
 *     tlse = rowsum(H) / l                         tO = (H V + P tV) / l - tlse * O
 *
 * A soft cap multiplies the first term of tS by its derivative. Dropout applies to H and P alike,
 * after the sum. Each tile has a twin, whose queries are tQ, whose output is H V + P tV, and whose
 * row_sum is that of H. */
#ifndef CATTN_CPU_JVP_H
#define CATTN_CPU_JVP_H

#include "cpu/modifiers.h"

/* What one thread has beside the forward's. */
typedef struct Jvp {
    const Kernels *kernels;
    const Head *head; /* whichever the thread is working on */
    const ForwardScratch *scratch;
    Scale scale; /* the problem's, of which the modifiers have taken nothing */
} Jvp;

void cattn_load_query_tangents(const Jvp *jvp, const QueryTile *tile);
void cattn_load_key_tangents(const Jvp *jvp, Range block);

/* In place of dropout, between a step's `softmax` and its `accumulate`. `changes` may be NULL. */
void cattn_push_step(const Jvp *jvp, const QueryTile *tile, const Step *step,
                     const Changes *changes);

/* After cattn_finish_rows, with the same scale. */
void cattn_store_tangents(const Jvp *jvp, const QueryTile *tile, Scale scale);

#endif
