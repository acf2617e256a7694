/* The columns of dbias that a slice owns, while the tiles of a bias group of heads (partition.h)
 * add to it.
 *
 * They are summed in place, unless that would round a 16-bit element more than once. */
#ifndef CATTN_CPU_BIAS_SUMS_H
#define CATTN_CPU_BIAS_SUMS_H

#include "cpu/partition.h"

typedef struct BiasSums {
    float *memory;            /* for the sums, or NULL if they are in place */
    cattn_tensor owned, sums; /* [1, queries or 1, heads of the bias group or 1, owned keys or 1] */
    int32_t first_key;        /* of those */
    cattn_tensor columns;     /* the current step's, of the sums */
    Rows rows;                /* and its rows of those */
} BiasSums;

/* How many floats `memory` must hold. */
size_t cattn_count_bias_sums(const Problem *problem, int32_t owned_keys);

/* Before the first head of a bias group. The last slice also clears the columns that no key
 * reaches. */
void cattn_clear_bias_sums(BiasSums *sums, const Slice *slice);

/* Sets sums->rows, and has the products prefetch them. */
void cattn_find_bias_sums(BiasSums *sums, const Head *head, const QueryTile *tile,
                          const Step *step);

/* After the last head of the bias group. */
void cattn_store_bias_sums(const BiasSums *sums, const Kernels *kernels);

/* Fills a tensor with zeros. */
void cattn_clear_tensor(const cattn_tensor *tensor);

#endif
