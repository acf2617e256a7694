/* Quantising to FP8 on a CPU. */
#ifndef CATTN_CPU_QUANTIZE_H
#define CATTN_CPU_QUANTIZE_H

#include "cpu/kernels/kernels.h"

void cattn_cpu_quantize(const Quantization *quantization, const Kernels *kernels,
                        const cattn_where *where);

#endif
