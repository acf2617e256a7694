/* The steps of tiles with few rows, which read the keys and values where they lie.
 *
 * In the products the head dimension runs along the lanes, so nothing is packed or transposed. A
 * sweep takes a few tokens from each quarter of a block through all the heads of a bundle. So they
 * read four streams of rising addresses, which a core prefetches by itself. Each load also
 * prefetches the same column of a later token, which carries a stream over the ends of pages. */
#ifndef CATTN_CPU_KERNELS_IN_PLACE_H
#define CATTN_CPU_KERNELS_IN_PLACE_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/prefetch.h"
#include "cpu/kernels/softmax.h"

#include <math.h>

/* A patch is a band's rows, by so many keys or vectors of a value. */
enum { MOST_BREADTH = 4 };
#define BREADTH(rows) ((rows)*MOST_BREADTH < PATCH_SUMS ? MOST_BREADTH : 2)

/* Calls function(rows, dtype, sweep), with the first two as constants, for each band in each of the
 * block's sweeps. */
#define THROUGH_BLOCK(function, dtype, bands, count, block)                                        \
    for (int64_t key_ = 0; key_ < (block)->count; key_ += (block)->sweep_keys) {                   \
        for (const Band *band_ = (bands); band_ < (bands) + (count); band_++) {                    \
            Sweep sweep_ = take_sweep(block, key_, band_);                                         \
            if ((dtype) == CATTN_F32 && (block)->staged)                                           \
                sweep_ = stage_sweep(block, band_, sweep_, staged_);                               \
            if (band_->rows == BAND_ROWS)                                                          \
                function(BAND_ROWS, dtype, sweep_);                                                \
            else if (band_->rows == 3)                                                             \
                function(3, dtype, sweep_);                                                        \
            else if (band_->rows == 2)                                                             \
                function(2, dtype, sweep_);                                                        \
            else                                                                                   \
                function(1, dtype, sweep_);                                                        \
        }                                                                                          \
    }

