/* The backward's kernels for a head whose rows fill at most half a vector.
 *
 * Transposing such a tile would cost more than its steps, and most lanes of its products would be
 * idle. So its queries, douts and dq stay rows, with the head dimension along the lanes. Its scores
 * have the usual layout, though the lanes past the last row may hold anything. */
#ifndef CATTN_CPU_KERNELS_THIN_H
#define CATTN_CPU_KERNELS_THIN_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/products.h"

/* Their scores against one step of keys fill a vector. */
enum { THIN_ROWS = LANES / KEY_STEP };

/* The words from one row of a thin tile to the next. */
VECTOR_INLINE int64_t thin_stride(int64_t words) {
    return ROUND_UP(words, LANES);
}

/* A patch has 2, 4 or 8 rows, and those past the last are zeros. */
VECTOR_INLINE int32_t padded_rows(int32_t rows) {
    return rows <= 2 ? 2 : min32(ROUND_UP(rows, 4), THIN_ROWS);
}

/* ---- Loading and storing --------------------------------------------------------------------- */

VECTOR_INLINE void copy_thin(RowFormat format, Word *to, const Rows *rows, float factor) {
    int64_t stride = thin_stride(CEIL_DIV(format.dim, WORD_ELEMENTS));
    for (int32_t i = 0; i < padded_rows(rows->count); i++)
        pack_row(to + i * stride, format, row_or_null(rows, i), factor);
}

static void pack_thin(Word *to, const Rows *rows, float factor) {
    WITH_FORMAT(copy_thin, rows->tensor, to, rows, factor);
}

/* It adds in the order of thin_dot_patch, for the reason that dot_rows gives. */
static void dot_thin_rows(float *dots, const Rows *a, const Rows *b, const Rows *remainders) {
    _Alignas(CACHE_LINE) Staged staged_a, staged_b;
    stage_factors(staged_a, staged_b, a, b, remainders, 0, a->count);
    Vector sums[LANES] = {0};
    UNROLL
    for (int i = 0; i < THIN_ROWS; i++)
        for (int64_t column = 0; i < a->count && column < a->tensor->shape[DIM]; column += LANES)
            sums[i] = multiply_add(load(staged_a[i] + column), load(staged_b[i] + column), sums[i]);
    store(dots, sum_each(sums));
}

/* Each row_sum is 1, or 0 for a row that is zero whatever its output holds. */
static void store_thin_output(const Rows *to, const Rows *remainders, const QueryTile *tile,
                              float factor) {
    (void)remainders;
    int32_t stride = (int32_t)thin_stride(to->tensor->shape[DIM]);
    for (int64_t i = 0; i < to->count; i++)
        if (tile->row_sum[i] == 0)
            memset(tile->output + i * stride, 0, stride * sizeof(float));
    store_panel(to, &(Panel){tile->output, stride, stride}, factor);
}

/* ---- K Q^T and V dout^T ---------------------------------------------------------------------- */

/* A step of the block's rows, from `key` on, times the tile's. */
VECTOR_INLINE void thin_dot_patch(int rows, float *to, Product product, int64_t key) {
    Vector sums[LANES] = {0}; /* [key][THIN_ROWS] */
    prefetch_some(product.upcoming);
    for (int64_t word = 0; word < product.words; word += LANES) {
        UNROLL
        for (int r = 0; r < rows; r++) {
            Vector row = load(product.b + r * thin_stride(product.words) + word);
            UNROLL
            for (int i = 0; i < KEY_STEP; i++)
                sums[i * THIN_ROWS + r] = multiply_add_words(
                    load(element_of(product, key + i, word)), row, sums[i * THIN_ROWS + r]);
        }
    }
    Vector dots = sum_each(sums), swapped = dots;
    UNROLL
    for (int i = 0; i < LANES; i++)
        swapped[i] = dots[i ^ THIN_ROWS];
    store(to + key * TILE_ROWS, dots);
    store(to + (key + 1) * TILE_ROWS, swapped);
}

static void dot_block(float *to, const Panel *block, const Step *step, const Word *rows,
                      int32_t count) {
    Product product = block_times(block, step, rows);
    for (int64_t key = 0; key < step->keys[0]; key += KEY_STEP) {
        if (padded_rows(count) == THIN_ROWS)
            thin_dot_patch(THIN_ROWS, to, product, key);
        else if (THIN_ROWS > 4 && padded_rows(count) == 4)
            thin_dot_patch(4, to, product, key);
        else
            thin_dot_patch(2, to, product, key);
    }
}

static void score_thin(QueryTile *tile, const Step *step, const Panel *keys) {
    dot_block(step->scores, keys, step, tile->queries, tile->rows);
    Integers begin = (Integers)load(tile->begin), end = (Integers)load(tile->end);
    float *scores = step->scores;
    for (int32_t i = 0; i < step->keys[0]; i++, scores += TILE_ROWS)
        store(scores,
              select_in_range(step->first_key + i, begin, end, load(scores), splat(-INFINITY)));
}

static void differentiate_thin_weights(const GradientTile *tile, const GradientStep *step,
                                       const Panel *values) {
    dot_block(step->dweights, values, &step->base, tile->douts, tile->base.rows);
}

/* ---- dS K ------------------------------------------------------------------------------------ */

static void accumulate_thin(QueryTile *tile, const Step *step, const Panel *keys) {
    int64_t first_word = (step->first_key - step->block.begin) / WORD_ELEMENTS;
    int64_t stride = thin_stride(keys->width);
    Range rows = {0, ROUND_UP(tile->rows, 2)};
    if (!tile->has_output)
        memset(tile->output, 0, rows.end * stride * sizeof(float));
    for (Range run = {0}; next_vectors(&run, CEIL_DIV(keys->width, LANES));) {
        int64_t column = (int64_t)run.begin * LANES;
        Product product = {.a = step->scores,
                           .a_stride = TILE_ROWS,
                           .b = keys->words + first_word * keys->stride + column,
                           .b_stride = keys->stride,
                           .words = step->keys[0] / WORD_ELEMENTS,
                           .upcoming = step->upcoming};
        FOR_EACH_PATCH(key_patch, run.end - run.begin, rows, product, tile->output + column,
                       stride);
    }
    tile->has_output = true;
}

#endif
