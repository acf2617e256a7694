#include "cpu/simd/portable.h"

#include "cpu/kernels/table.h"

const Kernels cattn_portable_kernels = KERNEL_TABLE("portable");
