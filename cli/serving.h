/* Cases with a KV cache or a merge. The host keeps the ordinary problem, by which the result is
 * judged, and the device gets one that must come to the same. */
#ifndef CATTN_CLI_SERVING_H
#define CATTN_CLI_SERVING_H

#include "trial.h"

/* Puts an empty cache in shuffled pages in the place of K and V, which become the new tokens. */
void add_cache(Trial *trial);

/* Appends all the tokens. For FP8, it then rounds the host's K and V as the append should have. */
cattn_status fill_cache(const Trial *trial);

/* Makes the two halves of one sequence's keys a batch, whose results merge_halves combines. */
void split_keys(Trial *trial);
cattn_status merge_halves(const Trial *trial);

#endif
