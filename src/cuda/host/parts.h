/* The parameters of an attention kernel, in either family. */
#ifndef CATTN_CUDA_HOST_PARTS_H
#define CATTN_CUDA_HOST_PARTS_H

#include "cuda/host/job.h"

cattn_status cattn_launch_part(const Job *job, const Part *part, CUstream stream);

#endif
