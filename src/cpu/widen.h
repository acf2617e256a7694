/* No CPU multiplies in FP8. So a problem with FP8 queries becomes one in its working dtype, whose
 * inputs lie at the start of the workspace. A cache stays where it is, and as it is. */
#ifndef CATTN_CPU_WIDEN_H
#define CATTN_CPU_WIDEN_H

#include "cpu/kernels/kernels.h"

/* Describes that problem, and returns the bytes that it takes. `workspace` may be NULL. */
size_t cattn_describe_widened(const Problem *narrow, void *workspace, Problem *wide);

/* Fills in its inputs. */
void cattn_widen(const Problem *narrow, const Problem *wide, const Kernels *kernels,
                 const cattn_where *where);

#endif
