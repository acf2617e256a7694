/* Judges a trial's gradients against sums in double, from the output and LSE that it was given. */
#ifndef CATTN_CLI_GRADIENTS_H
#define CATTN_CLI_GRADIENTS_H

#include "tally.h"

enum { GRADIENTS = 3 }; /* dq, dk and dv */

/* As is_accurate, for each gradient, with dbias and dsinks if the case has them. With `rows` of 0,
 * it takes about `work` multiplications. */
bool gradients_are_accurate(const Trial *trial, int64_t rows, double work,
                            Accuracy accuracy[GRADIENTS], Text *why);

#endif
