/* A problem that has passed the checks, with its defaults filled in: what a back end is given. */
#ifndef CATTN_BASE_PROBLEM_H
#define CATTN_BASE_PROBLEM_H

#include "base/sequences.h"
#include "base/tensor.h"
#include "base/visible.h"

typedef struct Problem {
    /* All are [batch, token, head, dim], the LSE too (with a dim of 1; its dtype is CATTN_ABSENT
     * if it is not wanted). An axis of size 1 has a stride of 0, except that DIM has 1. */
    cattn_tensor q, k, v, out, lse;
    Sequences queries, keys;
    int32_t sequences, heads, kv_heads, dim, value_dim;
    Visibility rules;
    double scale;
} Problem;

static inline bool has_ragged_side(const Problem *problem) {
    return is_ragged(&problem->queries) || is_ragged(&problem->keys);
}

/* Checks the contents of one side's offsets and lengths, which must be in host memory. `name` is
 * "q" or "k". */
cattn_status cattn_check_sequences(const char *name, const Sequences *side, int32_t count);

/* In host memory, gives the queries that no sequence uses an output of 0 and an LSE of -infinity.
 */
void cattn_clear_unused_queries(const Problem *problem);

#endif
