#include "cuda/host/forced.h"

#include "base/error.h"
#include "cuda/host/decode.h"
#include "cuda/host/short.h"

#include <stdlib.h>

/* Searching the environment is slow. So once a call has found the variable unset, it is not read
 * again: a program that wants to change it starts with it empty. */
const char *cattn_forced_name(void) {
    static atomic_bool absent;
    const char *name =
        atomic_load_explicit(&absent, memory_order_relaxed) ? NULL : getenv("CATTN_CUDA_KERNEL");
    if (!name)
        atomic_store_explicit(&absent, true, memory_order_relaxed);
    return name && *name ? name : NULL;
}

cattn_status cattn_find_forced_kernel(const Problem *p, Kernel **forced) {
    const char *name = cattn_forced_name();
    if (!name)
        return CATTN_OK;
    for (Kernel *kernel = first_of_kernels(false); kernel < end_of_kernels(true); kernel++) {
        if (strcmp(kernel->name, name) != 0)
            continue;
        *forced = pass_of_part(kernel->variant.part) == pass_of(p) ? kernel : NULL;
        return CATTN_OK;
    }
    return FAIL(CATTN_INVALID,
                "CATTN_CUDA_KERNEL is \"%s\"; it must name a kernel that `cattn info` lists", name);
}

cattn_status cattn_check_forced_kernel(const Kernel *kernel, const Problem *p, const Gpu *gpu) {
    if (!can_run(gpu, kernel))
        return FAIL(CATTN_UNSUPPORTED, "CATTN_CUDA_KERNEL is %s, which an sm_%d GPU cannot run",
                    kernel->name, gpu->architecture);
    if (is_programmed(kernel) && !has_functions(p))
        return FAIL(CATTN_UNSUPPORTED, "CATTN_CUDA_KERNEL is %s, which needs a function",
                    kernel->name);
    bool decodes = kernel->variant.part == DECODE;
    if ((decodes || TAKES_ONLY_CACHES(kernel->variant.features)) && !p->has_cache)
        return FAIL(CATTN_UNSUPPORTED, "CATTN_CUDA_KERNEL is %s, which takes only a KV cache",
                    kernel->name);
    if (kernel->variant.features & HAS_FP8_QK && !has_fp8_queries(p))
        return FAIL(
            CATTN_UNSUPPORTED,
            "CATTN_CUDA_KERNEL is %s, which takes only FP8 queries and keys, in aligned rows",
            kernel->name);
    bool is_short = IS_FOR_SHORT(kernel->variant.part);
    if (is_short && !has_ragged_side(p) && max32(p->queries.tokens, p->keys.tokens) > LONGEST_SHORT)
        return FAIL(CATTN_UNSUPPORTED,
                    "CATTN_CUDA_KERNEL is %s, which takes at most %d queries and keys",
                    kernel->name, LONGEST_SHORT);
    if ((decodes    ? cattn_can_decode
         : is_short ? cattn_can_take_short
                    : cattn_kernel_holds)(kernel, p))
        return CATTN_OK;
    return FAIL(CATTN_UNSUPPORTED,
                "CATTN_CUDA_KERNEL is %s, which cannot take %s with head dimensions %d and %d%s",
                kernel->name, cattn_dtype_name(working_dtype(p)), p->dim, p->value_dim,
                has_functions(p)   ? " and a function"
                : has_modifiers(p) ? " and modifiers"
                : p->has_cache     ? " in such a cache"
                                   : "");
}
