/* The choice of a forward kernel and of its schedule. It depends on shapes alone. */
#ifndef CATTN_CUDA_HOST_CHOOSE_H
#define CATTN_CUDA_HOST_CHOOSE_H

#include "base/problem.h"
#include "cuda/host/kernels.h"

typedef struct Choice {
    Kernel *kernel;
    int64_t most_tiles;   /* for one head, as in Work */
    int32_t section_keys; /* as in Work */
    bool needs_agenda;
} Choice;

/* `forced` is the name of the kernel to use, or NULL. */
cattn_status cattn_choose(const Problem *problem, const Gpu *gpu, const char *forced,
                          Choice *choice);

#endif
