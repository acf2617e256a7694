/* The host's side of masks, biases and the other modifiers. */
#ifndef CATTN_CUDA_HOST_MODIFIERS_H
#define CATTN_CUDA_HOST_MODIFIERS_H

#include "base/problem.h"
#include "cuda/host/kernels.h"

/* Whether the kernels look for hidden blocks. */
static inline bool skips_blocks(const Problem *p) {
    return has_cells(p) || p->mask_mod;
}

/* Of a checked mask or bias. */
size_t cattn_cuda_summary_bytes(const cattn_tensor *tensor);
cattn_status cattn_launch_summarize(const cattn_tensor *tensor, void *summary, const Gpu *gpu,
                                    CUstream stream);

/* The bit of HAS_TMA_BIAS that the bias would have with aligned rows, or 0. */
uint32_t cattn_tma_bias_feature(const Problem *problem);

/* Those of abi/features.h that MODIFIED, PROGRAMMED and HAS_TMA_BIAS hold. */
uint32_t cattn_modifier_features(const Problem *problem);

/* For a problem whose mask and bias have their summaries. */
Modifiers cattn_describe_modifiers(const Problem *problem);

/* What the scores have yet to be multiplied by when a kernel's modifiers are done with them, in the
 * forward's form. */
void cattn_split_last_factor(const Problem *problem, float *sign, float *scale, float *scale_log2);

/* The same for the backward pass. */
LastFactor cattn_last_factor(const Problem *problem);

Epilogue cattn_describe_epilogue(const Problem *problem);

/* The modifiers' tangents, for a problem that has tangents. */
JvpParams cattn_describe_jvp(const Problem *problem);

/* With HAS_TMA_BIAS, makes its map, for blocks of so many queries. */
cattn_status cattn_map_bias(const Problem *problem, int32_t block_queries, int32_t heads,
                            TensorMap *map);

/* For a kernel with no summaries: each mask or bias that there is must be read. */
uint32_t cattn_unknown_block_kind(const Problem *problem);

#endif
