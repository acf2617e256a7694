/* The instruction levels of this build, and which of them this process uses. */
#ifndef CATTN_CPU_LEVELS_H
#define CATTN_CPU_LEVELS_H

#include "cpu/kernels/kernels.h"

typedef struct Level {
    const char *name;
    const Kernels *kernels;      /* for fp32 and fp16 */
    const Kernels *bf16_kernels; /* no lower level has these */
} Level;

static inline const Kernels *kernels_for(const Level *level, int32_t dtype) {
    return dtype == CATTN_BF16 ? level->bf16_kernels : level->kernels;
}

/* From the lowest up, and NULL past the last. A level needs all that the one below it needs. */
const Level *cattn_cpu_level(int32_t index);

/* The highest of the first `runnable` levels that `cap` allows. A cap that is NULL, empty or for
 * another architecture allows all. */
cattn_status cattn_choose_cpu_level(const char *cap, int32_t runnable, const Level **level);

/* That choice for this processor and CATTN_CPU_LEVEL, which is read once. */
cattn_status cattn_current_cpu_level(const Level **level);

/* Its kernels, ready to run. The first use of AMX asks the operating system for it, and a refusal
 * lowers the level for good. */
cattn_status cattn_current_cpu_kernels(int32_t dtype, const Kernels **kernels);

#endif
