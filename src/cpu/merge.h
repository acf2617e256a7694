/* Merging partial results on CPUs. */
#ifndef CATTN_CPU_MERGE_H
#define CATTN_CPU_MERGE_H

#include "cpu/kernels/kernels.h"

void cattn_cpu_merge(const Merge *merge, const Kernels *kernels, const cattn_where *where);

#endif
