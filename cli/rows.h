/* The rows of a strided tensor in host memory, as floats. */
#ifndef CATTN_CLI_ROWS_H
#define CATTN_CLI_ROWS_H

#include <cattn.h>

enum { BATCH, TOKEN, HEAD, DIM, AXES };
enum { WIDEST_ROW = CATTN_MAX_CACHE_DIM };

/* A contiguous fp32 tensor of the same shape, whose data the caller frees. */
cattn_tensor allocated_like(cattn_tensor tensor);

/* How many of a row's elements lie side by side. */
int64_t run_length(const cattn_tensor *tensor);

/* The address of tensor[batch, token, head, 0]. */
char *row_address(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head);

void load_row(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head, float *row);
void store_row(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head,
               const float *row);

#endif
