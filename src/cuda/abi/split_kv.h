/* Split-KV: where tiles are too few to fill the chip, several thread blocks each take a part of a
 * tile's keys. They leave partial results, which helpers/combine.cu merges. */
#ifndef CATTN_CUDA_ABI_SPLIT_KV_H
#define CATTN_CUDA_ABI_SPLIT_KV_H

#include "cuda/abi/modifiers.h"

/* The queries of some tokens, in some heads of one GQA group. Row r is
 * q[batch, token + r / heads_in_tile, head + r % heads_in_tile], if that is among the first
 * `tokens` and `heads`. */
typedef struct PackedTile {
    int32_t batch, token, tokens, head, heads;
} PackedTile;

/* What a partial is of. */
typedef struct __attribute__((aligned(16))) Heading {
    PackedTile tile;
    int32_t index, count; /* among that tile's partials; a count of 0 means that there is none */
    float value_scale;
} Heading;

/* A partial's row begins with a score and a weight, repeated to fill a sector of memory. Its LSE is
 * score + ln(weight), but as one float that could lose the weight. */
#define PREFACE 8

typedef struct Partials {
    Heading *headings; /* [partial]; NULL if nothing is split */
    float *rows;       /* [partial][rows_in_tile][PREFACE + dim] */
    int32_t heads_in_tile, rows_in_tile;
    int32_t dim; /* a power of two */
} Partials;

/* Partials lie in slots. A forward kernel has a slot for each. A decode kernel has one for each
 * thread block, with room for two: one that the block goes on with, and one that it begins. */
enum { CONTINUED, BEGUN };

#define COMBINE_THREADS 128

typedef struct CombineParams {
    Elements out;
    Epilogue epilogue;
    Partials partials;
    int32_t padded_dim;
    int32_t slots, partials_in_slot;
    int32_t team;           /* the slots from one of a tile's partials to the next */
    int32_t combiners_log2; /* the warps for each slot */
} CombineParams;

/* Tiles are split into about as many pieces as fill the chip once, twice, or up to this often. */
#define MOST_WAVES 3
#define FEWEST_BLOCKS 2 /* of columns, in a piece */

/* The least that a kernel's splits may be, in a piece and in all. */
typedef struct SplitLimits {
    int32_t fewest_blocks, fewest_waves;
} SplitLimits;

/* For a tile of so many `blocks`, among `all_blocks` that are to make so many `pieces`. It rounds
 * down, so the tiles that are split never make more than those. */
INLINE int32_t count_splits(SplitLimits limits, int32_t blocks, double all_blocks, int32_t pieces) {
    int32_t splits = blocks > 0 ? (int32_t)((double)blocks * pieces / all_blocks) : 1;
    return max32(min32(splits, CEIL_DIV(blocks, limits.fewest_blocks)), 1);
}

#endif
