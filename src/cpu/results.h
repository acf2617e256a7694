/* The epilogue: what the tiled forward and decoding do with a tile that has seen all its keys. */
#ifndef CATTN_CPU_RESULTS_H
#define CATTN_CPU_RESULTS_H

#include "cpu/tiles.h"

#include <math.h>

static inline float element_of_head(const cattn_tensor *tensor, int32_t head) {
    return load_element(row_at(tensor, 0, 0, head), tensor->dtype, 0);
}

static inline float sink_of(const Problem *problem, int32_t head) {
    return element_of_head(&problem->sinks, head);
}

/* Against row i's row_max, as its row_sum is. */
static inline float weight_of_sink(Scale scale, const QueryTile *tile, int32_t i, float sink) {
    return expf((float)(sink - tile->row_max[i] * scale.in_softmax));
}

/* To an fp32 tensor like the LSE. */
void cattn_store_per_row(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                         const float values[]);

/* If it is wanted, from `maxima` that have no headroom. The sinks must not have been added. */
void cattn_store_row_max(const Head *head, Scale scale, const QueryTile *tile,
                         const float maxima[]);

/* Adds each row's sink to its row_sum, and stores the LSE and its remainder if
 * they are wanted. */
void cattn_finish_rows(const Head *head, Scale scale, QueryTile *tile);

/* Gives `rows`, or NULL if the problem has no out_remainder. */
const Rows *cattn_find_out_remainders(const Head *head, const QueryTile *tile, Rows *rows);

/* What the head's output is multiplied by: dropout's factor, or the scale of its values. */
float cattn_output_factor(const Head *head);

#endif
