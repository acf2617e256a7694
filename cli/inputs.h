/* Random inputs that follow from a seed. */
#ifndef CATTN_CLI_INPUTS_H
#define CATTN_CLI_INPUTS_H

#include "trial.h"

/* From 0 up to but without `bound`. */
int64_t random_below(uint64_t *state, int64_t bound);

/* Writes the tokens of Q, K and V that a sequence uses, in host memory, and no others. */
void make_inputs(const Trial *trial);

/* Likewise dout, and dlse if the case has it. */
void make_output_gradients(const Trial *trial);

#endif
