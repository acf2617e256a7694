/* Checks of a KV cache's description, for the attention that reads it and the append that fills
 * it. */
#ifndef CATTN_API_CACHE_H
#define CATTN_API_CACHE_H

#include "base/problem.h"

/* Whether any field from has_cache on is set: all that a plain call pays for them. */
static inline bool has_serving_options(const cattn_attention *given) {
    static const char zeros[sizeof *given - offsetof(cattn_attention, has_cache)];
    return memcmp((const char *)given + offsetof(cattn_attention, has_cache), zeros,
                  sizeof zeros) != 0;
}

/* An empty table may have no address. */
static inline bool is_paged(const cattn_attention *given) {
    return given->page_table || given->pages_per_sequence;
}

/* The dtypes and rows of valid views, of which v may be absent. The tensor that the cache meets has
 * this name and dtype. */
cattn_status cattn_check_cache_rows(const cattn_tensor *k, const cattn_tensor *v, const char *name,
                                    int32_t dtype);

/* Fails with this status and reason if either is in quantised blocks. */
cattn_status cattn_refuse_quant_blocks(cattn_status status, const cattn_tensor *k,
                                       const cattn_tensor *v, const char *reason);

/* Refuses the dtypes of a checked cache that only the host takes. */
cattn_status cattn_check_gpu_cache(const cattn_tensor *k, const cattn_tensor *v);

/* Fills in `pages`, and with a table sets keys->tokens to the rows that one line of it holds. */
cattn_status cattn_check_pages(const cattn_attention *given, const cattn_tensor *k,
                               int32_t sequences, Sequences *keys, Pages *pages);

/* Fills in the rest of those options, for a problem whose tensors and sequences are checked. */
cattn_status cattn_check_serving_options(const cattn_attention *given, Problem *problem);

#endif
