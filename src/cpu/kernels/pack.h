/* Between the caller's tensors and the kernels' layouts. Only this file knows dtypes and strides.
 */
#ifndef CATTN_CPU_KERNELS_PACK_H
#define CATTN_CPU_KERNELS_PACK_H

#include "cpu/kernels/words.h"

/* How the elements of a tensor's rows lie. It is passed by value, so stores cannot alias it. */
typedef struct RowFormat {
    int64_t stride;
    int32_t dtype, dim;
    bool whole; /* the row is known to be contiguous, and to fill its last vector of words */
} RowFormat;

#define FORMAT(tensor, dtype, whole)                                                               \
    ((RowFormat){(tensor)->stride[DIM], dtype, (int32_t)(tensor)->shape[DIM], whole})

/* Calls function(format, ...). The usual formats are constants, so their loops have no branches. */
#define WITH_FORMAT(function, tensor, ...)                                                         \
    do {                                                                                           \
        if ((tensor)->stride[DIM] != 1 || (tensor)->shape[DIM] % ((int64_t)WORD_ELEMENTS * LANES)) \
            function(FORMAT(tensor, (tensor)->dtype, false), __VA_ARGS__);                         \
        else if ((tensor)->dtype == CATTN_F32)                                                     \
            function(FORMAT(tensor, CATTN_F32, true), __VA_ARGS__);                                \
        else if ((tensor)->dtype == CATTN_BF16)                                                    \
            function(FORMAT(tensor, CATTN_BF16, true), __VA_ARGS__);                               \
        else                                                                                       \
            function(FORMAT(tensor, CATTN_F16, true), __VA_ARGS__);                                \
    } while (0)

VECTOR_INLINE bool is_one_access(RowFormat format, int32_t column) {
    return format.whole || (format.stride == 1 && column + LANES <= format.dim);
}

static Vector gather_columns(RowFormat format, const void *row, int32_t column) {
    float lanes[LANES] = {0};
    for (int32_t i = 0; i < min32(LANES, format.dim - column); i++)
        lanes[i] = load_element(row, format.dtype, (column + i) * format.stride);
    return load(lanes);
}

/* A vector of a row, from `column` on. It is zero past the row's end. */
VECTOR_INLINE Vector load_columns(RowFormat format, const void *row, int32_t column) {
    if (!is_one_access(format, column))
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
    if (!is_one_access(format, column))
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

VECTOR_INLINE void store_transposed(float *to, int64_t stride, Vector square[LANES]) {
    transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++)
        store(to + i * stride, square[i]);
}

/* The rows of one vector, on their way into or out of the transposed layout. The padding keeps
 * them in different sets of the cache. */
enum { STAGED_STRIDE = CATTN_MAX_DIM + LINE_WORDS };
typedef float Staged[LANES][STAGED_STRIDE];

VECTOR_INLINE void stage_queries(RowFormat format, Staged staged, void *const rows[], int32_t count,
                                 float factor) {
    for (int32_t i = 0; i < LANES; i++)
        pack_row(staged[i], format, rows[min32(i, count - 1)], factor);
}

static void pack_queries(QueryTile *tile, const Problem *problem, void *const rows[],
                         float factor) {
    _Alignas(CACHE_LINE) Staged staged;
    for (int32_t lane = 0; lane < tile->rows; lane += LANES) {
        WITH_FORMAT(stage_queries, &problem->q, staged, rows + lane, tile->rows - lane, factor);
        for (int64_t word = 0; word * WORD_ELEMENTS < problem->dim; word += LANES) {
            Vector square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] = load(staged[i] + word);
            store_transposed(tile->queries + word * TILE_ROWS + lane, TILE_ROWS, square);
        }
    }
}

/* A block may end one key past the sequence. That key is hidden, so any row can stand in for it. */
VECTOR_INLINE void pack_keys(RowFormat format, KeyBlock block, Rows rows, int32_t length) {
    Word *to = block.keys;
    for (int32_t key = block.range.begin; key < block.range.end; key++, to += block.key_stride)
        pack_row(to, format, rows.first + min32(key, length - 1) * rows.stride, 1);
}

/* The value past the sequence must be zero, since a weight of 0 does not hide an infinity. */
VECTOR_INLINE void pack_values(RowFormat format, KeyBlock block, Rows rows, int32_t length) {
    Word *to = block.values;
    for (int32_t key = block.range.begin; key < block.range.end; key += WORD_ELEMENTS) {
        for (int32_t column = 0; column < format.dim; column += LANES) {
            Vector x[WORD_ELEMENTS];
            UNROLL
            for (int i = 0; i < WORD_ELEMENTS; i++)
                x[i] = key + i < length
                           ? load_columns(format, rows.first + (key + i) * rows.stride, column)
                           : splat(0);
            store(to + column, words_across(x));
        }
        to += block.value_stride;
    }
}

static void pack_block(const KeyBlock *block, const Problem *problem, const KeySource *source) {
    WITH_FORMAT(pack_keys, &problem->k, *block, source->keys, source->length);
    WITH_FORMAT(pack_values, &problem->v, *block, source->values, source->length);
}

VECTOR_INLINE void store_rows(RowFormat format, void *const rows[], Staged staged, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        void *row = rows[i];
        for (int32_t column = 0; column < format.dim; column += LANES)
            store_columns(format, row, column, load(staged[i] + column));
    }
}

static void store_output(const QueryTile *tile, const Problem *problem, void *const rows[]) {
    _Alignas(CACHE_LINE) Staged staged;
    for (int32_t lane = 0; lane < tile->rows; lane += LANES) {
        int32_t count = min32(LANES, tile->rows - lane);
        /* A row that sees nothing is zero whatever its output holds: that may never have been
         * written, or be NaN from a hidden value. */
        Vector sum = load(tile->row_sum + lane), inverse = 1 / sum;
        const float *output = tile->output + lane;
        for (int64_t column = 0; column < problem->value_dim; column += LANES) {
            Vector square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] =
                    choose(sum == 0, splat(0), load(output + (column + i) * TILE_ROWS) * inverse);
            store_transposed(staged[0] + column, STAGED_STRIDE, square);
        }
        WITH_FORMAT(store_rows, &problem->out, rows + lane, staged, count);
    }
}

#endif
