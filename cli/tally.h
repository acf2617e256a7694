/* What the judges of the output and of the gradients share: which rows they look at, and how the
 * errors there add up to a verdict. */
#ifndef CATTN_CLI_TALLY_H
#define CATTN_CLI_TALLY_H

#include "estimate.h"
#include "trial.h"

/* A row of a tensor, by its indices. */
typedef struct Row {
    int64_t batch, token, head;
} Row;

Text row_text(Row row);

/* Whether some sequence uses the row of that tensor. */
bool is_used(const Trial *trial, int which, Row row);

/* Calls `visit` until it fails: for every row of a tensor, or for about `rows` of those in use,
 * with the first and the last of a sequence among them. */
typedef bool VisitRow(const Trial *trial, int which, Row row, Text *why);
typedef bool VisitSample(const Trial *trial, int64_t sequence, Row row, void *context, Text *why);
bool visit_all(const Trial *trial, int which, VisitRow *visit, Text *why);
bool visit_sample(const Trial *trial, int which, int64_t rows, VisitSample *visit, void *context,
                  Text *why);

/* How many rows of so many pairs a reference gets through in about `work` multiplications. */
int64_t rows_for_work(const Shape *shape, int64_t pairs, double work);

/* A row must be finite, and zero if no sequence uses it. */
bool is_written(const Trial *trial, int which, Row row, Text *why);

typedef struct Errors {
    double largest, squares;
    double relative; /* the largest over its element's size, less what the rule grants anyway */
} Errors;

typedef struct Tally {
    int which;
    int64_t rows;
    Errors kernel, plain, exact; /* the last is of the reference against 0 */
    double slack;                /* the largest */
    Text worst, worst_relative;
} Tally;

void tally_row(Tally *tally, const Trial *trial, Row row, const Estimate *estimates);

typedef struct Accuracy {
    int64_t rows;        /* that were compared */
    const char *measure; /* "largest", "row-by-row" or "relative L2" */
    double error, plain_error, limit;
} Accuracy;

/* Applies the limits that docs/cli.md states. */
bool is_within_limit(const Tally *tally, const Trial *trial, Accuracy *accuracy, Text *why);

#endif
