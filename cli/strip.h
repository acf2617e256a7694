/* One row or one column of a head's scores, copied out of a trial as a small problem in fp32.
 *
 * Masks and ALiBi are folded into its bias, and dropout into its other tensors, since a row that is
 * taken out of its problem would drop other weights. */
#ifndef CATTN_CLI_STRIP_H
#define CATTN_CLI_STRIP_H

#include "modifiers.h"

typedef struct Strip {
    const Shape *shape;
    int64_t queries, keys; /* one of them is at most 1 */
    float *q, *k, *v;      /* [queries or keys][dim or value_dim] */
    float *bias;           /* [queries * keys], or NULL */
    float sink;            /* -infinity for none */
    int64_t first_key;     /* of a row, within its sequence */

    /* In a backward pass: [queries][value_dim], and [queries]. */
    float *out, *dout, *lse, *dlse;
} Strip;

/* The spot's query, with the keys that its position lets it see. */
Strip row_strip(const Trial *trial, Spot spot);

/* The spot's key, with the queries that may see it, of every head in the spot's group. */
Strip column_strip(const Trial *trial, Spot spot);

/* The sink of the spot's head, with all its queries and no keys. */
Strip sink_strip(const Trial *trial, Spot spot);

void free_strip(const Strip *strip);

#endif
