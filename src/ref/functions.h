/* A user's function at one pair of a query and a key, node by node. */
#ifndef CATTN_REF_FUNCTIONS_H
#define CATTN_REF_FUNCTIONS_H

#include "base/program.h"

/* The value of every node. A double holds any int exactly. */
typedef struct Evaluation {
    double of[MOST_NODES];
} Evaluation;

/* `arguments` are the score, the batch, the head, the query and the key. Returns the result. */
double cattn_reference_evaluate(const Program *program, const double arguments[5],
                                Evaluation *values);

#endif
