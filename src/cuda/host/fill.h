/* The rows of a job's results that its attention kernels leave: see kernels/fill.cu. */
#ifndef CATTN_CUDA_HOST_FILL_H
#define CATTN_CUDA_HOST_FILL_H

#include "cuda/host/job.h"

/* Does nothing for a job that can have no such rows. */
cattn_status cattn_launch_fill(const Job *job, CUstream stream);

#endif
