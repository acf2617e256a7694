/* A strip's results from the library's reference back end, which computes in double. */
#ifndef CATTN_CLI_EXACT_H
#define CATTN_CLI_EXACT_H

#include "estimate.h"
#include "strip.h"

/* For a row. Returns the LSE. */
float exact_forward(const Strip *strip, Estimate *out);

void exact_backward(const Strip *strip, GradientEstimates sums);

#endif
