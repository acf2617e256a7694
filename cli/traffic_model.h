/* A model of the bytes that attention moves to and from slow memory. Pure functions; counts are
 * doubles, which are exact up to 2^53 and do not overflow beyond. */
#ifndef CATTN_CLI_TRAFFIC_MODEL_H
#define CATTN_CLI_TRAFFIC_MODEL_H

#include "shape.h"

/* The score matrix is written by the first product, read by the softmax and read again by the
 * second product. That is generous: a softmax in a kernel of its own also writes it. */
enum { SCORE_PASSES = 3 };

typedef struct Traffic {
    double once;         /* bytes: Q, K and V read once, and the output written once */
    double intermediate; /* bytes of what is computed on the way */
    double rereads;      /* bytes of K and V beyond the first reading */
    double flop;         /* of the two products, over every score that is computed */
} Traffic;

/* Computes every score, whatever the mask, and stores it in the inputs' dtype. */
Traffic standard_traffic(const Shape *shape);

/* What the tiles of one head of one sequence do. */
typedef struct TileCount {
    double tiles;     /* of scores */
    double scores;    /* in those tiles */
    double keys_read; /* by all tiles together */
    double keys_used; /* distinct ones among them */
} TileCount;

/* Each tile of queries steps from the first key that any of them sees to the last, in whole tiles
 * of keys. Only the sequence's end cuts a tile short. */
TileCount count_tiles(const Shape *shape, int64_t tile_queries, int64_t tile_keys);

/* Scores stay on the chip. All that is left of the softmax is one fp32 LSE for a query and head. */
Traffic tiled_traffic(const Shape *shape, const TileCount *count);

typedef struct Machine {
    double bytes_per_second, flop_per_second;
} Machine;

/* A roofline: memory and arithmetic overlap, so the slower of the two sets the time. */
typedef struct Bound {
    double flop_per_byte, seconds;
    bool by_memory;
} Bound;

double total_bytes(const Traffic *traffic);
Bound bound_of(const Traffic *traffic, Machine machine);

#endif
