/* No CPU multiplies in FP8. So a problem with FP8 queries is dequantised into one in its working
 * dtype, whose inputs lie at the start of the workspace. A cache is not copied: the kernels upcast
 * its rows as they load them. */
#ifndef CATTN_CPU_DEQUANTIZE_H
#define CATTN_CPU_DEQUANTIZE_H

#include "cpu/kernels/kernels.h"

/* Describes that problem, and returns the bytes that it takes. `workspace` may be NULL. */
size_t cattn_describe_dequantized(const Problem *fp8, void *workspace, Problem *dequantized);

/* Fills in its inputs. */
void cattn_dequantize(const Problem *fp8, const Problem *dequantized, const Kernels *kernels,
                      const cattn_where *where);

#endif
