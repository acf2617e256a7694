/* The contract between the loop nest and the tile kernels of one instruction set.
 *
 * Queries run along the vector lanes, so a tile's queries, scores and output are all held
 * transposed. A row's maximum, sum and rescaling then need no step across lanes, and both matrix
 * products have one form: broadcast an element of K or V, and multiply it into a row of vectors. */
#ifndef CATTN_CPU_KERNELS_KERNELS_H
#define CATTN_CPU_KERNELS_KERNELS_H

#include "base/problem.h"

enum {
    CACHE_LINE = 64,
    LINE_WORDS = CACHE_LINE / sizeof(float),
    MAX_TILE_ROWS = 64,
    MAX_TILE_VECTORS = 4,
    KEY_STEP = 2 /* ranges of keys begin and end on multiples of this */
};

/* 32 bits of an operand: one float, or two bf16 that are neighbours along the summed axis. */
typedef float Word;

/* Rows of attention that read the same keys, and their running state. The arrays have one entry a
 * row. Lanes past the last row repeat it, and are never stored. */
typedef struct QueryTile {
    _Alignas(CACHE_LINE) float row_max[MAX_TILE_ROWS]; /* of the scores so far */
    float row_sum[MAX_TILE_ROWS];                      /* of the weights so far */
    float next_max[MAX_TILE_ROWS];                     /* from `score` to `softmax` */
    float rescale[MAX_TILE_ROWS];                      /* from `softmax` to `accumulate` */
    int32_t begin[MAX_TILE_ROWS], end[MAX_TILE_ROWS];  /* visible keys; neither ever falls */
    Word *queries;                                     /* [key_words][tile_rows] */
    float *output; /* [value_dim, rounded up to a line][tile_rows], not yet divided by row_sum */
    TileKeys seen;
    int64_t first_row;
    int32_t rows, vectors;
    bool has_output; /* false until the first step */
} QueryTile;

/* One head of K or V in the caller's memory, from the start of a sequence. */
typedef struct Rows {
    const char *first;
    int64_t stride, bytes; /* in bytes: from row to row, and how much of each to prefetch */
} Rows;

/* Where the blocks come from. */
typedef struct KeySource {
    Rows keys, values;
    int32_t length;
} KeySource;

/* What will be read or written soon. The products prefetch it in passing. */
typedef struct Upcoming {
    const KeySource *source;
    Range keys;
    void *rows[MAX_TILE_ROWS]; /* of q or out */
    int32_t row_count;
    int64_t row_bytes;
} Upcoming;

/* Consecutive keys and their values, copied from the caller's layout and dtype into words. */
typedef struct KeyBlock {
    Word *keys;   /* [key][key_stride] */
    Word *values; /* [key / word_elements][value_stride] */
    int32_t key_words, key_stride, value_dim, value_stride;
    Range range;
} KeyBlock;

/* The part of a block that one tile sees. Vector v of the tile needs only the first keys[v] keys,
 * which trims a tile on the causal diagonal to a staircase. */
typedef struct Step {
    const KeyBlock *block;
    Upcoming *upcoming;
    int32_t first_key;
    int32_t keys[MAX_TILE_VECTORS];
    float *scores; /* [key][tile_rows]; then weights, in words: [key / word_elements][tile_rows] */
} Step;

typedef struct Kernels {
    const char *name;
    int32_t lanes, tile_rows, block_keys, word_elements;

    /* Fills tile->queries from the rows of q at these addresses, times `factor`. */
    void (*pack_queries)(QueryTile *tile, const Problem *problem, void *const rows[], float factor);

    /* Fills block->range. It reads nothing past the sequence's length. */
    void (*pack_block)(const KeyBlock *block, const Problem *problem, const KeySource *source);

    /* scores = K Q^T, or -infinity where hidden. */
    void (*score)(QueryTile *tile, const Step *step);

    /* weights = 2^((scores - row_max) * to_exponent), with row_max and row_sum brought up to date.
     * to_exponent is positive and finite. */
    void (*softmax)(QueryTile *tile, const Step *step, float to_exponent);

    /* output = output * rescale + V^T weights. */
    void (*accumulate)(QueryTile *tile, const Step *step);

    /* Writes output / row_sum to the rows of `out` at these addresses. */
    void (*store_output)(const QueryTile *tile, const Problem *problem, void *const rows[]);
} Kernels;

extern const Kernels cattn_portable_kernels, cattn_avx2_kernels, cattn_avx512_kernels,
    cattn_avx512_bf16_kernels;

#endif
