/* The host's side of masks, biases and the other modifiers. */
#ifndef CATTN_CUDA_HOST_MODIFIERS_H
#define CATTN_CUDA_HOST_MODIFIERS_H

#include "base/problem.h"
#include "cuda/host/kernels.h"

/* Of a checked mask or bias. */
size_t cattn_cuda_summary_bytes(const cattn_tensor *tensor);
cattn_status cattn_launch_summarize(const cattn_tensor *tensor, void *summary, const Gpu *gpu,
                                    CUstream stream);

Numbers cattn_numbers(const cattn_tensor *tensor);

/* For a problem whose mask and bias have their summaries. */
Modifiers cattn_describe_modifiers(const Problem *problem);

/* What the scores have yet to be multiplied by when a kernel's modifiers are done with them. */
double cattn_last_factor(const Problem *problem);

/* Whether the copy engine can bring the bias, and a map for blocks of so many queries if so. */
bool cattn_can_map_bias(const Problem *problem);
cattn_status cattn_map_bias(const Problem *problem, int32_t block_queries, TensorMap *map);

#endif
