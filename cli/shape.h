/* The sizes and options of a problem, without its data, and the keys that its queries see. */
#ifndef CATTN_CLI_SHAPE_H
#define CATTN_CLI_SHAPE_H

#include "options.h"
#include "text.h"

typedef struct Shape {
    int64_t batch, queries, keys, heads, kv_heads, dim, value_dim;
    cattn_dtype dtype;
    cattn_attention options; /* only its numbers and flags */
} Shape;

/* From `begin` up to but without `end`. */
typedef struct Interval {
    int64_t begin, end;
} Interval;

static inline int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t larger(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* Reads the options that give a shape, and a command's own, which are usage.tables[1]. */
Shape parse_shape(Usage usage, char **arguments);

/* Fills in the sizes that are 0: a batch and a head, and keys, KV heads and V like Q. */
Shape complete_shape(Shape shape);

Text shape_text(const Shape *shape);

double scale_of(const Shape *shape);

/* Where a query stands among the keys, in a sequence of these lengths. */
int64_t position_of(const cattn_attention *options, int64_t query, int64_t queries, int64_t keys);

/* The keys that the query at a position sees: 0 <= begin <= end <= keys. */
Interval keys_seen(const cattn_attention *options, int64_t position, int64_t keys);

/* The arithmetic of two matrix products over `pairs` query-key pairs in each sequence and head. */
double flop_of_pairs(const Shape *shape, double pairs);

/* The bytes in Q and the output together; and in one key of K and V, over sequences and heads. */
double query_side_bytes(const Shape *shape);
double bytes_per_key(const Shape *shape);

/* The bytes in Q, K, V and the output; and in the score matrices of all sequences and heads. */
double tensor_bytes(const Shape *shape);
double score_bytes(const Shape *shape);

#endif
