/* Judges the results of a trial's pass against the library's reference. */
#ifndef CATTN_CLI_ACCURACY_H
#define CATTN_CLI_ACCURACY_H

#include "tally.h"

enum { GRADIENTS = 3 }; /* dq, dk and dv */

/* Every row must be finite, and those of no sequence empty. A sample of `rows` of them must also be
 * as close to the reference as docs/cli.md says. With `rows` of 0, it takes about `work`
 * multiplications. A backward pass is judged from the output and the LSE that it was given. */
bool is_accurate(const Trial *trial, int64_t rows, double work, Accuracy accuracy[GRADIENTS],
                 Text *why);

#endif
