/* Cases with FP8 queries. The host keeps the ordinary problem, by which the result is judged. Its
 * inputs are numbers that FP8 holds exactly, so the device's problem must come to the same. */
#ifndef CATTN_CLI_FP8_H
#define CATTN_CLI_FP8_H

#include "trial.h"

/* Rounds to the nearest multiples of FP8 numbers. */
void round_to_fp8(float *row, int64_t count, float scale);

/* Puts empty FP8 tensors and scales in the place of Q, and of K and V unless those are a cache. */
void add_quantized(Trial *trial);

/* Rounds those inputs on the host, and has the device quantise them. */
cattn_status fill_quantized(const Trial *trial);

#endif
