/* From the caller's descriptor to a checked Problem, or to an error that names the argument. */
#ifndef CATTN_API_CHECK_H
#define CATTN_API_CHECK_H

#include "base/problem.h"

/* Checks all that planning needs: shapes, dtypes, strides and options. */
cattn_status cattn_check_problem(const cattn_attention *given, Problem *problem);

/* Adds the backward pass's tensors to a checked problem. */
cattn_status cattn_check_gradients(const cattn_gradients *descriptor, Problem *problem);

#endif
