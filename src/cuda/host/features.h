/* Where a problem lies along the axes of abi/features.h. */
#ifndef CATTN_CUDA_HOST_FEATURES_H
#define CATTN_CUDA_HOST_FEATURES_H

#include "base/problem.h"
#include "cuda/abi/features.h"

uint32_t cattn_features_of(const Problem *problem);

/* The size of the page boxes (see abi/cache.h) that the pages divide into, or 0 if there is none.
 */
int32_t cattn_page_box_rows(const Problem *problem);

#endif
