/* The parameters of an attention kernel, in either family. */
#ifndef CATTN_CUDA_HOST_ATTENTION_H
#define CATTN_CUDA_HOST_ATTENTION_H

#include "cuda/host/job.h"

cattn_status cattn_launch_attention(const Job *job, const Launch *launch, CUstream stream);

cattn_status cattn_launch_short_sequences(const Job *job, CUstream stream);

/* After a forward kernel that left partials. */
cattn_status cattn_combine_splits(const Job *job, const Launch *launch, CUstream stream);

#endif
