/* How the reference finds sequences, rows and elements. It states the rules of sequences.h and
 * pages.h again, so that it can catch a mistake in them. */
#ifndef CATTN_REF_ACCESS_H
#define CATTN_REF_ACCESS_H

#include "base/problem.h"

static inline Span locate(const Sequences *side, int32_t sequence) {
    Span span = {.batch = sequence, .length = side->tokens};
    if (side->offsets)
        span = (Span){.start = side->offsets[sequence],
                      .length = side->offsets[sequence + 1] - side->offsets[sequence]};
    if (side->lengths)
        span.length = side->lengths[sequence];
    if (side->starts) {
        span.start += side->starts[sequence];
        span.length -= side->starts[sequence];
    }
    return span;
}

/* Where a cache keeps a sequence's row, counted from before any padding. */
static inline Slot locate_row(const Pages *pages, int32_t sequence, int32_t row) {
    if (!pages->table)
        return (Slot){sequence, row};
    return (Slot){pages->table[sequence * pages->table_stride + row / pages->size],
                  row % pages->size};
}

static inline double element(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head,
                             int64_t column) {
    const uint8_t *row = row_at(tensor, batch, token, head);
    if (tensor->dtype == CATTN_BOOL)
        return row[column * tensor->stride[DIM]];
    return load_element(row, tensor->dtype, column * tensor->stride[DIM]);
}

static inline double scale_of(const cattn_tensor *scales, int32_t sequence, int32_t block,
                              int32_t head) {
    return is_given(scales) ? element(scales, sequence, block, head, 0) : 1;
}

static inline double scale_of_cached(const cattn_tensor *scales, const Pages *pages,
                                     int32_t sequence, Slot slot, int32_t head) {
    if (!pages->has_scale_blocks)
        return scale_of(scales, sequence, 0, head);
    return scale_of(scales, slot.page, slot.row / (1 << pages->scale_block_log2), head);
}

static inline void store_row(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head,
                             const double *values, double factor) {
    void *row = row_at(tensor, batch, token, head);
    for (int32_t c = 0; c < tensor->shape[DIM]; c++)
        store_element(row, tensor->dtype, c * tensor->stride[DIM], (float)(values[c] * factor));
}

#endif
