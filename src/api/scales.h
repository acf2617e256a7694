/* Checks of the scales of FP8 tensors. */
#ifndef CATTN_API_SCALES_H
#define CATTN_API_SCALES_H

#include "base/problem.h"

/* From a descriptor's field of that name. */
cattn_status cattn_check_scale_block(const char *name, int64_t given, int32_t *log2);

/* An optional k_scale or v_scale of a cache, which gets the axes that Problem says. */
cattn_status cattn_check_cache_scale(const char *name, cattn_tensor *scale,
                                     const cattn_tensor *cache, const Pages *pages,
                                     int32_t sequences);

/* Fills in all the scales, for a problem whose tensors and sequences are checked. */
cattn_status cattn_check_scales(const cattn_attention *given, Problem *problem);

#endif
