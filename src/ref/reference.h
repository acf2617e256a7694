/* Every call in double. The forward's workspace holds one row of scores, and the backward's the
 * sums for captured tensors. */
#ifndef CATTN_REF_REFERENCE_H
#define CATTN_REF_REFERENCE_H

#include "base/problem.h"

cattn_status cattn_reference_forward(const Problem *problem, const cattn_where *where);
cattn_status cattn_reference_backward(const Problem *problem, const cattn_where *where);
cattn_status cattn_reference_weigh(const Problem *problem);
cattn_status cattn_reference_append(const Append *append, const cattn_where *where);
cattn_status cattn_reference_merge(const Merge *merge, const cattn_where *where);
cattn_status cattn_reference_quantize(const Quantization *quantization, const cattn_where *where);

#endif
