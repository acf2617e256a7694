/* The backward pass on CPUs. */
#ifndef CATTN_CPU_BACKWARD_H
#define CATTN_CPU_BACKWARD_H

#include "cpu/kernels/kernels.h"

size_t cattn_cpu_backward_bytes(const Problem *problem, const Kernels *kernels,
                                const cattn_where *where);

void cattn_cpu_backward(const Problem *problem, const Kernels *kernels, const cattn_where *where);

#endif
