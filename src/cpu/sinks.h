/* A sink touches no score and no weight, only a finished row, so no kernel knows of it. */
#ifndef CATTN_CPU_SINKS_H
#define CATTN_CPU_SINKS_H

#include "cpu/tiles.h"

/* Adds each row's sink to its row_sum, before the output is stored, and to its LSE. */
void cattn_add_sinks(const Head *head, Scale scale, QueryTile *tile, float lse[]);

void cattn_differentiate_sinks(const Problem *problem, const Kernels *kernels,
                               const cattn_where *where);

#endif
