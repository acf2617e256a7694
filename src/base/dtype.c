#include "base/dtype.h"

#include "base/error.h"
#include "base/fp8.h"
#include "base/quant_blocks.h"

const char *cattn_dtype_name(cattn_dtype dtype) {
    switch (dtype) {
    case CATTN_F32:
        return "fp32";
    case CATTN_BF16:
        return "bf16";
    case CATTN_F16:
        return "fp16";
    case CATTN_BOOL:
        return "bool";
    case CATTN_F8_E4M3:
        return "fp8_e4m3";
    case CATTN_Q8_0:
        return "q8_0";
    case CATTN_Q4_0:
        return "q4_0";
    case CATTN_U8:
        return "u8";
    case CATTN_I32:
        return "int32";
    case CATTN_I64:
        return "int64";
    default:
        return NULL;
    }
}

size_t cattn_dtype_bytes(cattn_dtype dtype) {
    if (dtype == CATTN_I32 || dtype == CATTN_I64)
        return (size_t)captured_element_bytes(dtype);
    return cattn_dtype_name(dtype) ? (size_t)storage_bytes(dtype, unit_elements(dtype)) : 0;
}

static cattn_status check_array(const char *name, const void *data, cattn_dtype dtype,
                                size_t count) {
    if (!holds_numbers(dtype))
        return FAIL(CATTN_INVALID,
                    "{%s_dtype} is %d; it must be CATTN_F32, CATTN_BF16, CATTN_F16, CATTN_F8_E4M3, "
                    "CATTN_Q8_0 or CATTN_Q4_0",
                    name, (int)dtype);
    if (count % (size_t)unit_elements(dtype))
        return FAIL(CATTN_INVALID, "{count} is %zu; with %s it must be a multiple of %d", count,
                    cattn_dtype_name(dtype), CATTN_QUANT_BLOCK);
    if (count && (!data || (uintptr_t)data % (size_t)alignment_of(dtype)))
        return FAIL(CATTN_INVALID, "{%s} is %p; it must point to %zu aligned elements", name, data,
                    count);
    return CATTN_OK;
}

cattn_status cattn_convert(void *to, cattn_dtype to_dtype, const void *from, cattn_dtype from_dtype,
                           size_t count) {
    TRY(check_array("to", to, to_dtype, count));
    TRY(check_array("from", from, from_dtype, count));
    float block[CATTN_QUANT_BLOCK];
    for (int64_t i = 0; i < (int64_t)count; i++) {
        float value = has_quant_blocks(from_dtype) ? load_quantized(from, from_dtype, i)
                                                   : load_element(from, from_dtype, i);
        if (!has_quant_blocks(to_dtype)) {
            store_element(to, to_dtype, i,
                          to_dtype == CATTN_F8_E4M3 ? finite_or_nan(value) : value);
            continue;
        }
        int64_t place = i % CATTN_QUANT_BLOCK;
        block[place] = value;
        if (place == CATTN_QUANT_BLOCK - 1)
            cattn_quantize_blocks((char *)to + storage_bytes(to_dtype, i - place), to_dtype, block,
                                  CATTN_QUANT_BLOCK);
    }
    return CATTN_OK;
}
