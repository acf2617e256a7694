/* The forward pass on CPUs, with the tangents if the problem has any. */
#ifndef CATTN_CPU_FORWARD_H
#define CATTN_CPU_FORWARD_H

#include "cpu/kernels/kernels.h"

/* False if the shapes say that all its sequences are decoded. */
bool cattn_needs_tiles(const Problem *problem, const Kernels *kernels);

size_t cattn_cpu_forward_bytes(const Problem *problem, const Kernels *kernels,
                               const cattn_where *where);

void cattn_cpu_forward(const Problem *problem, const Kernels *kernels, const cattn_where *where);

#endif
