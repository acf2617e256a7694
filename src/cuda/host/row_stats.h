/* The kernels that find the backward's row statistics. */
#ifndef CATTN_CUDA_HOST_ROW_STATS_H
#define CATTN_CUDA_HOST_ROW_STATS_H

#include "cuda/host/job.h"

/* They also clear dQ's sums, and reset the tile queues. */
cattn_status cattn_launch_row_stats(const Job *job, CUstream stream);

#endif
