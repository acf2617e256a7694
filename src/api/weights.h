/* From what the caller wants of the weights to a checked Weighing. */
#ifndef CATTN_API_WEIGHTS_H
#define CATTN_API_WEIGHTS_H

#include "base/problem.h"

/* Adds it to a checked problem, which then points to `weighing`, and loses what the weights do not
 * depend on. */
cattn_status cattn_check_weights(const cattn_weights *descriptor, Weighing *weighing,
                                 Problem *problem);

#endif
