/* How decoding is dealt out to threads.
 *
 * A sequence with a large share of the batch's keys is cut into pieces, whose results are merged.
 * The cuts follow from the lengths alone. A thread claims one piece for a bundle of neighbouring KV
 * heads, and no head's arithmetic depends on its bundle. So the result does not depend on the
 * threads or the strides. */
#ifndef CATTN_CPU_PIECES_H
#define CATTN_CPU_PIECES_H

#include "cpu/tiles.h"

#include <stdatomic.h>

enum {
    /* A bundle is of heads that lie side by side, or at most a row apart, and it takes about a page
     * of them, since a core's prefetching starts anew in each run of addresses. */
    BUNDLE_BYTES = 4096,
    MOST_BUNDLE_SPAN = 2 * BUNDLE_BYTES,
    MOST_BUNDLE_HEADS = 16,

    /* The work is cut into about so many shares, if each still has enough keys. */
    SHARES = 256,
    LEAST_PIECE_BLOCKS = LONG_BLOCK_KEYS / SHORT_BLOCK_KEYS,

    /* Each head of each piece of a cut sequence leaves a partial result. */
    MOST_PARTIALS = 2 * SHARES
};

typedef struct Pieces {
    const Problem *problem;
    int32_t most_queries; /* of a sequence that is decoded */
    int32_t threads, bundle_heads;
    int64_t most_blocks; /* short ones, in a piece */
    int64_t claims;
    _Atomic int64_t claimed;
} Pieces;

/* A thread's latest claim. Zero it before the first. */
typedef struct Piece {
    Head head; /* the first of the bundle */
    int32_t heads;
    Range keys;
    int32_t index, count; /* among the pieces of its sequence */

    /* Claims only move forward, so the search for the next one's sequence resumes here. */
    int32_t sequence, partials_before_sequence;
    int64_t claims_before_sequence;
} Piece;

/* Where the index-th piece of the same sequence leaves its result for a head of the bundle. */
static inline int32_t partial_of(const Piece *piece, int32_t member, int32_t index) {
    return piece->partials_before_sequence + (piece->head.kv_head + member) * piece->count + index;
}

/* Bounds that follow from the shapes alone. */
int32_t cattn_most_bundle_heads(const Problem *problem);
int32_t cattn_most_partials(const Problem *problem);
int32_t cattn_most_decoding_threads(const Problem *problem, int32_t queries, int32_t threads);

/* Sets the fields from bundle_heads on, and lowers `threads` to what the actual lengths are worth.
 */
void cattn_cut_pieces(Pieces *pieces);

/* False once every piece is claimed. */
bool cattn_claim_piece(Pieces *pieces, Piece *piece);

#endif
