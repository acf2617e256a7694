/* The forward pass on CPUs. */
#ifndef CATTN_CPU_FORWARD_H
#define CATTN_CPU_FORWARD_H

#include "cpu/kernels/kernels.h"

size_t cattn_cpu_forward_bytes(const Problem *problem, const Kernels *kernels,
                               const cattn_where *where);

void cattn_cpu_forward(const Problem *problem, const Kernels *kernels, const cattn_where *where);

#endif
