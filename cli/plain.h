/* Plain attention: a product, a softmax and a product, each summed in fp32 and rounded to the
 * inputs' dtype. Its error is the yardstick for the kernels'. */
#ifndef CATTN_CLI_PLAIN_H
#define CATTN_CLI_PLAIN_H

#include "modifiers.h"

/* The nearest number that the dtype has. */
float rounded(float value, cattn_dtype dtype);

/* From a product that is summed in fp32. */
float plain_score(float product, double scale, double softcap, Terms terms, cattn_dtype dtype);

/* For a problem of one query and one head with a scale given, and a Terms for each key or NULL,
 * writes out[value_dim]. Returns the largest |scale| * sum of |q||k| over the visible keys, which
 * bounds any score's rounding. */
double plain_attention(const cattn_attention *row, const Terms *terms, float sink, float *out);

#endif
