/* The kernels that are embedded in the library, and their loading and launch. */
#ifndef CATTN_CUDA_HOST_KERNELS_H
#define CATTN_CUDA_HOST_KERNELS_H

#include "cuda/host/driver.h"

/* A line of abi/variants.def, for one dtype. */
typedef struct Variant {
    cattn_dtype dtype;
    int32_t dim, value_dim, tile_queries, tile_keys, block_cost, tile_cost;
} Variant;

typedef struct Kernel {
    const char *name;
    const char *image; /* a compressed fat binary */
    int threads, shared_bytes;
    Variant variant; /* of a forward kernel */

    CUkernel handle;
    atomic_uint_fast64_t ready; /* a bit for each of the first 64 GPUs */
} Kernel;

extern Kernel cattn_planner_kernel, cattn_copy_kernel;
extern Kernel cattn_forward_kernels[];
extern const int cattn_forward_kernel_count;

/* Whether the kernels run on this GPU. */
cattn_status cattn_check_architecture(const Gpu *gpu);

/* Both need a context on the GPU to be current. A launch loads the kernel if need be. */
cattn_status cattn_load_kernel(Kernel *kernel, const Gpu *gpu);
cattn_status cattn_launch(Kernel *kernel, const Gpu *gpu, CUstream stream, int64_t blocks,
                          void *params);

#endif
