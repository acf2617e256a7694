/* For passes that take each token of a tensor once, and its rows one at a time, as floats. */
#ifndef CATTN_CPU_TOKENS_H
#define CATTN_CPU_TOKENS_H

#include "cpu/kernels/kernels.h"

typedef void TokenTask(const void *argument, int32_t batch, int32_t token);

/* Calls `task` for each token of `tensor`, on as many threads as so many elements a token are
 * worth.
 */
void cattn_for_each_token(const cattn_tensor *tensor, int64_t elements, TokenTask *task,
                          const void *argument, const cattn_where *where);

/* pack_along writes a whole step of rows. */
typedef struct FloatRow {
    _Alignas(CACHE_LINE) float columns[KEY_STEP * CATTN_MAX_CACHE_DIM];
} FloatRow;

/* `row` lies in `tensor`. The kernels are float_kernels. */
void cattn_read_row(const Kernels *kernels, FloatRow *to, const cattn_tensor *tensor, void *row);
void cattn_write_row(const Kernels *kernels, const cattn_tensor *tensor, void *row, FloatRow *from);

#endif
