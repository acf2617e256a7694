/* The products of a tile with few rows, which read the keys and values where they lie.
 *
 * Here the head dimension runs along the lanes, so the tile's queries and output are not
 * transposed. Its scores are, as in any step, and the same modifiers and softmax serve them. */
#ifndef CATTN_CPU_KERNELS_IN_PLACE_H
#define CATTN_CPU_KERNELS_IN_PLACE_H

#include "cpu/kernels/pack.h"

#include <math.h>

/* A patch is 1, 2 or 4 of the tile's rows, by so many keys or vectors of a value. */
enum { MOST_BREADTH = IN_PLACE_KEYS };
#define BREADTH(rows) ((rows)*MOST_BREADTH <= 6 * TILE_VECTORS ? MOST_BREADTH : 2)

/* Covers the tile with calls of function(rows, dtype, first row, ...), with both as constants.
 * Three rows are taken as four. */
#define DOWN_TILE(function, dtype, tile, ...)                                                      \
    for (int64_t row_ = 0; row_ < (tile)->rows; row_ += IN_PLACE_ROWS) {                           \
        if ((tile)->rows - row_ > 2)                                                               \
            function(IN_PLACE_ROWS, dtype, row_, tile, __VA_ARGS__);                               \
        else if ((tile)->rows - row_ == 2)                                                         \
            function(2, dtype, row_, tile, __VA_ARGS__);                                           \
        else                                                                                       \
            function(1, dtype, row_, tile, __VA_ARGS__);                                           \
    }

#define FOR_EACH_BAND_OF_ROWS(function, dtype, ...)                                                \
    do {                                                                                           \
        if ((dtype) == CATTN_F32)                                                                  \
            DOWN_TILE(function, CATTN_F32, __VA_ARGS__)                                            \
        else if ((dtype) == CATTN_BF16)                                                            \
            DOWN_TILE(function, CATTN_BF16, __VA_ARGS__)                                           \
        else if ((dtype) == CATTN_F16)                                                             \
            DOWN_TILE(function, CATTN_F16, __VA_ARGS__)                                            \
        else                                                                                       \
            DOWN_TILE(function, CATTN_F8_E4M3, __VA_ARGS__)                                        \
    } while (0)

/* A product asks for as many rows as it reads, evenly: it passes over the keys so many times, and
 * asks for one row at every so-manyth key. */
typedef struct Pace {
    Ahead *ahead;
    int32_t passes, wait;
} Pace;

VECTOR_INLINE void keep_pace(Pace *pace) {
    if (--pace->wait > 0)
        return;
    pace->wait = pace->passes;
    Ahead *ahead = pace->ahead;
    if (ahead->row == ahead->rows.count)
        return;
    const char *row = ahead->rows.at[ahead->row];
    if (row)
        for (int64_t offset = 0; offset < ahead->row_bytes; offset += CACHE_LINE)
            __builtin_prefetch(row + ahead->head * ahead->head_bytes + offset);
    if (++ahead->head == ahead->heads) {
        ahead->head = 0;
        ahead->row++;
    }
}

/* ---- K Q^T ----------------------------------------------------------------------------------- */

VECTOR_INLINE void score_rows(int rows, int32_t dtype, int64_t row, const QueryTile *tile,
                              const Step *step, const Rows *keys, Pace *pace) {
    const int breadth = BREADTH(rows);
    int64_t dim = keys->tensor->shape[DIM], count = keys->count;
    const float *queries = tile->queries + row * dim;
    float *scores = step->scores + row;
    for (int64_t key = 0; key < count; key += breadth) {
        Vector sums[IN_PLACE_ROWS * MOST_BREADTH] = {0}; /* [key][row] */
        UNROLL
        for (int i = 0; i < breadth; i++)
            keep_pace(pace);
        for (int64_t column = 0; column < dim; column += LANES) {
            Vector k[MOST_BREADTH];
            UNROLL
            for (int i = 0; i < breadth; i++)
                k[i] = load_elements(keys->at[key + i], dtype, column);
            UNROLL
            for (int r = 0; r < rows; r++) {
                Vector q = load(queries + r * dim + column);
                UNROLL
                for (int i = 0; i < breadth; i++)
                    sums[i * rows + r] = multiply_add(q, k[i], sums[i * rows + r]);
            }
        }

        float dots[IN_PLACE_ROWS * MOST_BREADTH];
        UNROLL
        for (int i = 0; i < rows * breadth; i += LANES)
            store(dots + i, sum_each(sums + i));
        UNROLL
        for (int i = 0; i < breadth; i++)
            memcpy(scores + (key + i) * TILE_ROWS, dots + i * rows, rows * sizeof *dots);
    }
}

