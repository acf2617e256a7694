#include "cpu/simd/avx512.h"

#include "cpu/kernels/table.h"

const Kernels cattn_avx512_kernels = KERNEL_TABLE("avx512");
