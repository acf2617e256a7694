/* Filling a KV cache on CPUs. */
#ifndef CATTN_CPU_APPEND_H
#define CATTN_CPU_APPEND_H

#include "cpu/kernels/kernels.h"

void cattn_cpu_append(const Append *append, const Kernels *kernels, const cattn_where *where);

#endif
