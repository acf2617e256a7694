/* A patch of dk or dv sums over a tile's rows, so the backward gains more from wide tiles. */
#define TILE_PATCHES 2
#define FOR_FLOATS &cattn_avx2_kernels
#include "cpu/simd/avx2_patch.h"

#include "cpu/kernels/table.h"

const Kernels cattn_avx2_backward_kernels = KERNEL_TABLE("avx2");
