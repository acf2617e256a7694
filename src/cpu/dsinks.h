/* A sink's gradient needs only each row's LSE and delta, so it has a pass of its own. */
#ifndef CATTN_CPU_DSINKS_H
#define CATTN_CPU_DSINKS_H

#include "cpu/kernels/kernels.h"

void cattn_differentiate_sinks(const Problem *problem, const Kernels *kernels,
                               const cattn_where *where);

#endif
