/* The block scan: finds the kind of each cell of a mask or a bias. On a CPU a summary is their
 * kinds and nothing else. */
#ifndef CATTN_CPU_SUMMARIZE_H
#define CATTN_CPU_SUMMARIZE_H

#include "base/summary.h"
#include "cpu/kernels/kernels.h"

/* All that tells a call which tiles to skip. */
typedef struct Summaries {
    Cells cells[SOURCES];
    const uint8_t *of_mask_mod; /* or NULL */
} Summaries;

void cattn_cpu_summarize(const cattn_tensor *tensor, void *summary, const cattn_where *where);

/* The summaries that the caller has not given take this much, at the start of the workspace. */
size_t cattn_missing_summary_bytes(const Problem *problem);

/* Makes those summaries, and finds the cells of all sources. */
void cattn_prepare_summaries(const Problem *problem, const Kernels *kernels,
                             const cattn_where *where, Summaries *summaries);

#endif
