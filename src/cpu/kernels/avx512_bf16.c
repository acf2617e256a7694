#define FOR_FLOATS &cattn_avx512_kernels
#include "cpu/simd/avx512_bf16.h"

#include "cpu/kernels/table.h"

const Kernels cattn_avx512_bf16_kernels = KERNEL_TABLE("avx512_bf16");
