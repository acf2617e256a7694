/* The kernels that are embedded in the library. */
#ifndef CATTN_CUDA_HOST_KERNELS_H
#define CATTN_CUDA_HOST_KERNELS_H

#include "cuda/abi/params.h"
#include "cuda/host/driver.h"

/* A line of variants.cmake, for one dtype. */
typedef struct Variant {
    int32_t part;      /* FORWARD, BACKWARD_DQ, ... */
    uint32_t features; /* see abi/features.h */
    cattn_dtype dtype;
    int32_t dim, value_dim, tile_queries, tile_keys, block_cost, tile_cost;
} Variant;

static inline bool is_of_backward(const Variant *variant) {
    return variant->part > FORWARD;
}

/* Of one of Hopper's: whether it loads keys through the paged loader. */
static inline bool is_paged(const Variant *variant) {
    return variant->features & HAS_PAGES;
}

static inline bool has_fixed_splits(const Variant *variant) {
    return variant->features & HAS_FIXED_SPLITS;
}

static inline int32_t tile_rows(const Variant *variant) {
    return ROWS_ARE_KEYS(variant->part) ? variant->tile_keys : variant->tile_queries;
}

static inline int32_t tile_columns(const Variant *variant) {
    return ROWS_ARE_KEYS(variant->part) ? variant->tile_queries : variant->tile_keys;
}

/* With fewer pieces than fixed splits the first takes all that are left over, so those want many.
 */
static inline SplitLimits split_limits(const Variant *variant) {
    return has_fixed_splits(variant)
               ? (SplitLimits){SMALLEST_FIXED_SPLIT / tile_columns(variant), MOST_WAVES}
               : (SplitLimits){FEWEST_BLOCKS, 1};
}

/* See Packing in abi/params.h. */
static inline int32_t units_of_tile(const Variant *variant) {
    return CEIL_DIV(tile_rows(variant), GROUP_ROWS);
}

static inline int32_t unit_rows(const Variant *variant) {
    return tile_rows(variant) / units_of_tile(variant);
}

/* Hopper's kernels, the portable ones, and those that serve both: the helpers, decode, and
 * those for short sequences. */
typedef enum Family { EITHER, SM80, SM90 } Family;

typedef struct Kernel {
    const char *name;
    const char *image; /* a compressed fat binary, or PTX if it is_programmed */
    Family family;
    int threads, shared_bytes;

    /* Of an attention kernel. */
    int blocks; /* that a multiprocessor has the registers for */
    Variant variant;

    CUlibrary library;
    CUkernel handle;
    atomic_uint_fast64_t ready; /* a bit for each of the first 64 GPUs */
} Kernel;

static inline bool is_programmed(const Kernel *kernel) {
    return kernel->variant.features & PROGRAMMED;
}

static inline bool is_loaded(const Kernel *kernel, const Gpu *gpu) {
    return gpu->ordinal < 64 && atomic_load(&kernel->ready) >> gpu->ordinal & 1;
}

static inline bool can_run(const Gpu *gpu, const Kernel *kernel) {
    return kernel->family == SM90 ? gpu->has_hopper_kernels
                                  : kernel->shared_bytes <= gpu->shared_bytes;
}

/* Of an attention kernel, on each multiprocessor. */
static inline int32_t resident_blocks(const Gpu *gpu, const Kernel *kernel) {
    enum { DRIVERS_SHARED_BYTES = 1024 };
    return clamp32(gpu->all_shared_bytes / (kernel->shared_bytes + DRIVERS_SHARED_BYTES), 1,
                   kernel->blocks);
}

/* The kernels around those. Each of the later ones has a place for bf16, fp16 and fp32. A place
 * with no kernel has no name. */
enum {
    SCHEDULER,
    FILL,
    COPY,
    SUMMARIZE,
    APPEND,
    MERGE,
    QUANTIZE,
    DSINKS,
    ADD_SPLITS,
    SCALE_DSCORES,
    CLASSIFY,
    ADD_COPIES,
    PREPARE,
    GATHER = PREPARE + 3,
    COMBINE = GATHER + 3,
    SM80_DBIAS = COMBINE + 3,
    SM90_DBIAS = SM80_DBIAS + 3,
    DEQUANTIZE = SM90_DBIAS + 3,
    PROGRAMMED_DBIAS = DEQUANTIZE + 3,
    HELPERS = PROGRAMMED_DBIAS + 3
};
extern Kernel cattn_helper_kernels[HELPERS];

static inline Kernel *helper_for(int helper, int32_t dtype) {
    int place = dtype == CATTN_F32 ? 2 : dtype == CATTN_F16;
    return &cattn_helper_kernels[helper + (helper >= PREPARE ? place : 0)];
}

/* The programmed ones follow the others, and serve only problems with functions. */
extern Kernel cattn_attention_kernels[];
extern const int cattn_attention_kernel_count, cattn_programmed_kernel_count;

static inline Kernel *first_of_kernels(bool are_programmed) {
    return cattn_attention_kernels + (are_programmed ? cattn_attention_kernel_count : 0);
}

static inline Kernel *end_of_kernels(bool are_programmed) {
    return first_of_kernels(true) + (are_programmed ? cattn_programmed_kernel_count : 0);
}

/* The PTX of kernels/score/routines.cu. */
extern const char *const cattn_routines;

#endif
