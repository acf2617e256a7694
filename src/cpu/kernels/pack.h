/* Between the caller's tensors, of any dtype and strides, and the kernels' layouts. */
#ifndef CATTN_CPU_KERNELS_PACK_H
#define CATTN_CPU_KERNELS_PACK_H

#include "base/remainders.h"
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
        if ((tensor)->stride[DIM] != 1 || (tensor)->dtype == CATTN_F8_E4M3 ||                      \
            (tensor)->shape[DIM] % ((int64_t)WORD_ELEMENTS * LANES))                               \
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

VECTOR_INLINE Vector load_elements(const void *row, int32_t dtype, int64_t column) {
    if (dtype == CATTN_F32)
        return load((const float *)row + column);
    if (dtype == CATTN_F8_E4M3)
        return load_f8((const uint8_t *)row + column);
    const uint16_t *halves = (const uint16_t *)row + column;
    return dtype == CATTN_BF16 ? load_bf16(halves) : load_f16(halves);
}

/* A vector of a row, from `column` on. It is zero past the row's end, and for a NULL row. */
VECTOR_INLINE Vector load_columns(RowFormat format, const void *row, int32_t column) {
    if (!row)
        return splat(0);
    if (!is_one_access(format, column))
        return gather_columns(format, row, column);
    return load_elements(row, format.dtype, column);
}

static void scatter_columns(RowFormat format, void *row, int32_t column, Vector x) {
    for (int32_t i = 0; i < min32(LANES, format.dim - column); i++)
        store_element(row, format.dtype, (column + i) * format.stride, x[i]);
}

VECTOR_INLINE void store_columns(RowFormat format, void *row, int32_t column, Vector x) {
    if (!is_one_access(format, column) || format.dtype == CATTN_F8_E4M3)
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
enum { STAGED_STRIDE = CATTN_MAX_CACHE_DIM + LINE_WORDS };
typedef float Staged[LANES][STAGED_STRIDE];

VECTOR_INLINE const void *row_or_null(const Rows *rows, int32_t index) {
    return index < rows->count ? rows->at[index] : NULL;
}

VECTOR_INLINE void stage_words(RowFormat format, Staged staged, const Rows *rows, int32_t first,
                               float factor) {
    for (int32_t i = 0; i < LANES; i++)
        pack_row(staged[i], format, row_or_null(rows, first + i), factor);
}

VECTOR_INLINE void stage_floats(RowFormat format, Staged staged, const Rows *rows, int32_t first,
                                int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        const void *row = row_or_null(rows, first + i);
        for (int32_t column = 0; column < format.dim; column += LANES)
            store(staged[i] + column, load_columns(format, row, column));
    }
}

VECTOR_INLINE void load_square(Vector square[LANES], Staged staged, int64_t column) {
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = load(staged[i] + column);
}

/* Of the rows from `first` on, the columns from `column` on: a vector for each column. */
VECTOR_INLINE void load_transposed(RowFormat format, Vector square[LANES], const Rows *rows,
                                   int32_t first, int32_t column) {
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = load_columns(format, row_or_null(rows, first + i), column);
    transpose(square);
}

static void pack_transposed(Word *to, const Rows *rows, float factor) {
    _Alignas(CACHE_LINE) Staged staged;
    for (int32_t lane = 0; lane < rows->count; lane += LANES) {
        WITH_FORMAT(stage_words, rows->tensor, staged, rows, lane, factor);
        for (int64_t word = 0; word * WORD_ELEMENTS < rows->tensor->shape[DIM]; word += LANES) {
            Vector square[LANES];
            load_square(square, staged, word);
            store_transposed(to + word * TILE_ROWS + lane, TILE_ROWS, square);
        }
    }
}

/* To the rows of floats that were staged from `first` on. The compiler vectorises this loop, and
 * that of the next function, for contiguous rows. */
static void add_remainders(Staged staged, const Rows *rows, int32_t first, int32_t dtype) {
    int64_t dim = rows->tensor->shape[DIM], stride = rows->tensor->stride[DIM];
    for (int32_t i = 0; i < min32(LANES, rows->count - first); i++) {
        const uint8_t *restrict from = rows->at[first + i];
        float *restrict to = staged[i];
        for (int64_t c = 0; c < dim; c++)
            to[c] = float_of_bits(
                with_remainder(bits_of_float(to[c]), from[c * stride], dtype == CATTN_F16));
    }
}

