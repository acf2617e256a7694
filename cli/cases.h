/* A problem with all that is needed to make its data, and the list that `cattn check` runs. */
#ifndef CATTN_CLI_CASES_H
#define CATTN_CLI_CASES_H

#include "shape.h"

typedef enum Layout {
    CONTIGUOUS,
    HEADS_FIRST,  /* [batch, heads, tokens, dim] in memory */
    SLICED,       /* part of a wider tensor, with rows still aligned */
    UNALIGNED,    /* the same, with an odd start and odd strides */
    TOKENS_LAST,  /* [batch, heads, dim, tokens] in memory, so the last stride is not 1 */
    REVERSED,     /* a negative stride between tokens */
    BROADCAST_KV, /* one K and one V for the whole batch */
} Layout;

/* Normal random numbers hide most faults; the others each draw one out. */
typedef enum Inputs {
    NORMAL,
    PEAKED,       /* a few keys take all of a row's weight */
    SINK,         /* the first key scores far above the rest */
    RISING,       /* scores rise along the row, so every tile brings a new maximum */
    OFFSET,       /* K and V lie far from 0 */
    HUGE_SCORES,  /* beyond fp16, and far beyond what exp takes */
    LARGE_VALUES, /* V is near fp16's largest, so a sum of a few is past it */
} Inputs;

typedef enum Packing { DENSE, PADDED, PACKED, PACKED_WITH_GAPS } Packing;

enum { MAX_RAGGED_BATCH = 8 };

/* How the sequences lie in Q, or in K and V. Unless it is DENSE, it overrides the shape's length.
 */
typedef struct Side {
    Packing packing;
    int32_t lengths[MAX_RAGGED_BATCH];
} Side;

typedef enum Pattern {
    NO_PATTERN,
    DOCUMENTS,   /* squares along the diagonal, so tiles are hidden, full and partial */
    KEY_PADDING, /* at both ends */
    SCATTERED,   /* half of the keys at random, and some rows without any */
    LEARNED,     /* of a bias: random numbers */
} Pattern;

enum { OVER_BATCH = 1, OVER_HEADS = 2, OVER_QUERIES = 4 };

/* A mask, a block mask or a bias, which has -infinity where a mask would be false. With a bias,
 * whose gradient is judged by rows, a case may have up to WIDEST_ROW keys. */
typedef struct Overlay {
    Pattern pattern;
    int broadcast;
} Overlay;

typedef struct Case {
    const char *name;
    Shape shape;
    Side q, k;
    Layout layout;
    Inputs inputs;
    bool fp32_out, no_lse; /* without an LSE there is no backward pass */
    bool dlse;
    Overlay mask, bias, block_mask;
    cattn_dtype bias_dtype; /* by default q's */
    bool summarized, alibi, sinks;

    /* These have no backward pass. A cache needs PADDED keys, and a merge one sequence whose
     * queries see an even number of keys. */
    int32_t page_size;  /* if not 0, K and V are appended to a cache and read from there */
    cattn_dtype blocks; /* q8_0 or q4_0 for that cache, which only a CPU takes */
    bool fp8, latent;   /* of that cache; in a latent one, V is K's first columns */
    bool merged;        /* from the two halves of the keys */
    bool quantized;     /* Q, and outside a cache K and V, go through cattn_quantize */
} Case;

/* Their shapes have no dtype, and zeros for complete_shape. */
extern const Case conformance_cases[];
extern const size_t conformance_case_count;

#endif
