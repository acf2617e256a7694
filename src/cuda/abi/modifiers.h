/* How kernels are told of masks, biases and the other modifiers of scores and weights. */
#ifndef CATTN_CUDA_ABI_MODIFIERS_H
#define CATTN_CUDA_ABI_MODIFIERS_H

#include "base/cells.h"
#include "base/dropout.h"
#include "cuda/abi/features.h"
#include "cuda/abi/layout.h"

/* After the kinds of its cells, a mask's summary has the mask itself, with a bit to an element:
 * [cell][whether the rows are keys][32 columns][64 rows]. So partial cells cost a kernel a few
 * loads, whatever the mask's strides. Past the mask's edges, its last row and column repeat. */
#define CELL_WORDS (2 * SUMMARY_CELL / 32 * SUMMARY_CELL)
#define KINDS_BYTES(cells) ROUND_UP(cells, 16)

typedef struct Modifiers {
    Cells cells[SOURCES];
    const uint32_t *mask_bits;
    View mask;         /* for the kernels that take no summary */
    View tree;         /* [sequence, query, 1, draft] */
    int32_t tree_size; /* or 0 */
    Elements bias, alibi;
    Dropout dropout;
    float softcap; /* or 0 */
    float scale;   /* over the softcap, if there is one */
    uint32_t has;
} Modifiers;

/* What the forward pass needs to finish a row. The data of any may be NULL. */
typedef struct Epilogue {
    Elements sinks;
    View lse, lse_remainder, row_max;
    View out_remainder; /* with whole, aligned pieces */
} Epilogue;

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
