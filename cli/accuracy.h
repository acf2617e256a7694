/* Judges a trial's outputs against the library's reference in double. */
#ifndef CATTN_CLI_ACCURACY_H
#define CATTN_CLI_ACCURACY_H

#include "trial.h"

typedef struct Accuracy {
    int64_t rows;        /* that were compared; a row is one query of one head */
    const char *measure; /* "largest" or "relative L2" */
    double error, plain_error, limit;
} Accuracy;

/* How many rows the reference gets through in about `work` multiplications; at least 4. */
int64_t rows_for_work(const Trial *trial, double work);

/* Every row must be finite, and those of no sequence empty. About `rows` of them, the first and the
 * last of a sequence among them, must also be as close to the reference as docs/cli.md says. */
bool is_accurate(const Trial *trial, int64_t rows, Accuracy *accuracy, Text *why);

#endif
