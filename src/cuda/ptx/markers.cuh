/* Where host/splice.c puts a user's function into a kernel's PTX.
 *
 * A marker is a comment, which the host replaces with instructions for all of a lane's elements of
 * a block. Values pass through registers with fixed names, which host/markers.c declares and
 * explains. The moves cost nothing, and ptxas keeps only the registers that a function reads. */
#ifndef CATTN_CUDA_PTX_MARKERS_CUH
#define CATTN_CUDA_PTX_MARKERS_CUH

#include "base/freestanding.h"

#define MARKER(name, elements, rows_are_keys, early_registers)                                     \
    asm volatile("// MARKER " #name " %0 %1 %2" ::"n"(elements), "n"((int)(rows_are_keys)),        \
                 "n"(early_registers))

#define PUT_INT(name, i, value) asm volatile("mov.b32 %%" #name #i ", %0;" ::"r"(value))
#define GET_INT(name, i, value) asm volatile("mov.b32 %0, %%" #name #i ";" : "=r"(value))
#define PUT_FLOAT(name, i, value) asm volatile("mov.b32 %%" #name #i ", %0;" ::"f"(value))
#define GET_FLOAT(name, i, value) asm volatile("mov.b32 %0, %%" #name #i ";" : "=f"(value))

/* One that the host sets once. ptxas drops the branches that it rules out. */
#define GET_CONSTANT(name, value) asm("mov.b32 %0, %%" #name "0;" : "=r"(value))

/* Of the kernel's second parameter, which the host adds. */
INLINE uint64_t parameter_word(uint64_t offset) {
    asm("{ .reg .b64 at; mov.b64 at, functions; add.s64 at, at, %0; ld.param.b64 %0, [at]; }"
        : "+l"(offset));
    return offset;
}

#endif
