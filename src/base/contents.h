/* Checks of what a call's arrays hold. The arrays and the scales must be in host memory, so a GPU
 * back end passes copies. No other tensor is read. */
#ifndef CATTN_BASE_CONTENTS_H
#define CATTN_BASE_CONTENTS_H

#include "base/problem.h"

/* The offsets, lengths and starts of one side, whose name is "q" or "k". */
cattn_status cattn_check_sequences(const char *name, const Sequences *side, int32_t count);

/* The offsets, lengths and starts, the scales, and the numbers of the pages that hold a row which
 * some query sees, whatever a tree mask says. */
cattn_status cattn_check_contents(const Problem *problem);

/* The sequences of the new tokens, the scales, and every token's row and position. No two tokens
 * may go to one row. */
cattn_status cattn_check_append_contents(const Append *append);

#endif
