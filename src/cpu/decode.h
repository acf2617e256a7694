/* The forward pass of sequences with few queries, which is bound by the reading of keys and values.
 * The shapes alone decide which sequences these are: it is the same with a cache and without. */
#ifndef CATTN_CPU_DECODE_H
#define CATTN_CPU_DECODE_H

#include "cpu/kernels/kernels.h"
#include "cpu/summarize.h"

/* Sequences with up to so many queries are decoded, and the tiled forward takes the others. */
int32_t cattn_most_decoded_queries(const Problem *problem, const Kernels *kernels);

static inline bool cattn_decodes_all(const Problem *problem, const Kernels *kernels) {
    int32_t queries = cattn_most_decoded_queries(problem, kernels);
    return queries > 0 && queries == problem->queries.tokens;
}

/* Both need cattn_most_decoded_queries to be above 0. */
size_t cattn_decode_bytes(const Problem *problem, const Kernels *kernels, const cattn_where *where);
void cattn_decode(const Problem *problem, const Kernels *kernels, const Summaries *summaries,
                  const cattn_where *where);

#endif
