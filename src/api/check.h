/* From the caller's descriptor to a checked Problem, or to an error that names the argument. */
#ifndef CATTN_API_CHECK_H
#define CATTN_API_CHECK_H

#include "base/problem.h"

/* Checks all that planning needs: shapes, dtypes, strides and options. */
cattn_status cattn_check_problem(const cattn_attention *descriptor, Problem *problem);

/* Checks what running needs besides: that the tensors exist, and that what the call writes overlaps
 * nothing else. */
cattn_status cattn_check_memory(const Problem *problem, const void *workspace,
                                size_t workspace_bytes);

#endif
