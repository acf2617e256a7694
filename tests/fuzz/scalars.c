/* The functions whose arguments are plain numbers and pointers. */
#include "call.h"
#include "memory.h"

#include <math.h>

static int32_t some_enumerator(void) {
    return (int32_t)(one_in(4) ? awkward_integer() : between(0, CATTN_U8));
}

/* Eighths are exact in every dtype but the quantised blocks, where a step of q4_0 is a quarter. */
static void try_convert(void) {
    cattn_dtype dtypes[] = {(cattn_dtype)some_enumerator(), (cattn_dtype)some_enumerator()};
    float numbers[2 * CATTN_QUANT_BLOCK], tolerance = 0;
    int64_t count = one_in(2) ? between(0, 40) : CATTN_QUANT_BLOCK * between(1, 2);
    char *arrays[2];
    bool is_right = true;
    for (int i = 0; i < 2; i++) {
        int64_t alignment = alignment_of(dtypes[i]);
        bool is_off = alignment > 1 && one_in(10);
        arrays[i] =
            one_in(10)
                ? NULL
                : new_block(storage_bytes(dtypes[i], count) + is_off * alignment, KEPT) + is_off;
        is_right &= holds_numbers(dtypes[i]) && count % unit_elements(dtypes[i]) == 0;
        is_right &= !count || (arrays[i] && !is_off);
        tolerance += has_quant_blocks(dtypes[i]) ? 0.25F : 0;
    }
    for (int64_t i = 0; i < (int64_t)COUNT(numbers); i++)
        numbers[i] = (float)(i % 31 - 15) / 8;
    if (is_right)
        cattn_convert(arrays[1], dtypes[1], numbers, CATTN_F32, (size_t)count);
    remember_memory();
    cattn_status status = cattn_convert(arrays[0], dtypes[0], arrays[1], dtypes[1], (size_t)count);
    if (status != (is_right ? CATTN_OK : CATTN_INVALID) || (!is_right && memory_has_changed(true)))
        found("cattn_convert gave status %d, or wrote though it failed", status);
    for (int64_t i = 0; is_right && i < count; i++)
        if (!(fabsf(load_any(arrays[0], dtypes[0], i) - numbers[i]) <= tolerance))
            found("cattn_convert changed element %d", (int)i);
}

void try_scalar_functions(void) {
    try_convert();

    cattn_dtype dtype = (cattn_dtype)some_enumerator();
    if (!cattn_dtype_name(dtype) != !cattn_dtype_bytes(dtype))
        found("cattn_dtype_name and cattn_dtype_bytes disagree on %d", dtype);
    int64_t last = awkward_integer();
    if (cattn_dense(NULL, dtype, 1, awkward_integer(), awkward_integer(), last).stride[2] != last)
        found("cattn_dense gave a wrong stride");

    cattn_backend backend = (cattn_backend)some_enumerator();
    int32_t count = -1, index = (int32_t)awkward_integer();
    if ((cattn_count_devices(backend, &count) == CATTN_OK) != (count > 0) || count < 0)
        found("cattn_count_devices counted %d for back end %d", count, backend);
    const char *name = cattn_kernel_name(backend, index);
    if (name && (index < 0 || !strlen(name)))
        found("cattn_kernel_name gave \"%s\" for %d", name, index);
}
