/* Between the caller's tensors and the kernels' layouts. Only this file knows dtypes and strides.
 */
#ifndef CATTN_CPU_KERNELS_PACK_H
#define CATTN_CPU_KERNELS_PACK_H

#include "cpu/kernels/words.h"

#include <math.h>

/* How the elements of a tensor's rows lie. It is passed by value, so stores cannot alias it. */
typedef struct RowFormat {
    int64_t stride;
    int32_t dtype, dim;
} RowFormat;

VECTOR_INLINE RowFormat format_of(const cattn_tensor *tensor) {
    return (RowFormat){tensor->stride[DIM], tensor->dtype, (int32_t)tensor->shape[DIM]};
}

static Vector gather_columns(RowFormat format, const void *row, int32_t column) {
    float lanes[LANES] = {0};
    for (int32_t i = 0; row && i < min32(LANES, format.dim - column); i++)
        lanes[i] = load_element(row, format.dtype, (column + i) * format.stride);
    return load(lanes);
}

/* A vector of a row, from `column` on. It is zero past the row's end, and if the row is NULL. */
VECTOR_INLINE Vector load_columns(RowFormat format, const void *row, int32_t column) {
    if (__builtin_expect(!row || format.stride != 1 || column + LANES > format.dim, 0))
        return gather_columns(format, row, column);
    if (format.dtype == CATTN_F32)
        return load((const float *)row + column);
    const uint16_t *halves = (const uint16_t *)row + column;
    return format.dtype == CATTN_BF16 ? load_bf16(halves) : load_f16(halves);
}

static void scatter_columns(RowFormat format, void *row, int32_t column, Vector x) {
    for (int32_t i = 0; i < min32(LANES, format.dim - column); i++)
        store_element(row, format.dtype, (column + i) * format.stride, x[i]);
}

VECTOR_INLINE void store_columns(RowFormat format, void *row, int32_t column, Vector x) {
    if (__builtin_expect(format.stride != 1 || column + LANES > format.dim, 0))
        scatter_columns(format, row, column, x);
    else if (format.dtype == CATTN_F32)
        store((float *)row + column, x);
    else if (format.dtype == CATTN_BF16)
        store_bf16((uint16_t *)row + column, x);
    else
        store_f16((uint16_t *)row + column, x);
}

/* A row times `factor` as words, with zeros up to a whole vector. */
VECTOR_INLINE void pack_row(Word *to, RowFormat format, const void *row, float factor) {
    for (int32_t column = 0; column < format.dim; column += WORD_ELEMENTS * LANES, to += LANES) {
        Vector x[WORD_ELEMENTS];
        UNROLL
        for (int i = 0; i < WORD_ELEMENTS; i++)
            x[i] = load_columns(format, row, column + i * LANES) * factor;
        store(to, words_along(x));
    }
}

VECTOR_INLINE void transpose_square(float *to, int64_t to_stride, const float *from,
                                    int64_t from_stride) {
    Vector square[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = load(from + i * from_stride);
    transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++)
        store(to + i * to_stride, square[i]);
}

static void start_tile(QueryTile *tile, const Problem *problem, void *const rows[], float factor) {
    RowFormat format = format_of(&problem->q);
    int64_t words = ROUND_UP(CEIL_DIV(format.dim, WORD_ELEMENTS), LANES);
    int64_t columns = ROUND_UP(problem->value_dim, LANES);
    _Alignas(CACHE_LINE) Word staged[LANES * CATTN_MAX_DIM];
    for (int32_t lane = 0; lane < tile->rows; lane += LANES) {
        int32_t count = min32(LANES, tile->rows - lane);
        for (int32_t i = 0; i < count; i++)
            pack_row(staged + i * words, format, rows[lane + i], factor);
        memset(staged + count * words, 0, (size_t)((LANES - count) * words) * sizeof(Word));
        for (int64_t word = 0; word < words; word += LANES)
            transpose_square(tile->queries + word * TILE_ROWS + lane, TILE_ROWS, staged + word,
                             words);
        store(tile->row_max + lane, splat(-INFINITY));
        store(tile->row_sum + lane, splat(0));
        for (int64_t column = 0; column < columns; column++)
            store(tile->output + column * TILE_ROWS + lane, splat(0));
    }
}

static void pack_block(const KeyBlock *block, const Problem *problem, Span keys, int32_t kv_head) {
    RowFormat key_format = format_of(&problem->k), value_format = format_of(&problem->v);
    Word *packed_key = block->keys, *packed_values = block->values;
    for (int32_t first = block->range.begin; first < block->range.end; first += WORD_ELEMENTS) {
        const void *values[WORD_ELEMENTS];
        UNROLL
        for (int i = 0; i < WORD_ELEMENTS; i++, packed_key += block->key_stride) {
            bool exists = first + i < keys.length;
            int32_t token = keys.start + first + i;
            const void *key = exists ? row_at(&problem->k, keys.batch, token, kv_head) : NULL;
            values[i] = exists ? row_at(&problem->v, keys.batch, token, kv_head) : NULL;
            pack_row(packed_key, key_format, key, 1);
        }
        for (int32_t column = 0; column < value_format.dim; column += LANES) {
            Vector x[WORD_ELEMENTS];
            UNROLL
            for (int i = 0; i < WORD_ELEMENTS; i++)
                x[i] = load_columns(value_format, values[i], column);
            store(packed_values + column, words_across(x));
        }
        packed_values += block->value_stride;
    }
}

static void finish_tile(const QueryTile *tile, const Problem *problem, void *const rows[]) {
    RowFormat format = format_of(&problem->out);
    int64_t columns = ROUND_UP(format.dim, LANES);
    _Alignas(CACHE_LINE) float staged[LANES * CATTN_MAX_DIM];
    for (int32_t lane = 0; lane < tile->rows; lane += LANES) {
        for (int64_t column = 0; column < columns; column += LANES)
            transpose_square(staged + column, columns, tile->output + column * TILE_ROWS + lane,
                             TILE_ROWS);
        for (int32_t i = 0; i < min32(LANES, tile->rows - lane); i++) {
            /* A row that sees nothing is zero even if a hidden value has made its output NaN. */
            float sum = tile->row_sum[lane + i], inverse = 1 / sum;
            for (int32_t column = 0; column < format.dim; column += LANES)
                store_columns(format, rows[lane + i], column,
                              sum == 0 ? splat(0) : load(staged + i * columns + column) * inverse);
        }
    }
}

#endif
