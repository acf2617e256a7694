/* The launches that give dbias and dsinks. Both follow the kernel that prepares the backward pass.
 */
#ifndef CATTN_CUDA_HOST_MODIFIER_GRADIENTS_H
#define CATTN_CUDA_HOST_MODIFIER_GRADIENTS_H

#include "cuda/host/job.h"

/* Where dbias has too few tiles to fill the chip, several blocks share each one's steps. Together
 * they have at most one tile for each multiprocessor. */
cattn_status cattn_split_dbias(const Problem *problem, int32_t multiprocessors, int32_t *splits);

/* Where a kernel leaves dbias: in place, or as fp32 sums, one split after another. */
cattn_tensor cattn_dbias_or_sums(const Job *job);

/* Whatever the kernel for short sequences has left to do of it. */
cattn_status cattn_launch_dbias(const Job *job, CUstream stream);
cattn_status cattn_launch_dsinks(const Job *job, CUstream stream);

#endif
