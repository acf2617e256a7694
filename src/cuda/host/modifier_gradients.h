/* The launches that give dbias and dsinks. Both follow the kernel that prepares the backward pass.
 */
#ifndef CATTN_CUDA_HOST_MODIFIER_GRADIENTS_H
#define CATTN_CUDA_HOST_MODIFIER_GRADIENTS_H

#include "cuda/host/job.h"

/* Whether the kernel can count the tiles of the problem's dbias. */
cattn_status cattn_check_dbias(const Problem *problem);

cattn_status cattn_launch_dbias(const Job *job, CUstream stream);
cattn_status cattn_launch_dsinks(const Job *job, CUstream stream);

#endif
