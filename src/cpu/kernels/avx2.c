#include "cpu/simd/avx2.h"

#include "cpu/kernels/table.h"

const Kernels cattn_avx2_kernels = KERNEL_TABLE("avx2");
