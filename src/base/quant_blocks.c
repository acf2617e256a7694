#include "base/quant_blocks.h"

#include <math.h>

/* The first element of the largest size, or NaN if any is not finite. */
static float peak_of(const float x[CATTN_QUANT_BLOCK]) {
    int32_t largest = 0; /* sizes have the order of their bits, with NaN above infinity */
    for (int i = 0; i < CATTN_QUANT_BLOCK; i++) {
        int32_t size = (int32_t)(bits_of_float(x[i]) & 0x7fffffff);
        largest = size > largest ? size : largest;
    }
    if (largest >= 0x7f800000)
        return NAN;
    while ((int32_t)(bits_of_float(*x) & 0x7fffffff) != largest)
        x++;
    return largest ? *x : 0;
}

/* Halves go away from zero. Adding the float below 0.5 is exact in that, and needs no library. */
static int32_t round_away(float x) {
    return (int32_t)(x + copysignf(0x1.fffffep-2F, x));
}

/* The product is a statement of its own, so that no compiler fuses it with the sum. */
static uint8_t nibble_of(float x, float inverse) {
    float scaled = x * inverse;
    int32_t nibble = (int32_t)(scaled + (Q4_0_ZERO + 0.5F));
    return (uint8_t)(nibble < 15 ? nibble : 15);
}

static void quantize_block(uint8_t *restrict block, int32_t dtype, const float *restrict x) {
    static const float zeros[CATTN_QUANT_BLOCK];
    float peak = peak_of(x), scale = dtype == CATTN_Q8_0 ? fabsf(peak) / 127 : peak / -Q4_0_ZERO;
    uint16_t stored = float_to_f16(scale);
    float inverse = isnormal(scale) ? 1 / scale : 0;
    if (!isfinite(f16_to_float(stored))) {
        stored = float_to_f16(NAN);
        inverse = 0;
        x = zeros;
    }
    memcpy(block, &stored, QUANT_SCALE_BYTES);
    uint8_t *quants = block + QUANT_SCALE_BYTES;
    if (dtype == CATTN_Q8_0) {
        for (int i = 0; i < CATTN_QUANT_BLOCK; i++)
            quants[i] = (uint8_t)round_away(x[i] * inverse);
        return;
    }
    for (int i = 0; i < Q4_0_BYTES; i++)
        quants[i] =
            (uint8_t)(nibble_of(x[i], inverse) | nibble_of(x[i + Q4_0_BYTES], inverse) << 4);
}

void cattn_quantize_blocks(void *to, int32_t dtype, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i += CATTN_QUANT_BLOCK)
        quantize_block((uint8_t *)to + storage_bytes(dtype, i), dtype, from + i);
}
