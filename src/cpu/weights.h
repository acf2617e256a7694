/* cattn_weigh on CPUs. */
#ifndef CATTN_CPU_WEIGHTS_H
#define CATTN_CPU_WEIGHTS_H

#include "cpu/kernels/kernels.h"

size_t cattn_cpu_weigh_bytes(const Problem *problem, const Kernels *kernels,
                             const cattn_where *where);

/* Adds to the weighing's tensors, which have been cleared. */
void cattn_cpu_weigh(const Problem *problem, const Kernels *kernels, const cattn_where *where);

#endif
