/* The kernels that are embedded in the library, and their loading and launch. */
#ifndef CATTN_CUDA_HOST_KERNELS_H
#define CATTN_CUDA_HOST_KERNELS_H

#include "cuda/abi/params.h"
#include "cuda/host/driver.h"

/* A line of abi/variants.def, for one dtype. */
typedef struct Variant {
    int32_t part;      /* FORWARD, BACKWARD_DQ, ... */
    uint32_t features; /* PLAIN, MASKED, ... */
    cattn_dtype dtype;
    int32_t dim, value_dim, tile_queries, tile_keys, block_cost, tile_cost;
} Variant;

static inline int32_t tile_rows(const Variant *variant) {
    return ROWS_ARE_KEYS(variant->part) ? variant->tile_keys : variant->tile_queries;
}

static inline int32_t tile_columns(const Variant *variant) {
    return ROWS_ARE_KEYS(variant->part) ? variant->tile_queries : variant->tile_keys;
}

typedef struct Kernel {
    const char *name;
    const char *image; /* a compressed fat binary */
    int threads, shared_bytes;
    Variant variant; /* of an attention kernel */

    CUkernel handle;
    atomic_uint_fast64_t ready; /* a bit for each of the first 64 GPUs */
} Kernel;

/* The kernels around those. Each of the later ones is there for bf16, and then for fp16. */
enum {
    PLANNER,
    COPY,
    SUMMARIZE,
    PREPARE,
    GATHER = PREPARE + 2,
    DSINKS = GATHER + 2,
    DBIAS = DSINKS + 2,
    ADD_SPLITS = DBIAS + 2,
    HELPERS = ADD_SPLITS + 2
};
extern Kernel cattn_helper_kernels[HELPERS];

static inline Kernel *helper_for(int helper, int32_t dtype) {
    return &cattn_helper_kernels[helper + (helper >= PREPARE && dtype == CATTN_F16)];
}

extern Kernel cattn_attention_kernels[];
extern const int cattn_attention_kernel_count;

/* Whether the kernels run on this GPU. */
cattn_status cattn_check_architecture(const Gpu *gpu);

/* These need a context on the GPU to be current. A launch loads the kernel if need be. */
cattn_status cattn_load_all_kernels(const Gpu *gpu);
cattn_status cattn_launch(Kernel *kernel, const Gpu *gpu, CUstream stream, int64_t blocks,
                          void *params);

#endif
