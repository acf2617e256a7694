/* The epilogue: what the tiled forward and decoding do with a tile that has seen all its keys. */
#ifndef CATTN_CPU_RESULTS_H
#define CATTN_CPU_RESULTS_H

#include "cpu/tiles.h"

/* Adds each row's sink to its row_sum, and stores the LSE if that is wanted. */
void cattn_finish_rows(const Head *head, Scale scale, QueryTile *tile);

/* What the head's output is multiplied by: dropout's factor, or the scale of its values. */
float cattn_output_factor(const Head *head);

#endif
