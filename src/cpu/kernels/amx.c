#define FOR_FLOATS &cattn_avx512_kernels
#include "cpu/simd/amx.h"

#include "cpu/kernels/amx_products.h"
#include "cpu/kernels/table.h"

const Kernels cattn_amx_kernels = KERNEL_TABLE("amx");
