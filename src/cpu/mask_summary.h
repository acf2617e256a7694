/* The summary of a mask function: the kinds of its cells, as bytes [heads, lines, columns].
 *
 * A line is a row of cells of one sequence. If the function cannot tell the heads apart, there is
 * one head, and likewise for sequences that all have the same lengths. */
#ifndef CATTN_CPU_MASK_SUMMARY_H
#define CATTN_CPU_MASK_SUMMARY_H

#include "base/cells.h"
#include "cpu/tiles.h"

size_t cattn_mask_summary_bytes(const Problem *problem);

/* The memory that making one takes meanwhile, whatever the threads. It is whole cache lines. */
size_t cattn_mask_scan_bytes(const Problem *problem);

/* With the `cells` of the problem's other sources, it passes over what those and the rules of
 * visibility hide, and so serves only this problem. They may be NULL. */
void cattn_summarize_mask(const Problem *problem, const Cells *cells, const Kernels *kernels,
                          void *summary, void *memory, const cattn_where *where);

/* The kind of a box of this head's sequence. */
int32_t cattn_kind_by_mask_mod(const Head *head, const uint8_t *summary, Box box);

#endif
