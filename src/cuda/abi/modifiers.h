/* How kernels are told of masks, biases and the other modifiers of scores and weights. */
#ifndef CATTN_CUDA_ABI_MODIFIERS_H
#define CATTN_CUDA_ABI_MODIFIERS_H

#include "base/cells.h"
#include "base/dropout.h"
#include "cuda/abi/layout.h"

/* The features of a kernel variant. The last two take every modifier, but only the last has room
 * for the copy engine to bring a bias. Macros, so that a kernel can test its -DFEATURES. */
#define PLAIN 0
#define MODIFIED 1
#define BIASED 2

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
    bool has_cells;
    bool bias_is_mapped; /* for the copy engine */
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
