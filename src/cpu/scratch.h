/* One thread's part of the workspace. Its size stops growing with length once a strip is full. */
#ifndef CATTN_CPU_SCRATCH_H
#define CATTN_CPU_SCRATCH_H

#include "cpu/kernels/kernels.h"

typedef struct Scratch {
    QueryTile *tiles; /* [strip_tiles] */
    int32_t strip_tiles;
    KeyBlock block;
    float *scores;
    size_t bytes;
} Scratch;

/* Lays the scratch out in `memory`, which is aligned to a cache line. With NULL it only measures.
 */
Scratch cattn_lay_out_scratch(const Problem *problem, const Kernels *kernels, void *memory);

#endif
