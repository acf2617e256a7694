/* The steps of tiles with few rows, which read the keys and values where they lie.
 *
 * In the products the head dimension runs along the lanes, so nothing is packed or transposed. They
 * take one token from each quarter of a block, go through all its heads, and then take the next
 * four. So they read four streams of rising addresses, which a core prefetches by itself. Each load
 * also prefetches the same column of a later token, which carries a stream over the ends of pages.
 */
#ifndef CATTN_CPU_KERNELS_IN_PLACE_H
#define CATTN_CPU_KERNELS_IN_PLACE_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/softmax.h"

#include <math.h>

/* A patch is 1, 2 or 4 of a band's rows, by so many keys or vectors of a value. */
#define BREADTH(rows) ((rows)*STREAMS <= PATCH_SUMS ? STREAMS : 2)

/* Calls function(rows, dtype, quad), with the first two as constants, for each band at each of the
 * block's quads. Three rows are taken as four. */
#define THROUGH_BLOCK(function, dtype, bands, count, block)                                        \
    for (int64_t index_ = 0; index_ < (block)->count / STREAMS; index_++) {                        \
        for (const Band *band_ = (bands); band_ < (bands) + (count); band_++) {                    \
            Quad quad_ = take_quad(block, index_, band_);                                          \
            if (band_->rows > 2)                                                                   \
                function(BAND_ROWS, dtype, quad_);                                                 \
            else if (band_->rows == 2)                                                             \
                function(2, dtype, quad_);                                                         \
            else                                                                                   \
                function(1, dtype, quad_);                                                         \
        }                                                                                          \
    }

#define FOR_EACH_QUAD(function, bands, count, block)                                               \
    do {                                                                                           \
        if ((block)->tensor->dtype == CATTN_F32)                                                   \
            THROUGH_BLOCK(function, CATTN_F32, bands, count, block)                                \
        else if ((block)->tensor->dtype == CATTN_BF16)                                             \
            THROUGH_BLOCK(function, CATTN_BF16, bands, count, block)                               \
        else if ((block)->tensor->dtype == CATTN_F16)                                              \
            THROUGH_BLOCK(function, CATTN_F16, bands, count, block)                                \
        else if ((block)->tensor->dtype == CATTN_Q8_0)                                             \
            THROUGH_BLOCK(function, CATTN_Q8_0, bands, count, block)                               \
        else if ((block)->tensor->dtype == CATTN_Q4_0)                                             \
            THROUGH_BLOCK(function, CATTN_Q4_0, bands, count, block)                               \
        else                                                                                       \
            THROUGH_BLOCK(function, CATTN_F8_E4M3, bands, count, block)                            \
    } while (0)

/* One key or value from each of the four streams, with the band's arrays that meet them. */
typedef struct Quad {
    const char *at[STREAMS];
    const char *ahead[STREAMS]; /* the later rows that are prefetched meanwhile */
    int64_t dim;
    const float *queries;
    float *scores, *sums;
} Quad;

/* The index-th row of each stream. */
VECTOR_INLINE void find_in_streams(const char *rows[STREAMS], const Block *block, int64_t index,
                                   int64_t member) {
    int64_t offset = member * block->member_bytes;
    UNROLL
    for (int64_t stream = 0; stream < STREAMS; stream++)
        rows[stream] = (char *)block->at[index + stream * (block->count / STREAMS)] + offset;
}

VECTOR_INLINE Quad take_quad(const Block *block, int64_t index, const Band *band) {
    Quad quad = {.dim = block->tensor->shape[DIM],
                 .queries = band->queries,
                 .scores = band->scores + index * STREAMS * BAND_ROWS,
                 .sums = band->sums};
    int64_t length = block->count / STREAMS, member = band->member + block->lead_members;
    bool wraps = member >= block->members;
    int64_t ahead = index + block->lead_tokens + wraps;
    bool is_in_next = ahead >= length && block->next;
    find_in_streams(quad.at, block, index, band->member);
    find_in_streams(quad.ahead, is_in_next ? block->next : block,
                    min64(is_in_next ? ahead - length : ahead, length - 1),
                    wraps ? member - block->members : member);
    return quad;
}

/* The loops go through a row in spans of whole cache lines or quantised blocks. */
VECTOR_INLINE int64_t span_for(int32_t dtype, int64_t vectors) {
    return max64(vectors * LANES, unit_elements(dtype));
}

/* A vector of a stream's row, at a constant offset in the span that begins at `column`. Asking for
 * a whole later row at once is slower than asking for it line by line. */
