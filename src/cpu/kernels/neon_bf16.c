#define FOR_FLOATS &cattn_neon_kernels
#include "cpu/simd/neon_bf16.h"

#include "cpu/kernels/table.h"

const Kernels cattn_neon_bf16_kernels = KERNEL_TABLE("neon_bf16");
