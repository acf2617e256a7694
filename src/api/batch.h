/* Checks of how a call's tokens are divided into sequences, padded or packed (varlen). None reads
 * the arrays. */
#ifndef CATTN_API_BATCH_H
#define CATTN_API_BATCH_H

#include "base/problem.h"

#define ALL_INDEX_ARRAYS ((uint64_t)2 * CATTN_POSITIONS - 1)

/* Finds the width of an array's integers, and checks that it is aligned to that. */
cattn_status cattn_check_index_array(const cattn_attention *given, cattn_index_array which,
                                     const char *name, const int32_t *array, bool *is_int64);

/* Counts the sequences, and describes their queries, which are the tokens of the named tensor. */
cattn_status cattn_check_queries(const cattn_attention *given, const char *name,
                                 const cattn_tensor *tensor, int32_t *sequences,
                                 Sequences *queries);

/* Describes their keys. It leaves k's batch unchecked, since that may be a number of pages. */
cattn_status cattn_check_keys(const cattn_attention *given, const cattn_tensor *k, Sequences *keys);

/* `side_name` is "q" or "k". */
cattn_status cattn_expect_batch(const char *name, const cattn_tensor *tensor, const char *side_name,
                                const Sequences *side, int32_t sequences);

#endif
