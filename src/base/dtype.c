#include "base/dtype.h"

#include "base/error.h"
#include "base/fp8.h"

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
    default:
        return NULL;
    }
}

size_t cattn_dtype_bytes(cattn_dtype dtype) {
    return cattn_dtype_name(dtype) ? (size_t)element_bytes(dtype) : 0;
}

static cattn_status check_array(const char *name, const void *data, cattn_dtype dtype,
                                size_t count) {
    if (!is_number(dtype) && dtype != CATTN_F8_E4M3)
        return FAIL(
            CATTN_INVALID,
            "{%s_dtype} is %d; it must be CATTN_F32, CATTN_BF16, CATTN_F16 or CATTN_F8_E4M3", name,
            (int)dtype);
    if (count && (!data || (uintptr_t)data % (size_t)element_bytes(dtype)))
        return FAIL(CATTN_INVALID, "{%s} is %p; it must point to %zu aligned elements", name, data,
                    count);
    return CATTN_OK;
}

cattn_status cattn_convert(void *to, cattn_dtype to_dtype, const void *from, cattn_dtype from_dtype,
                           size_t count) {
    TRY(check_array("to", to, to_dtype, count));
    TRY(check_array("from", from, from_dtype, count));
    for (int64_t i = 0; i < (int64_t)count; i++) {
        float value = load_element(from, from_dtype, i);
        store_element(to, to_dtype, i, to_dtype == CATTN_F8_E4M3 ? finite_or_nan(value) : value);
    }
    return CATTN_OK;
}