/* For `count` rows from `first` on. */
static void store_some_remainders(const Rows *rows, int32_t first, int32_t count, Panel floats,
                                  int32_t dtype) {
    int64_t dim = rows->tensor->shape[DIM], stride = rows->tensor->stride[DIM];
    for (int64_t i = 0; i < count; i++) {
        const float *restrict from = floats.words + i * floats.stride;
        uint8_t *restrict to = rows->at[first + i];
        for (int64_t c = 0; c < dim; c++)
            to[c * stride] = (uint8_t)remainder_of(bits_of_float(from[c]), dtype == CATTN_F16);
    }
}

static void store_remainders(const Rows *to, const Panel *from, int32_t dtype) {
    store_some_remainders(to, 0, to->count, *from, dtype);
}

/* For `count` rows from `first` on. */
static void stage_factors(Staged staged_a, Staged staged_b, const Rows *a, const Rows *b,
                          const Rows *remainders, int32_t first, int32_t count) {
    WITH_FORMAT(stage_floats, a->tensor, staged_a, a, first, count);
    WITH_FORMAT(stage_floats, b->tensor, staged_b, b, first, count);
    if (remainders)
        add_remainders(staged_b, remainders, first, b->tensor->dtype);
}

/* It adds column by column, as the products do. So where a row's output is one key's value, its
 * delta has the same rounding errors as that key's dP, and they cancel. */
static void dot_rows(float *dots, const Rows *a, const Rows *b, const Rows *remainders) {
    _Alignas(CACHE_LINE) Staged staged_a, staged_b;
    for (int32_t lane = 0; lane < a->count; lane += LANES) {
        stage_factors(staged_a, staged_b, a, b, remainders, lane, LANES);
        Vector sum = splat(0);
        for (int64_t column = 0; column < a->tensor->shape[DIM]; column += LANES) {
            Vector x[LANES], y[LANES];
            load_square(x, staged_a, column);
            transpose(x);
            load_square(y, staged_b, column);
            transpose(y);
            UNROLL
            for (int i = 0; i < LANES; i++)
                sum = multiply_add(x[i], y[i], sum);
        }
        store(dots + lane, sum);
    }
}

VECTOR_INLINE void copy_along(RowFormat format, Panel to, const Rows *rows) {
    for (int32_t i = 0; i < ROUND_UP(rows->count, LEVEL_KEY_STEP); i++, to.words += to.stride)
        pack_row(to.words, format, row_or_null(rows, i), 1);
}

VECTOR_INLINE void dequantize_rows(int32_t dtype, Panel to, const Rows *rows) {
    enum { VECTORS = CATTN_QUANT_BLOCK / LANES };
    int64_t dim = rows->tensor->shape[DIM];
    for (int32_t i = 0; i < ROUND_UP(rows->count, LEVEL_KEY_STEP); i++, to.words += to.stride) {
        const char *block = row_or_null(rows, i);
        if (!block) {
            memset(to.words, 0, sizeof(float) * dim);
            continue;
        }
        for (int64_t column = 0; column < dim; column += CATTN_QUANT_BLOCK) {
            Vector x[VECTORS];
            UNROLL
            for (int64_t v = 0; v < VECTORS; v++)
                x[v] = load_quants(block, dtype, v * LANES);
            UNROLL
            for (int64_t v = 0; v < VECTORS; v++)
                store(to.words + column + v * LANES, x[v]);
            block += storage_bytes(dtype, CATTN_QUANT_BLOCK);
        }
    }
}

static void pack_along(const Panel *to, const Rows *rows) {
    if (WORD_ELEMENTS == 1 && rows->tensor->dtype == CATTN_Q8_0)
        dequantize_rows(CATTN_Q8_0, *to, rows);
    else if (WORD_ELEMENTS == 1 && rows->tensor->dtype == CATTN_Q4_0)
        dequantize_rows(CATTN_Q4_0, *to, rows);
    else
        WITH_FORMAT(copy_along, rows->tensor, *to, rows);
}

