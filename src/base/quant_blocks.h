/* The quantised blocks q8_0 and q4_0, whose bytes cattn.h describes. */
#ifndef CATTN_BASE_QUANT_BLOCKS_H
#define CATTN_BASE_QUANT_BLOCKS_H

#include "base/dtype.h"

enum { Q4_0_ZERO = 8 }; /* the nibble that stands for 0 */

/* Element `index`, which is not negative, of blocks that lie end to end. The product is exact. */
static inline float load_quantized(const void *blocks, int32_t dtype, int64_t index) {
    int64_t i = index % CATTN_QUANT_BLOCK;
    const uint8_t *block = (const uint8_t *)blocks + storage_bytes(dtype, index - i);
    const uint8_t *quants = block + QUANT_SCALE_BYTES;
    int quant = dtype == CATTN_Q8_0
                    ? (int8_t)quants[i]
                    : (quants[i % Q4_0_BYTES] >> (i / Q4_0_BYTES * 4) & 15) - Q4_0_ZERO;
    return load_element(block, CATTN_F16, 0) * (float)quant;
}

/* `count` is a multiple of CATTN_QUANT_BLOCK. Every back end writes its blocks with this. */
void cattn_quantize_blocks(void *to, int32_t dtype, const float *from, int64_t count);

#endif
