#include "cpu/simd/neon.h"

#include "cpu/kernels/table.h"

const Kernels cattn_neon_kernels = KERNEL_TABLE("neon");