VECTOR_INLINE Vector load_from_stream(const Quad *quad, int stream, int32_t dtype, int64_t column,
                                      int64_t offset) {
    int64_t within = offset % unit_elements(dtype);
    int64_t bytes = storage_bytes(dtype, offset - within), start = storage_bytes(dtype, column);
    if (within == 0 && (has_quant_blocks(dtype) || bytes % CACHE_LINE == 0))
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the next block's rows may be shorter
        __builtin_prefetch((const void *)((uintptr_t)quad->ahead[stream] + start + bytes));
    const char *from = quad->at[stream] + start + bytes;
    return has_quant_blocks(dtype) ? load_quants(from, dtype, within)
                                   : load_elements(from, dtype, 0);
}

/* In a band's queries or sums. */
VECTOR_INLINE int64_t place_of(int64_t row, int64_t column) {
    return column * BAND_ROWS + row * LANES;
}

/* ---- K Q^T ----------------------------------------------------------------------------------- */

/* Compilers would otherwise load it again for each use. */
VECTOR_INLINE Vector load_once(const float *from) {
    return *(const volatile UnalignedVector *)from;
}

/* Adds one vector of columns to the sums of the streams from `first` on. */
VECTOR_INLINE void score_columns(int rows, int32_t dtype, const Quad *quad, int first,
                                 int64_t column, int64_t offset, Vector sums[]) {
    const int breadth = BREADTH(rows);
    Vector k[STREAMS];
    UNROLL
    for (int i = 0; i < breadth; i++)
        k[i] = load_from_stream(quad, first + i, dtype, column, offset);
    UNROLL
    for (int r = 0; r < rows; r++) {
        Vector q = load_once(quad->queries + place_of(r, column + offset));
        UNROLL
        for (int i = 0; i < breadth; i++)
            sums[i * rows + r] = multiply_add(q, k[i], sums[i * rows + r]);
    }
}

VECTOR_INLINE void score_quad(int rows, int32_t dtype, Quad quad) {
    const int breadth = BREADTH(rows);
    UNROLL
    for (int first = 0; first < STREAMS; first += breadth) {
        Vector sums[STREAMS * BAND_ROWS] = {0}; /* [key][row] */
        int64_t column = 0, span = span_for(dtype, 2);
        for (; column + span <= quad.dim; column += span) {
            UNROLL
            for (int64_t offset = 0; offset < span; offset += LANES)
                score_columns(rows, dtype, &quad, first, column, offset, sums);
        }
        if (!has_quant_blocks(dtype) && column < quad.dim)
            score_columns(rows, dtype, &quad, first, column, 0, sums);

        float dots[STREAMS * BAND_ROWS];
        UNROLL
        for (int i = 0; i < rows * breadth; i += LANES)
            store(dots + i, sum_each(sums + i));
        UNROLL
        for (int64_t i = 0; i < breadth; i++)
            memcpy(quad.scores + (first + i) * BAND_ROWS, dots + i * rows, rows * sizeof *dots);
    }
}

static void score_in_place(const Band bands[], int32_t count, const Block *keys) {
    FOR_EACH_QUAD(score_quad, bands, count, keys);
}

/* ---- The softmax ----------------------------------------------------------------------------- */

/* A vector holds the scores of several keys, so lane i belongs to row i % BAND_ROWS. */
enum { WEIGHED_VECTORS = 4, WEIGHED_KEYS = WEIGHED_VECTORS * LANES / BAND_ROWS };

static void hide_keys(float *row, int32_t count, Range keys) {
    for (int32_t key = max32(keys.begin, 0); key < min32(keys.end, count); key++)
        row[(int64_t)slot_of(key, count) * BAND_ROWS] = -INFINITY;
}

/* Each lane of the result has its row's. A NaN reaches the row by its weight. */
VECTOR_INLINE Vector largest_in_rows(const float *scores, int64_t count) {
    Vector largest[WEIGHED_VECTORS];
    UNROLL
    for (int i = 0; i < WEIGHED_VECTORS; i++)
        largest[i] = splat(-FLT_MAX); /* a row must not subtract -infinity from itself */
    for (int64_t key = 0; key < count; key += WEIGHED_KEYS) {
        UNROLL
        for (int64_t i = 0; i < WEIGHED_VECTORS; i++)
            largest[i] = maximum(load(scores + key * BAND_ROWS + i * LANES), largest[i]);
    }
    float twice[2 * LANES];
    Vector all = maximum(maximum(largest[0], largest[1]), maximum(largest[2], largest[3]));
    store(twice, all);
    store(twice + LANES, all);
    UNROLL
    for (int shift = BAND_ROWS; shift < LANES; shift += BAND_ROWS)
        all = maximum(load(twice + shift), all);
    return all;
}

