/* The functions whose arguments are plain numbers and pointers. */
#include "call.h"
#include "memory.h"

static int32_t some_enumerator(void) {
    return (int32_t)(one_in(4) ? awkward_integer() : between(0, CATTN_F8_E4M3));
}

/* Eighths are exact in every dtype, so they must come through unchanged. */
static void try_convert(void) {
    cattn_dtype dtypes[] = {(cattn_dtype)some_enumerator(), (cattn_dtype)some_enumerator()};
    int64_t count = between(0, 40);
    char *arrays[2];
    bool is_right = true;
    for (int i = 0; i < 2; i++) {
        int64_t element = element_bytes(dtypes[i]);
        bool is_off = element > 1 && one_in(10);
        arrays[i] = one_in(10) ? NULL : new_block((count + is_off) * element, KEPT) + is_off;
        is_right &= is_number(dtypes[i]) || dtypes[i] == CATTN_F8_E4M3;
        is_right &= !count || (arrays[i] && !is_off);
    }
    for (int64_t i = 0; is_right && i < count; i++)
        store_element(arrays[1], dtypes[1], i, (float)(i % 31 - 15) / 8);
    remember_memory();
    cattn_status status = cattn_convert(arrays[0], dtypes[0], arrays[1], dtypes[1], (size_t)count);
    if (status != (is_right ? CATTN_OK : CATTN_INVALID) || (!is_right && memory_has_changed(true)))
        found("cattn_convert gave status %d, or wrote though it failed", status);
    for (int64_t i = 0; is_right && i < count; i++)
        if (load_element(arrays[0], dtypes[0], i) != (float)(i % 31 - 15) / 8)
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
