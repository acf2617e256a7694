/* The epilogue: what the tiled forward and decoding do with a tile that has seen all its keys. */
#ifndef CATTN_CPU_RESULTS_H
#define CATTN_CPU_RESULTS_H

#include "cpu/tiles.h"

/* Adds each row's sink to its row_sum, and stores the LSE and its remainder if they are wanted. */
void cattn_finish_rows(const Head *head, Scale scale, QueryTile *tile);

/* Gives `rows`, or NULL if the problem has no out_remainder. */
const Rows *cattn_find_out_remainders(const Head *head, const QueryTile *tile, Rows *rows);

/* What the head's output is multiplied by: dropout's factor, or the scale of its values. */
float cattn_output_factor(const Head *head);

#endif
