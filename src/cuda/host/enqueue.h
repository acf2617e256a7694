/* Puts a job's kernels on a stream. A context on its GPU must be current. */
#ifndef CATTN_CUDA_HOST_ENQUEUE_H
#define CATTN_CUDA_HOST_ENQUEUE_H

#include "cuda/host/job.h"

cattn_status cattn_enqueue_job(const Problem *problem, const Job *job, CUstream stream);

#endif
