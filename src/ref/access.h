/* How the reference finds sequences, rows and elements. It states the rules of sequences.h and
 * pages.h again, so that it can catch a mistake in them. */
#ifndef CATTN_REF_ACCESS_H
#define CATTN_REF_ACCESS_H

#include "base/problem.h"
#include "base/quant_blocks.h"

static inline int64_t entry(const int32_t *array, bool is_int64, int64_t i) {
    return is_int64 ? ((const int64_t *)array)[i] : array[i];
}

static inline int32_t length_of(const Sequences *side, int32_t sequence, int32_t owned) {
    return side->lengths ? (int32_t)entry(side->lengths, side->int64_lengths, sequence) : owned;
}

static inline int32_t padding_of(const Sequences *side, int32_t sequence) {
    return side->starts ? (int32_t)entry(side->starts, side->int64_starts, sequence) : 0;
}

static inline Span locate(const Sequences *side, int32_t sequence) {
    Span span = {.batch = sequence, .length = side->tokens};
    if (side->offsets) {
        span = (Span){.start = (int32_t)entry(side->offsets, side->int64_offsets, sequence)};
        span.length = (int32_t)entry(side->offsets, side->int64_offsets, sequence + 1) - span.start;
    }
    span.start += padding_of(side, sequence);
    span.length = length_of(side, sequence, span.length) - padding_of(side, sequence);
    return span;
}

/* Where a cache keeps a sequence's row, counted from before any padding. */
static inline Slot locate_row(const Pages *pages, int32_t sequence, int32_t row) {
    if (!pages->table)
        return (Slot){sequence, row};
    int64_t place = sequence * pages->table_stride + row / pages->size;
    return (Slot){(int32_t)entry(pages->table, pages->int64_table, place), row % pages->size};
}

static inline double element(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head,
                             int64_t column) {
    const uint8_t *row = row_at(tensor, batch, token, head);
    if (tensor->dtype == CATTN_BOOL || tensor->dtype == CATTN_U8)
        return row[column * tensor->stride[DIM]];
    if (has_quant_blocks(tensor->dtype))
        return load_quantized(row, tensor->dtype, column);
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
