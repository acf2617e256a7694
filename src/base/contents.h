/* Checks of what a call's arrays hold. The arrays and the scales must be in host memory, so a GPU
 * back end passes copies. No other tensor is read. */
#ifndef CATTN_BASE_CONTENTS_H
#define CATTN_BASE_CONTENTS_H

#include "base/problem.h"

/* One side's offsets, lengths and starts. `name` is "q" or "k". */
cattn_status cattn_check_sequences(const char *name, const Sequences *side, int32_t count);

/* The scales, and the numbers of the pages that hold a row which some query sees, whatever a tree
 * mask says. Both sides' sequences have passed their check. */
cattn_status cattn_check_cache_contents(const Problem *problem);

/* The sequences of the new tokens, the scales, and every token's row and position. */
cattn_status cattn_check_append_contents(const Append *append);

#endif
