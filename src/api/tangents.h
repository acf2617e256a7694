/* From the caller's tangents to checked ones. */
#ifndef CATTN_API_TANGENTS_H
#define CATTN_API_TANGENTS_H

#include "base/problem.h"

/* Adds them to a checked problem, which then points to `tangents`. */
cattn_status cattn_check_tangents(const cattn_tangents *descriptor, Tangents *tangents,
                                  Problem *problem);

#endif
