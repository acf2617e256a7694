/* Where a problem lies along the axes of abi/features.h. */
#ifndef CATTN_CUDA_HOST_FEATURES_H
#define CATTN_CUDA_HOST_FEATURES_H

#include "base/problem.h"
#include "cuda/abi/features.h"

uint32_t cattn_features_of(const Problem *problem);

/* The size of the page boxes (see abi/cache.h) that serve the problem, or LOOSE_ROWS, in a kernel
 * with these features. */
int32_t cattn_page_box_rows(const Problem *problem, uint32_t provided);

/* Whether so many heads of a GQA group may be packed into a forward kernel's rows. */
bool cattn_may_pack(int32_t heads, int32_t group, uint32_t features);

#endif
