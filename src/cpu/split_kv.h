/* Split-KV: how decoding is dealt out to threads.
 *
 * The keys of a sequence that is long for its batch are cut into splits, whose partial results are
 * then combined. The cuts follow from the lengths alone. A thread claims one split for a bundle of
 * neighbouring KV heads, and no head's arithmetic depends on its bundle. So the result does not
 * depend on the threads or the strides. */
#ifndef CATTN_CPU_SPLIT_KV_H
#define CATTN_CPU_SPLIT_KV_H

#include "cpu/tiles.h"

#include <stdatomic.h>

enum {
    /* A bundle is of heads that lie side by side, or at most a row apart, and it takes about a page
     * of them, since a core's prefetching starts anew in each run of addresses. */
    BUNDLE_BYTES = 4096,
    MOST_BUNDLE_SPAN = 2 * BUNDLE_BYTES,
    MOST_BUNDLE_HEADS = 16,

    /* A call is cut into about so many splits of one head, if each still has enough keys. Saving
     * and combining a split costs as much as about 50 keys, so beyond ENOUGH_SPLITS they first
     * grow. */
    TARGET_SPLITS = 256,
    ENOUGH_SPLITS = 64,
    LEAST_SPLIT_BLOCKS = LONG_BLOCK_KEYS / SHORT_BLOCK_KEYS,
    AMPLE_SPLIT_BLOCKS = 4 * LEAST_SPLIT_BLOCKS,

    /* Each head of each split of a cut sequence leaves a partial result. */
    MOST_PARTIALS = 2 * TARGET_SPLITS
};

typedef struct SplitKv {
    const Problem *problem;
    int32_t most_queries; /* of a sequence that is decoded */
    int32_t threads, bundle_heads;
    int64_t most_blocks; /* of SHORT_BLOCK_KEYS keys, in one split */
    int64_t claims;
    _Atomic int64_t claimed;
} SplitKv;

/* A thread's latest claim. Zero it before the first. */
typedef struct Split {
    Head head; /* the first of the bundle */
    int32_t heads;
    Range keys;
    int32_t index, count; /* among the splits of its sequence */

    /* Claims only move forward, so the search for the next one's sequence resumes here. */
    int32_t sequence, partials_before_sequence;
    int64_t claims_before_sequence;
} Split;

/* Where the index-th split of the same sequence leaves its result for a head of the bundle. */
static inline int32_t partial_of(const Split *split, int32_t member, int32_t index) {
    return split->partials_before_sequence + (split->head.kv_head + member) * split->count + index;
}

/* Bounds that follow from the shapes alone. */
int32_t cattn_most_bundle_heads(const Problem *problem);
int32_t cattn_most_partials(const Problem *problem);
int32_t cattn_most_decoding_threads(const Problem *problem, int32_t queries, int32_t threads);

/* Sets the fields from bundle_heads on, and lowers `threads` to what the actual lengths are worth.
 */
void cattn_plan_splits(SplitKv *split_kv);

/* False once every split is claimed. */
bool cattn_claim_split(SplitKv *split_kv, Split *split);

#endif
