/* What takes the place of each marker of ptx/markers.cuh. */
#ifndef CATTN_CUDA_HOST_MARKERS_H
#define CATTN_CUDA_HOST_MARKERS_H

#include "base/program.h"
#include "cuda/abi/functions.h"
#include "cuda/host/text.h"

/* All that a spliced kernel is compiled for, beside its variant and its functions. */
typedef struct Settings {
    uint32_t features;     /* the problem's */
    bool has_packed_heads; /* a lane's two rows may be of any tokens and heads */
    bool is_precise;       /* it runs in fp32 */
    bool has_limbs;        /* the gradients of captured tensors are to be deterministic */
    bool unused;           /* so that there is no padding */
} Settings;

typedef struct Splice {
    Settings settings;
    const Program *programs[FUNCTIONS]; /* either may be NULL */
} Splice;

/* For the start of the kernel's body. */
void cattn_declare_registers(Text *text, const Splice *splice);

/* `marker` is the rest of its line: a name, a lane's elements, whether the rows are keys, and how
 * many registers the kernel has for what is found early. */
void cattn_expand_marker(Text *text, const Splice *splice, const char *marker);

#endif
