/* The part of a summary that all back ends share: it starts with the kinds of its tensor's cells,
 * as bytes [sequences, heads, rows of cells, columns of cells]. An axis that is broadcast, by its
 * size or by a stride of 0, has one entry. */
#ifndef CATTN_BASE_SUMMARY_H
#define CATTN_BASE_SUMMARY_H

#include "base/cells.h"
#include "base/problem.h"

/* The number of cells along an axis of a checked mask or bias, and in all of it. */
int64_t cattn_cells_along(const cattn_tensor *tensor, int axis);
int64_t cattn_count_cells(const cattn_tensor *tensor);

/* The cells of a problem whose mask and bias, if it has them, have their summaries. */
void cattn_find_cells(const Problem *problem, Cells cells[SOURCES]);

#endif
