/* What follows from the -D settings of an attention kernel, in either family. abi/params.h says
 * which tensors are resident, streamed and output in each PART. */
#ifndef CATTN_CUDA_KERNELS_VARIANT_CUH
#define CATTN_CUDA_KERNELS_VARIANT_CUH

#include "cuda/abi/grid.h"
#include "cuda/ptx/warp.cuh"

/* Whether two warpgroups have the same rows, and each has one resident tensor and one output. */
#ifndef IS_PAIRED
#define IS_PAIRED 0
#endif

/* The decode kernels and those for short sequences compile as one of the other parts. They find
 * their own rows, and read masks with no summary. */
#ifndef IS_DECODE
#define IS_DECODE 0
#endif
#ifndef IS_SHORT
#define IS_SHORT 0
#endif
#define HAS_SUMMARIES (!IS_DECODE && !IS_SHORT)

/* A JVP kernel compiles as the forward. Its second resident tensor is Q's tangent, and its second
 * output the first one's. */
#ifndef IS_JVP
#define IS_JVP 0
#endif

#define RESIDENTS (IS_PAIRED ? 1 : RESIDENTS_OF(IS_JVP ? JVP : PART))
#define OUTPUTS (IS_PAIRED ? 1 : OUTPUTS_OF(IS_JVP ? JVP : PART))
#define PROVIDES(features) (((FEATURES) & (features)) != 0)
#define IS_FP8 PROVIDES(HAS_FP8_QK)
#define IS_PAGED PROVIDES(HAS_PAGES)
#define IS_MODIFIED PROVIDES(MODIFIED)
#define IS_PROGRAMMED PROVIDES(PROGRAMMED)
#define GROUPS (IS_PAIRED ? 2 : CEIL_DIV(TILE_ROWS, GROUP_ROWS))

/* Whether the kernel is for the invariant mode alone. A portable one is told when it runs. */
#define IS_INVARIANT PROVIDES(HAS_FIXED_SPLITS)

/* For dQ a tile's warps pool their blocks of dscores. Then every row of the tile counts, so rows
 * past the end of a sequence must be masked. */
#define SHARES_DSCORES (PART == BACKWARD_DQKV)

/* A scale of FP8 inputs that all of a row's scores share costs nothing inside the softmax, unless
 * something must be done to the scores between the two. */
#define FOLDS_SCALES (PROVIDES(HAS_FP8_QK | HAS_FP8_CACHE) && !IS_MODIFIED)

/* Caches and FP8 have no backward pass, so a kernel for those alone gives out no remainder. */
#define MAY_TRAIN (!IS_FP8 && !TAKES_ONLY_CACHES(FEATURES))

enum { KEYS, VALUES }; /* the streamed tensors, where rows are queries */

/* Of each pair of tensors the first is as wide as Q and K, and the second as V. */
#define INPUT_DIM(which) ((which) == 0 ? QK_DIM : VALUE_DIM)
#define OUTPUT_DIM(which) ((which) == 0 && RESIDENTS == 2 ? QK_DIM : VALUE_DIM)

/* Shared memory counts columns in units of 16 bits, so FP8 queries and keys have half as many. */
#define STORED_DIM(which) (INPUT_DIM(which) / (IS_FP8 && (which) == 0 ? 2 : 1))

/* How many warps have the same rows. They share out the head dimension, or with SHARES_DSCORES the
 * columns of each block. */
#ifndef PARTNERS
#define PARTNERS 1
#endif
#define WARP_COLUMNS (SHARES_DSCORES ? TILE_COLUMNS / PARTNERS : TILE_COLUMNS)

/* The columns that a resident tensor really has. */
INLINE int resident_dim(const AttentionParams *params, int which) {
    return params->input_dims[IS_JVP ? 0 : which];
}

INLINE int repeats_of(const Schedule *schedule) {
    return ROWS_ARE_KEYS(PART) ? schedule->repeats : 1;
}

#endif
