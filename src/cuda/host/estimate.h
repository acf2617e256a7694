/* How long an attention kernel would take, from the shapes and the costs in variants.cmake. */
#ifndef CATTN_CUDA_HOST_ESTIMATE_H
#define CATTN_CUDA_HOST_ESTIMATE_H

#include "cuda/host/kernels.h"

enum { SAMPLES = 5 }; /* odd, so that they do not all fall alike against the blocks */

/* What the cost of a part depends on. A ragged batch is classified by its mean sequence. */
typedef struct Load {
    int64_t lines;                 /* sequences * heads */
    int32_t units;                 /* of rows, in a line */
    int32_t columns_seen[SAMPLES]; /* by units spread evenly over the line */
    int32_t drift[SAMPLES];        /* by which the next unit's columns begin later */
    int32_t repeats;
    bool uneven;     /* tiles differ in length */
    bool is_unknown; /* and the samples do not show how */
    bool is_sparse;  /* since a mask hides blocks */
} Load;

/* In nanoseconds: all tiles shared out perfectly, the longest tile, and the likely time. */
typedef struct Estimate {
    double shared_out, longest, time;
    int32_t column_splits;
} Estimate;

static inline int32_t mean_length(const Sequences *side, int32_t sequences) {
    return max32(side->offsets ? CEIL_DIV(side->tokens, max32(sequences, 1)) : side->tokens, 1);
}

/* As many packed sequences as tokens on both sides are room for a count that only the device knows,
 * and most of them are empty. */
int32_t cattn_likely_sequences(const Sequences *rows, const Sequences *columns, int32_t sequences);

Load cattn_load_of(int32_t part, const Schedule *schedule, bool is_sparse);

/* With so many thread blocks at once, and with whichever split of the columns is fastest, up to
 * `most_splits`. */
Estimate cattn_estimate(const Variant *variant, const Load *load, int32_t places,
                        int32_t most_splits);

#endif
