/* Judges a trial's outputs against the library's reference in double. */
#ifndef CATTN_CLI_ACCURACY_H
#define CATTN_CLI_ACCURACY_H

#include "tally.h"

/* Every row must be finite, and those of no sequence empty. A sample of `rows` of them must also be
 * as close to the reference as docs/cli.md says. With `rows` of 0, it takes about `work`
 * multiplications. */
bool is_accurate(const Trial *trial, int64_t rows, double work, Accuracy *accuracy, Text *why);

#endif