static void score_in_place(QueryTile *tile, const Step *step, const Rows *keys, Ahead *ahead) {
    Pace pace = {ahead, CEIL_DIV(tile->rows, IN_PLACE_ROWS), 0};
    FOR_EACH_BAND_OF_ROWS(score_rows, keys->tensor->dtype, tile, step, keys, &pace);

    Range seen = {step->first_key, step->first_key + keys->count};
    bool hides = seen.begin < tile->seen.all.begin || seen.end > tile->seen.all.end;
    for (int64_t lane = 0; lane < tile->rows; lane += LANES) {
        Integers begin = (Integers)load(tile->begin + lane), end = (Integers)load(tile->end + lane);
        Vector largest = load(tile->row_max + lane);
        float *scores = step->scores + lane;
        for (int32_t key = seen.begin; key < seen.end; key++, scores += TILE_ROWS) {
            if (hides)
                store(scores, select_in_range(key, begin, end, load(scores), splat(-INFINITY)));
            largest = maximum(load(scores), largest); /* a NaN reaches the row by its weight */
        }
        store(tile->next_max + lane, largest);
    }
}

/* ---- P V ------------------------------------------------------------------------------------- */

/* As in products.h, a step's sum starts from zero and joins the output at the end. */
VECTOR_INLINE void accumulate_columns(int rows, int vectors, int32_t dtype, int64_t row,
                                      int64_t column, QueryTile *tile, const Step *step,
                                      const Rows *values, Pace *pace) {
    int64_t dim = values->tensor->shape[DIM], count = values->count;
    const float *weights = step->scores + row;
    Vector sums[IN_PLACE_ROWS][MOST_BREADTH] = {0};
    for (int64_t first = 0; first < count; first += KEY_STEP) {
        UNROLL
        for (int64_t key = first; key < first + KEY_STEP; key++) {
            keep_pace(pace);
            Vector v[MOST_BREADTH];
            UNROLL
            for (int i = 0; i < vectors; i++)
                v[i] = load_elements(values->at[key], dtype, column + i * LANES);
            UNROLL
            for (int r = 0; r < rows; r++) {
                Vector weight = splat(weights[key * TILE_ROWS + r]);
                UNROLL
                for (int i = 0; i < vectors; i++)
                    sums[r][i] = multiply_add(weight, v[i], sums[r][i]);
            }
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        float *output = tile->output + (row + r) * dim + column;
        Vector rescale = splat(tile->rescale[row + r]);
        UNROLL
        for (int i = 0; i < vectors; i++)
            store(output + i * LANES, multiply_add(load(output + i * LANES), rescale, sums[r][i]));
    }
}

VECTOR_INLINE void accumulate_rows(int rows, int32_t dtype, int64_t row, QueryTile *tile,
                                   const Step *step, const Rows *values, Pace *pace) {
    const int breadth = BREADTH(rows);
    int64_t dim = values->tensor->shape[DIM], vectors = dim / LANES, column = 0;
    pace->passes = CEIL_DIV(tile->rows, IN_PLACE_ROWS) * (vectors / breadth + vectors % breadth);
    for (; column + breadth * LANES <= dim; column += breadth * LANES)
        accumulate_columns(rows, breadth, dtype, row, column, tile, step, values, pace);
    for (; column < dim; column += LANES)
        accumulate_columns(rows, 1, dtype, row, column, tile, step, values, pace);
}

static void accumulate_in_place(QueryTile *tile, const Step *step, const Rows *values,
                                Ahead *ahead) {
    Pace pace = {.ahead = ahead};
    FOR_EACH_BAND_OF_ROWS(accumulate_rows, values->tensor->dtype, tile, step, values, &pace);
}

#endif
