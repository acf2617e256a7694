/* Single elements of each dtype, to and from float. Narrowing rounds to nearest even. */
#ifndef CATTN_BASE_DTYPE_H
#define CATTN_BASE_DTYPE_H

#include "cattn.h"

#include <string.h>

/* A quantised block is its scale, and then a byte or a nibble for each element. */
enum { QUANT_SCALE_BYTES = 2, Q8_0_BYTES = CATTN_QUANT_BLOCK, Q4_0_BYTES = CATTN_QUANT_BLOCK / 2 };

static inline bool has_quant_blocks(int32_t dtype) {
    return dtype == CATTN_Q8_0 || dtype == CATTN_Q4_0;
}

/* Not of quantised blocks, whose elements have no address. */
static inline int64_t element_bytes(int32_t dtype) {
    return dtype == CATTN_F32 ? 4 : dtype == CATTN_BF16 || dtype == CATTN_F16 ? 2 : 1;
}

/* Only a captured tensor may hold wide integers. */
static inline int64_t captured_element_bytes(int32_t dtype) {
    return dtype == CATTN_I64 ? 8 : dtype == CATTN_I32 ? 4 : element_bytes(dtype);
}

/* The fewest elements that have an address. */
static inline int64_t unit_elements(int32_t dtype) {
    return has_quant_blocks(dtype) ? CATTN_QUANT_BLOCK : 1;
}

/* For any dtype. `elements` is a multiple of its unit, and may be negative. */
static inline int64_t storage_bytes(int32_t dtype, int64_t elements) {
    if (!has_quant_blocks(dtype))
        return elements * element_bytes(dtype);
    return elements / CATTN_QUANT_BLOCK *
           (QUANT_SCALE_BYTES + (dtype == CATTN_Q8_0 ? Q8_0_BYTES : Q4_0_BYTES));
}

static inline int64_t alignment_of(int32_t dtype) {
    return has_quant_blocks(dtype) ? (int64_t)QUANT_SCALE_BYTES : element_bytes(dtype);
}

/* FP8 does not count: it needs scales, and is never an output of attention. */
static inline bool is_number(int32_t dtype) {
    return dtype == CATTN_F32 || dtype == CATTN_BF16 || dtype == CATTN_F16;
}

/* Those, or codes for them. */
static inline bool holds_numbers(int32_t dtype) {
    return is_number(dtype) || dtype == CATTN_F8_E4M3 || has_quant_blocks(dtype);
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float bf16_to_float(uint16_t half) {
    return float_of_bits((uint32_t)half << 16);
}

static inline uint16_t float_to_bf16(float value) {
    uint32_t bits = bits_of_float(value);
    if ((bits & 0x7fffffff) > 0x7f800000) /* rounding could turn a NaN into infinity */
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7fffU;
    if (size < 0x400) /* subnormal */
        return float_of_bits(sign | bits_of_float((float)size * 0x1p-24F));
    uint32_t rebias = size >= 0x7c00 ? 255 - 31 : 127 - 15;
    return float_of_bits(sign | ((size << 13) + (rebias << 23)));
}

static inline uint16_t float_to_f16(float value) {
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000, size = bits_of_float(value) & 0x7fffffff;
    if (size >= bits_of_float(65520.0F))
        return (uint16_t)(sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (size <
        bits_of_float(0x1p-14F)) /* the last place of 0.5 is a subnormal's, so adding rounds */
        return (uint16_t)(sign | (bits_of_float(float_of_bits(size) + 0.5F) & 0x7ff));
    return (uint16_t)(sign | (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13);
}

static inline float f8_to_float(uint8_t byte) {
    uint32_t sign = (uint32_t)(byte & 0x80) << 24, size = byte & 0x7fU;
    if (size < 8) /* subnormal */
        return float_of_bits(sign | bits_of_float((float)size * 0x1p-9F));
    return float_of_bits(sign | (size == 0x7f ? 0x7fc00000 : (size << 20) + ((127 - 7) << 23)));
}

static inline uint8_t float_to_f8(float value) {
    uint32_t sign = bits_of_float(value) >> 24 & 0x80, size = bits_of_float(value) & 0x7fffffff;
    if (size >= bits_of_float(448.0F))
        return (uint8_t)(sign | (size > 0x7f800000 ? 0x7f : 0x7e));
    if (size < bits_of_float(0x1p-6F)) /* the last place of 2^14 is a subnormal's */
        return (uint8_t)(sign | (bits_of_float(float_of_bits(size) + 0x1p14F) & 0xf));
    return (uint8_t)(sign | (size - ((127 - 7) << 23) + 0x7ffff + (size >> 20 & 1)) >> 20);
}

static inline float load_element(const void *data, int32_t dtype, int64_t index) {
    if (dtype == CATTN_F32)
        return ((const float *)data)[index];
    if (dtype == CATTN_F8_E4M3)
        return f8_to_float(((const uint8_t *)data)[index]);
    uint16_t half = ((const uint16_t *)data)[index];
    return dtype == CATTN_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

static inline void store_element(void *data, int32_t dtype, int64_t index, float value) {
    if (dtype == CATTN_F32)
        ((float *)data)[index] = value;
    else if (dtype == CATTN_F8_E4M3)
        ((uint8_t *)data)[index] = float_to_f8(value);
    else
        ((uint16_t *)data)[index] =
            dtype == CATTN_BF16 ? float_to_bf16(value) : float_to_f16(value);
}

#endif
