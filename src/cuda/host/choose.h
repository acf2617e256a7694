/* The choice of an attention kernel and of its schedule. It depends on shapes alone. */
#ifndef CATTN_CUDA_HOST_CHOOSE_H
#define CATTN_CUDA_HOST_CHOOSE_H

#include "base/problem.h"
#include "cuda/host/kernels.h"

/* The part of a GPU that a call may use, and the kernel that CATTN_CUDA_KERNEL names, or NULL. */
typedef struct Means {
    int32_t multiprocessors, cache_bytes;
    Kernel *forced;
} Means;

/* Split head groups need this many rows of fp32 sums at most. More would fill the chip anyway. */
#define MOST_SPLIT_ROWS (1 << 18)

typedef struct Choice {
    Kernel *kernel;
    Work work; /* but for the agenda's address */
    bool needs_agenda;
    int32_t blocks;
    double time; /* an estimate, in nanoseconds */
} Choice;

/* Whether a kernel takes this dtype, these head dimensions and these modifiers. */
bool cattn_kernel_holds(const Kernel *kernel, const Problem *problem);
bool cattn_has_kernel(int32_t part, const Problem *problem);

cattn_status cattn_choose(int32_t part, const Problem *problem, const Means *means, Choice *choice);

#endif
