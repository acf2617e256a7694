/* cvt, between floats and the narrower types. */
#include "instructions.h"

#include "base/dtype.h"

#include <math.h>

float gpu_widen(GpuType type, uint32_t bits) {
    return type == GPU_e4m3  ? f8_to_float((uint8_t)bits)
           : type == GPU_f16 ? f16_to_float((uint16_t)bits)
                             : bf16_to_float((uint16_t)bits);
}

uint32_t gpu_round(GpuType type, float value, bool saturates) {
    if (type == GPU_e4m3)
        return isnan(value) ? 0x7f : float_to_f8(value);
    if (isnan(value))
        return 0x7fff;
    uint32_t bits = type == GPU_f16 ? float_to_f16(value) : float_to_bf16(value);
    return saturates && isinf(gpu_widen(type, bits)) ? bits - 1 : bits;
}
