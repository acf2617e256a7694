/* How kernels are told of masks, biases and the other modifiers of scores and weights. */
#ifndef CATTN_CUDA_ABI_MODIFIERS_H
#define CATTN_CUDA_ABI_MODIFIERS_H

#include "base/cells.h"
#include "base/dropout.h"
#include "cuda/abi/layout.h"

/* What a problem has. */
enum {
    HAS_CELLS = 1, /* a mask, a block mask or a bias */
    HAS_BIAS = 2,
    HAS_SOFTCAP = 4,
    HAS_ALIBI = 8,
    HAS_DROPOUT = 16,
    HAS_MAPPED_BIAS = 32, /* which the copy engine can bring */
    HAS_PAGES = 64,
    /* An FP8 cache under wider queries, a tree mask, pages too odd for the copy engine; invariance
     */
    NEEDS_SERVING = 128,
    HAS_FP8 = 256 /* queries; unlike the other features, this one serves nothing without it */
};

/* The features of a kernel variant: those of the above that it provides for. Each one costs time
 * and registers even when it is not used. Macros, so that a kernel can test its -DFEATURES. */
#define PLAIN 0
#define MASKED 1
#define MODIFIED 31
#define BIASED 63
#define PAGED 64
#define CACHED 223 /* what MODIFIED means in the forward kernels for sm80 */
#define FP8 256
#define FP8_PAGED 320
#define APART_FROM_FP8(features) ((features) & ~FP8)

/* A tensor over the scores, [sequence, query, head, key], in fp32 or in the kernel's DTYPE. */
typedef struct Numbers {
    View view; /* its data is NULL if there is no such tensor */
    bool is_fp32;
} Numbers;

/* After the kinds of its cells, a mask's summary has the mask itself, with a bit to an element:
 * [cell][whether the rows are keys][32 columns][64 rows]. So partial cells cost a kernel a few
 * loads, whatever the mask's strides. Past the mask's edges, its last row and column repeat. */
#define CELL_WORDS (2 * SUMMARY_CELL / 32 * SUMMARY_CELL)
#define KINDS_BYTES(cells) ROUND_UP(cells, 16)

typedef struct Modifiers {
    Cells cells[SOURCES];
    const uint32_t *mask_bits;
    Numbers bias, alibi;
    Dropout dropout;
    float softcap; /* or 0 */
    float scale;   /* over the softcap, if there is one */
    uint32_t has;
} Modifiers;

#define SUMMARIZE_THREADS 256

typedef struct SummarizeParams {
    View tensor;
    uint8_t *kinds;
    uint32_t *bits; /* of a mask; NULL for a bias */
    Extent cells;   /* with the columns of cells as its dim */
    int32_t queries, keys;
    int32_t element_bytes;
    uint32_t minus_infinity, magnitude; /* bits of a bias, repeated to fill a word */
    bool has_aligned_rows;              /* contiguous, and each on a multiple of 16 bytes */
} SummarizeParams;

#endif
