/* The kernels, for whichever vector header was included first. */
#ifndef CATTN_CPU_KERNELS_TABLE_H
#define CATTN_CPU_KERNELS_TABLE_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/softmax.h"

#define KERNEL_TABLE(level)                                                                        \
    {                                                                                              \
        .name = level "_forward", .lanes = LANES, .tile_rows = TILE_ROWS,                          \
        .block_keys = BLOCK_KEYS, .word_elements = WORD_ELEMENTS, .pack_queries = pack_queries,    \
        .pack_block = pack_block, .score = score, .softmax = softmax, .accumulate = accumulate,    \
        .store_output = store_output,                                                              \
    }

#endif
