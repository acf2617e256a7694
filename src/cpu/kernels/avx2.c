/* The forward is fastest with narrow tiles, which stay in L1. */
#define TILE_PATCHES 1
#define FOR_BACKWARD &cattn_avx2_backward_kernels
#include "cpu/simd/avx2_patch.h"

#include "cpu/kernels/table.h"

const Kernels cattn_avx2_kernels = KERNEL_TABLE("avx2");
