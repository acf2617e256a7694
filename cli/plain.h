/* Plain attention: a product, a softmax and a product, each summed in fp32 and rounded to the
 * inputs' dtype. Its error is the yardstick for the kernels'. It fills in all of an estimate but
 * the exact value. */
#ifndef CATTN_CLI_PLAIN_H
#define CATTN_CLI_PLAIN_H

#include "estimate.h"
#include "strip.h"

/* The nearest number that the dtype has. What it cannot hold stays in fp32. */
float rounded(float value, cattn_dtype dtype);

/* For a row. Returns the largest |scale| * sum of |q||k|, which bounds any score's rounding. */
double plain_forward(const Strip *strip, Estimate *out);

/* With the weights that follow from the strip's LSE. */
void plain_backward(const Strip *strip, GradientEstimates sums);

#endif
