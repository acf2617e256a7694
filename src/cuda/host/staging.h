/* Dense stand-ins in the workspace, for the tensors that the kernels cannot use where they are or
 * as they are, and the copies to and from those. */
#ifndef CATTN_CUDA_HOST_STAGING_H
#define CATTN_CUDA_HOST_STAGING_H

#include "cuda/host/job.h"

/* Turns a view into one of new memory: dense, but for rows that are padded to whole pieces. */
void cattn_move_to_workspace(Arena *arena, cattn_tensor *tensor);

/* Of a problem with FP8 queries. With `keeps_fp8`, those and the keys stay as they are. */
void cattn_stage_fp8_inputs(Arena *arena, Problem *problem, bool keeps_fp8);

/* These two change job->staged: the first before its kernels are chosen, and the second after. */
void cattn_stage_tensors(Job *job, const Resources *resources);
void cattn_stage_bias(Job *job);

/* The most that a stand-in for the bias takes, in this problem or a smaller one. */
int64_t cattn_staged_bias_bound(const Problem *problem);

cattn_status cattn_copy_inputs(const Problem *problem, const Job *job, CUstream stream);
cattn_status cattn_copy_results(const Problem *problem, const Job *job, CUstream stream);

#endif