VECTOR_INLINE void copy_across(RowFormat format, Panel to, const Rows *rows) {
    for (int32_t first = 0; first < ROUND_UP(rows->count, LEVEL_KEY_STEP); first += WORD_ELEMENTS) {
        const void *from[WORD_ELEMENTS];
        UNROLL
        for (int i = 0; i < WORD_ELEMENTS; i++)
            from[i] = row_or_null(rows, first + i);
        for (int32_t column = 0; column < format.dim; column += LANES) {
            Vector x[WORD_ELEMENTS];
            UNROLL
            for (int i = 0; i < WORD_ELEMENTS; i++)
                x[i] = load_columns(format, from[i], column);
            store(to.words + column, words_across(x));
        }
        to.words += to.stride;
    }
}

static void pack_across(const Panel *to, const Rows *rows) {
    if (WORD_ELEMENTS == 1) /* the two layouts are then the same */
        pack_along(to, rows);
    else
        WITH_FORMAT(copy_across, rows->tensor, *to, rows);
}

VECTOR_INLINE void store_rows(RowFormat format, void *const rows[], int32_t count,
                              const float *from, int64_t stride, float factor) {
    for (int32_t i = 0; i < count; i++, from += stride) {
        void *row = rows[i];
        for (int32_t column = 0; column < format.dim; column += LANES)
            store_columns(format, row, column, load(from + column) * factor);
    }
}

static void store_panel(const Rows *to, const Panel *from, float factor) {
    WITH_FORMAT(store_rows, to->tensor, to->at, to->count, from->words, from->stride, factor);
}

static void store_output(const Rows *to, const Rows *remainders, const QueryTile *tile,
                         float factor) {
    _Alignas(CACHE_LINE) Staged staged;
    for (int32_t lane = 0; lane < to->count; lane += LANES) {
        /* A row that sees nothing is zero whatever its output holds: that may never have been
         * written, or be NaN from a hidden value. Adding 0 takes the sign off a zero, which the
         * hidden keys of a step would otherwise decide. */
        Vector sum = load(tile->row_sum + lane), ratio = factor / sum;
        const float *output = tile->output + lane;
        for (int64_t column = 0; column < to->tensor->shape[DIM]; column += LANES) {
            Vector square[LANES];
            UNROLL
            for (int i = 0; i < LANES; i++)
                square[i] =
                    choose(sum == 0, splat(0),
                           multiply_add(load(output + (column + i) * TILE_ROWS), ratio, splat(0)));
            store_transposed(staged[0] + column, STAGED_STRIDE, square);
        }
        int32_t count = min32(LANES, to->count - lane);
        WITH_FORMAT(store_rows, to->tensor, to->at + lane, count, staged[0], STAGED_STRIDE, 1);
        if (remainders)
            store_some_remainders(remainders, lane, count,
                                  (Panel){staged[0], .stride = STAGED_STRIDE}, to->tensor->dtype);
    }
}

VECTOR_INLINE void add_columns(RowFormat format, void *row, int32_t column, Vector x) {
    if (!format.whole && format.stride == 0) {
        for (int i = 1; i < LANES; i++)
            x[0] += x[i];
        format.dim = column + 1;
    }
    store_columns(format, row, column, load_columns(format, row, column) + x);
}

/* Neighbouring rows with one address are added up first, which keeps the running sum short. */
VECTOR_INLINE void add_vector(RowFormat format, const Rows *to, int32_t lane, const float *from,
                              int32_t columns) {
    for (int32_t column = 0; column < columns; column += LANES) {
        Vector square[LANES], sum = splat(0);
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = column + i < columns ? load(from + (column + i) * TILE_ROWS) : splat(0);
        transpose(square);
        UNROLL
        for (int i = 0; i < LANES; i++) {
            const void *row = row_or_null(to, lane + i);
            sum += square[i];
            if (i < LANES - 1 && row == row_or_null(to, lane + i + 1))
                continue;
            if (row)
                add_columns(format, to->at[lane + i], column, sum);
            sum = splat(0);
        }
    }
}

static void add_transposed(const Rows *to, const float *from, const Step *step) {
    for (int32_t lane = 0; lane < to->count; lane += LANES)
        WITH_FORMAT(add_vector, to->tensor, to, lane, from + lane,
                    min32(step->keys[lane / LANES], (int32_t)to->tensor->shape[DIM]));
}

#endif