static void softmax_in_place(const Band *band, Range block, Range kept, float to_exponent) {
    QueryTile *tile = band->tile;
    int32_t count = slots_in(block);
    for (int32_t r = 0, row = band->first_row; r < band->rows; r++, row++) {
        hide_keys(band->scores + r, count,
                  (Range){0, max32(tile->begin[row], kept.begin) - block.begin});
        hide_keys(band->scores + r, count,
                  (Range){min32(tile->end[row], kept.end) - block.begin, count});
    }

    Vector old_max = splat(0), sum = splat(0);
    UNROLL
    for (int i = 0; i < LANES; i++)
        old_max[i] = tile->row_max[band->first_row + i % BAND_ROWS];

    Vector row_max = maximum(largest_in_rows(band->scores, count), old_max);
    for (int64_t key = 0; key < count; key += WEIGHED_KEYS) {
        float *scores = band->scores + key * BAND_ROWS;
        Vector x[WEIGHED_VECTORS];
        UNROLL
        for (int64_t i = 0; i < WEIGHED_VECTORS; i++)
            x[i] = (load(scores + i * LANES) - row_max) * to_exponent;
        raise_two(WEIGHED_VECTORS, x);
        UNROLL
        for (int64_t i = 0; i < WEIGHED_VECTORS; i++)
            store(scores + i * LANES, x[i]);
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }

    Vector rescale = (old_max - row_max) * to_exponent;
    raise_two(1, &rescale);
    for (int32_t r = 0, row = band->first_row; r < BAND_ROWS; r++, row++) {
        float total = 0;
        for (int lane = r; lane < LANES; lane += BAND_ROWS)
            total += sum[lane];
        tile->rescale[row] = rescale[r];
        tile->row_sum[row] = tile->row_sum[row] * rescale[r] + total;
        tile->row_max[row] = row_max[r];
    }
}

/* ---- P V ------------------------------------------------------------------------------------- */

VECTOR_INLINE void accumulate_columns(int rows, int vectors, int32_t dtype, Quad quad,
                                      int64_t column, int64_t offset) {
    Vector sums[BAND_ROWS * STREAMS]; /* [vector][row] */
    UNROLL
    for (int64_t i = 0; i < rows * vectors; i++)
        sums[i] = load(quad.sums + place_of(i % rows, column + offset + i / rows * LANES));
    UNROLL
    for (int stream = 0; stream < STREAMS; stream++) {
        Vector v[STREAMS];
        UNROLL
        for (int64_t i = 0; i < vectors; i++)
            v[i] = load_from_stream(&quad, stream, dtype, column, offset + i * LANES);
        UNROLL
        for (int r = 0; r < rows; r++) {
            Vector weight = splat(quad.scores[stream * BAND_ROWS + r]);
            UNROLL
            for (int i = 0; i < vectors; i++)
                sums[i * rows + r] = multiply_add(weight, v[i], sums[i * rows + r]);
        }
    }
    UNROLL
    for (int64_t i = 0; i < rows * vectors; i++)
        store(quad.sums + place_of(i % rows, column + offset + i / rows * LANES), sums[i]);
}

/* Takes so many vectors at a time through whole spans, and returns the column after them. */
VECTOR_INLINE int64_t accumulate_spans(int rows, int vectors, int32_t dtype, Quad quad,
                                       int64_t column) {
    const int64_t span = span_for(dtype, vectors);
    for (; column + span <= quad.dim; column += span) {
        UNROLL
        for (int64_t offset = 0; offset < span; offset += (int64_t)vectors * LANES)
            accumulate_columns(rows, vectors, dtype, quad, column, offset);
    }
    return column;
}

VECTOR_INLINE void accumulate_quad(int rows, int32_t dtype, Quad quad) {
    int64_t column = accumulate_spans(rows, BREADTH(rows), dtype, quad, 0);
    if (span_for(dtype, BREADTH(rows)) > unit_elements(dtype))
        accumulate_spans(rows, has_quant_blocks(dtype) ? 2 : 1, dtype, quad, column);
}

/* As in products.h, a step's sums start from zero and join the output at the end. */
static void add_sums_to_output(Band band, int64_t dim) {
    for (int64_t r = 0, row = band.first_row; r < band.rows; r++, row++) {
        float *output = band.tile->output + row * dim;
        Vector rescale = splat(band.tile->rescale[row]);
        for (int64_t column = 0; column < dim; column += LANES) {
            float *sums = band.sums + place_of(r, column);
            store(output + column, multiply_add(load(output + column), rescale, load(sums)));
            store(sums, splat(0));
        }
    }
}

static void accumulate_in_place(const Band bands[], int32_t count, const Block *values) {
    FOR_EACH_QUAD(accumulate_quad, bands, count, values);
    for (int32_t i = 0; i < count; i++)
        add_sums_to_output(bands[i], values->tensor->shape[DIM]);
}

#endif