#define FOR_EACH_SWEEP(function, bands, count, block)                                              \
    do {                                                                                           \
        void *staged_[MOST_SWEEP_KEYS];                                                            \
        if ((block)->tensor->dtype == CATTN_F32 || (block)->staged)                                \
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

/* A few keys or values of each stream and of one KV head, with the band's arrays that meet them. */
typedef struct Sweep {
    void *const *at;
    void *const *ahead; /* the later rows that are prefetched meanwhile */
    int64_t keys, member_offset, dim;
    const float *queries;
    float *scores, *sums;
} Sweep;

VECTOR_INLINE Sweep take_sweep(const Block *block, int64_t key, const Band *band) {
    return (Sweep){.at = block->at + key,
                   .ahead = block->at + key + block->lead,
                   .keys = block->sweep_keys,
                   .member_offset = band->member * block->member_bytes,
                   .dim = block->tensor->shape[DIM],
                   .queries = band->queries,
                   .scores = band->scores + key * BAND_ROWS,
                   .sums = band->sums};
}

/* Copies a sweep's rows into whole vectors of floats, and sets `staged` to those. */
static void stage_rows(const Block *block, void *const at[], int64_t member_offset,
                       void *staged[]) {
    const cattn_tensor *tensor = block->tensor;
    int32_t width = ROUND_UP((int32_t)tensor->shape[DIM], LANES);
    int64_t bytes = storage_bytes(tensor->dtype, tensor->stride[DIM] == 1 ? tensor->shape[DIM] : 1);
    Rows rows;
    rows.tensor = tensor;
    rows.count = MOST_SWEEP_KEYS;
    for (int64_t i = 0; i < MOST_SWEEP_KEYS; i++) {
        rows.at[i] = at[i] ? (char *)at[i] + member_offset : NULL;
        staged[i] = block->staged + i * width;
        if (at[i + block->lead])
            prefetch_row((char *)at[i + block->lead] + member_offset, bytes);
    }
    pack_along(&(Panel){block->staged, width, width}, &rows);
}

/* A tile's first band makes the copy, for all of them. */
VECTOR_INLINE Sweep stage_sweep(const Block *block, const Band *band, Sweep sweep, void *staged[]) {
    if (band->first_row == 0)
        stage_rows(block, sweep.at, sweep.member_offset, staged);
    sweep.at = sweep.ahead = staged;
    sweep.member_offset = 0;
    sweep.dim = ROUND_UP(sweep.dim, LANES);
    return sweep;
}

/* The loops go through a row in spans of so many vectors, or of whole quantised blocks. */
VECTOR_INLINE int64_t span_for(int32_t dtype, int64_t vectors) {
    return max64(vectors * LANES, unit_elements(dtype));
}

/* A vector at a constant offset in the span that begins `start` bytes into `row`. Asking for all of
 * the later row at once is slower than asking for it line by line. */
VECTOR_INLINE Vector load_in_span(const char *row, const char *later, int64_t start, int32_t dtype,
                                  int64_t offset) {
    int64_t within = offset % unit_elements(dtype), bytes = storage_bytes(dtype, offset - within);
    if (within == 0 && (has_quant_blocks(dtype) || bytes % CACHE_LINE == 0))
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the next block's rows may be shorter
        __builtin_prefetch((const void *)((uintptr_t)later + start + bytes), 0, INTO_L2);
    const char *from = row + start + bytes;
    return has_quant_blocks(dtype) ? load_quants(from, dtype, within)
                                   : load_elements(from, dtype, 0);
}

/* In a band's queries or sums. */
VECTOR_INLINE int64_t place_of(int64_t row, int64_t column) {
    return column * BAND_ROWS + row * LANES;
}

VECTOR_INLINE void load_queries(RowFormat format, Band band, const Rows *queries, float factor) {
    for (int32_t r = 0; r < band.rows; r++)
        for (int32_t column = 0; column < format.dim; column += LANES)
            store(band.queries + place_of(r, column),
                  load_columns(format, queries->at[band.first_row + r], column) * factor);
}

static void start_band(const Band *band, const Rows *queries, float factor, int64_t value_width) {
    WITH_FORMAT(load_queries, queries->tensor, *band, queries, factor);
    memset(band->sums, 0, sizeof(float) * BAND_ROWS * value_width);
    memset(band->tile->output + band->first_row * value_width, 0,
           sizeof(float) * band->rows * value_width);
}

/* ---- K Q^T ----------------------------------------------------------------------------------- */

/* Compilers would otherwise load it again for each use. */
VECTOR_INLINE Vector load_once(const float *from) {
    return *(const volatile UnalignedVector *)from;
}

/* A patch's keys, and where their next span begins. */
typedef struct KeyPatch {
    const char *at[MOST_BREADTH], *ahead[MOST_BREADTH];
    int64_t start;
    const float *queries;
} KeyPatch;

VECTOR_INLINE void score_span(int rows, int32_t dtype, int64_t span, KeyPatch *patch,
                              Vector sums[]) {
    const int breadth = BREADTH(rows);
    UNROLL
    for (int64_t offset = 0; offset < span; offset += LANES) {
        Vector k[MOST_BREADTH];
        UNROLL
        for (int i = 0; i < breadth; i++)
            k[i] = load_in_span(patch->at[i], patch->ahead[i], patch->start, dtype, offset);
        UNROLL
        for (int r = 0; r < rows; r++) {
            Vector q = load_once(patch->queries + place_of(r, offset));
            UNROLL
            for (int i = 0; i < breadth; i++)
                sums[i * BAND_ROWS + r] = multiply_add(q, k[i], sums[i * BAND_ROWS + r]);
        }
    }
    patch->start += storage_bytes(dtype, span);
    patch->queries += place_of(0, span);
}

VECTOR_INLINE void score_sweep(int rows, int32_t dtype, Sweep sweep) {
    const int64_t breadth = BREADTH(rows), span = span_for(dtype, 2);
    for (int64_t key = 0; key < sweep.keys; key += breadth) {
        KeyPatch patch = {.start = sweep.member_offset, .queries = sweep.queries};
        UNROLL
        for (int i = 0; i < breadth; i++) {
            patch.at[i] = sweep.at[key + i];
            patch.ahead[i] = sweep.ahead[key + i];
        }
        Vector sums[MOST_BREADTH * BAND_ROWS] = {0}; /* [key][row] */
        int64_t left = sweep.dim;
        for (; left >= span; left -= span)
            score_span(rows, dtype, span, &patch, sums);
        if (!has_quant_blocks(dtype) && left)
            score_span(rows, dtype, LANES, &patch, sums);
        UNROLL
        for (int i = 0; i < breadth * BAND_ROWS; i += LANES)
            store(sweep.scores + key * BAND_ROWS + i, sum_each(sums + i));
    }
}

static void score_in_place(const Band bands[], int32_t count, const Block *keys) {
    FOR_EACH_SWEEP(score_sweep, bands, count, keys);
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

/* So many vectors of columns, from a constant offset in the span at `column` on. */
VECTOR_INLINE void accumulate_columns(int rows, int vectors, int32_t dtype, Sweep sweep,
                                      int64_t column, int64_t offset) {
    float *stored = sweep.sums + place_of(0, column + offset);
    int64_t start = sweep.member_offset + storage_bytes(dtype, column);
    Vector sums[MOST_BREADTH * BAND_ROWS]; /* [vector][row] */
    UNROLL
    for (int64_t i = 0; i < rows * vectors; i++)
        sums[i] = load(stored + place_of(i % rows, i / rows * LANES));
    int64_t key = 0;
    do {
        UNROLL
        for (int stream = 0; stream < STREAMS; stream++, key++) {
            Vector v[MOST_BREADTH];
            UNROLL
            for (int64_t i = 0; i < vectors; i++)
                v[i] =
                    load_in_span(sweep.at[key], sweep.ahead[key], start, dtype, offset + i * LANES);
            UNROLL
            for (int r = 0; r < rows; r++) {
                Vector weight = splat(sweep.scores[key * BAND_ROWS + r]);
                UNROLL
                for (int i = 0; i < vectors; i++)
                    sums[i * rows + r] = multiply_add(weight, v[i], sums[i * rows + r]);
            }
        }
    } while (key < sweep.keys);
    UNROLL
    for (int64_t i = 0; i < rows * vectors; i++)
        store(stored + place_of(i % rows, i / rows * LANES), sums[i]);
}

/* Takes so many vectors at a time through whole spans, and returns the column after them. */
VECTOR_INLINE int64_t accumulate_spans(int rows, int vectors, int32_t dtype, Sweep sweep,
                                       int64_t column) {
    const int64_t span = span_for(dtype, vectors);
    for (; column + span <= sweep.dim; column += span) {
        UNROLL
        for (int64_t offset = 0; offset < span; offset += (int64_t)vectors * LANES)
            accumulate_columns(rows, vectors, dtype, sweep, column, offset);
    }
    return column;
}

VECTOR_INLINE void accumulate_sweep(int rows, int32_t dtype, Sweep sweep) {
    int64_t column = accumulate_spans(rows, BREADTH(rows), dtype, sweep, 0);
    if (span_for(dtype, 2) < span_for(dtype, BREADTH(rows)))
        column = accumulate_spans(rows, 2, dtype, sweep, column);
    if (!has_quant_blocks(dtype))
        accumulate_spans(rows, 1, dtype, sweep, column);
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
    FOR_EACH_SWEEP(accumulate_sweep, bands, count, values);
    for (int32_t i = 0; i < count; i++)
        add_sums_to_output(bands[i], ROUND_UP(values->tensor->shape[DIM], LANES));
}

#endif
