/* The block scan: finds the kind of each cell of a mask or a bias. On a CPU a summary is their
 * kinds and nothing else. */
#ifndef CATTN_CPU_SUMMARIZE_H
#define CATTN_CPU_SUMMARIZE_H

#include "base/summary.h"

void cattn_cpu_summarize(const cattn_tensor *tensor, void *summary, const cattn_where *where);

/* The summaries that the caller has not given take this much, at the start of the workspace. */
size_t cattn_missing_summary_bytes(const Problem *problem);

/* Makes those summaries, and finds the cells of all sources. */
void cattn_prepare_cells(const Problem *problem, const cattn_where *where, Cells cells[SOURCES]);

#endif
