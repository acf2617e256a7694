#include "mask.h"

#include <math.h>
#include <string.h>

/* The bits of 0 and of -infinity in f16. */
enum { VISIBLE = 0, HIDDEN = 0xfc00 };

/* ---- Masks that are ranges ------------------------------------------------------------------- */

/* The first column from `column` on that has another value, or `end`. */
static int32_t skip(const uint16_t *row, int32_t column, int32_t end, uint16_t value) {
    enum { CHUNK = 64 }; /* a loop over so many has no branch, and becomes vector code */
    for (; column + CHUNK <= end; column += CHUNK) {
        const uint16_t *chunk = row + column;
        uint16_t difference = 0;
        for (int i = 0; i < CHUNK; i++)
            difference |= chunk[i] ^ value;
        if (difference)
            break;
    }
    while (column < end && row[column] == value)
        column++;
    return column;
}

typedef struct RangeScan {
    const View *mask;
    Range *ranges; /* empty for a row that is not one run of zeros among -infinities */
} RangeScan;

static void find_range(void *argument, int32_t index) {
    const RangeScan *scan = argument;
    const uint16_t *row = row_at(scan->mask, index);
    int32_t keys = (int32_t)scan->mask->shape[COLUMN];
    int32_t begin = skip(row, 0, keys, HIDDEN), end = skip(row, begin, keys, VISIBLE);
    scan->ranges[index] = skip(row, end, keys, HIDDEN) == keys ? (Range){begin, end} : (Range){0};
}

/* Whether each of a sequence's rows sees what cattn would let it, with at most `width` keys. */
static bool follows_rules(const Range rows[], int32_t queries, bool causal, int32_t width) {
    for (int32_t i = 0; i < queries; i++) {
        int32_t end = rows[queries - 1].end - (causal ? queries - 1 - i : 0);
        int32_t begin = end - width > rows[0].begin ? end - width : rows[0].begin;
        if (begin >= end || rows[i].begin != begin || rows[i].end != end)
            return false;
    }
    return true;
}

cattn_status state_as_ranges(Runner *runner, const Op *op, cattn_attention *problem,
                             bool *is_stated) {
    const View *mask = &op->mask;
    *is_stated = false;
    if (mask->shape[HEAD] > 1)
        return CATTN_OK;
    int32_t queries = (int32_t)mask->shape[TOKEN];
    int64_t rows = count_rows(mask), sequences = op->q.shape[SEQUENCE];
    Range *ranges = reserve(runner, ROW_RANGES, rows * sizeof *ranges);
    int32_t *bounds = reserve(runner, KEY_BOUNDS, 2 * sequences * sizeof *bounds);
    if (!ranges || !bounds)
        return CATTN_OUT_OF_MEMORY;
    for_each_row(runner, rows, mask->shape[COLUMN], find_range, &(RangeScan){mask, ranges});

    bool causal = ranges[0].end != ranges[queries - 1].end, has_window = false;
    int32_t width = 0;
    for (int64_t i = 0; i < rows; i++) {
        has_window |= ranges[i].begin != ranges[i - i % queries].begin;
        if (ranges[i].end - ranges[i].begin > width)
            width = ranges[i].end - ranges[i].begin;
    }
    for (int64_t s = 0; s < sequences; s++) {
        const Range *own = ranges + s % mask->shape[SEQUENCE] * queries;
        if (!follows_rules(own, queries, causal, width))
            return CATTN_OK;
        bounds[s] = own[0].begin;
        bounds[sequences + s] = own[queries - 1].end;
    }
    problem->k_starts = bounds;
    problem->k_lengths = bounds + sequences;
    problem->causal = causal;
    problem->has_window_left = has_window;
    problem->window_left = has_window ? width - 1 : 0;
    *is_stated = true;
    return CATTN_OK;
}

/* ---- Any other mask -------------------------------------------------------------------------- */

/* The threads share out the columns, in stripes of so many. */
enum { STRIPE = 512 };

typedef struct ColumnScan {
    const View *mask;
    int32_t *viewers; /* for each column, the rows that see it */
} ColumnScan;

static void count_viewers(void *argument, int32_t stripe) {
    const ColumnScan *scan = argument;
    int64_t first = (int64_t)stripe * STRIPE, left = scan->mask->shape[COLUMN] - first;
    int64_t columns = left < STRIPE ? left : STRIPE;
    int32_t *viewers = memset(scan->viewers + first, 0, columns * sizeof *viewers);
    for (int64_t index = 0; index < count_rows(scan->mask); index++) {
        const uint16_t *row = (const uint16_t *)row_at(scan->mask, index) + first;
        for (int64_t i = 0; i < columns; i++)
            viewers[i] += row[i] != HIDDEN;
    }
}

cattn_status find_seen_keys(Runner *runner, const View *mask, SeenKeys *seen) {
    int64_t keys = mask->shape[COLUMN];
    int32_t *list = reserve(runner, SEEN_KEYS, keys * sizeof *list);
    if (!list)
        return CATTN_OUT_OF_MEMORY;
    for_each_row(runner, (keys + STRIPE - 1) / STRIPE, count_rows(mask) * STRIPE, count_viewers,
                 &(ColumnScan){mask, list});

    /* The list of columns overwrites counts that have been read. */
    SeenKeys found = {.columns = list};
    for (int32_t column = 0; column < keys; column++) {
        int32_t viewers = list[column];
        list[found.count] = column;
        found.count += viewers > 0;
        found.pairs += viewers;
    }
    *seen = found;
    return CATTN_OK;
}

typedef struct Gather {
    const View *from, *to;
    const int32_t *columns;
} Gather;

static void gather_row(void *argument, int32_t index) {
    const Gather *gather = argument;
    const uint16_t *from = row_at(gather->from, index);
    uint16_t *to = row_at(gather->to, index);
    for (int64_t i = 0; i < gather->to->shape[COLUMN]; i++)
        to[i] = from[gather->columns[i]];
}

cattn_status keep_columns(Runner *runner, View *mask, const SeenKeys *seen) {
    View kept = slice(*mask, COLUMN, seen->columns[0], seen->count);
    if (seen->columns[seen->count - 1] - seen->columns[0] >= seen->count) {
        kept = dense_like(kept, GGML_TYPE_F16);
        kept.data = reserve(runner, GATHERED_MASK, dense_bytes(&kept));
        if (!kept.data)
            return CATTN_OUT_OF_MEMORY;
        for_each_row(runner, count_rows(mask), seen->count, gather_row,
                     &(Gather){mask, &kept, seen->columns});
    }
    *mask = kept;
    return CATTN_OK;
}

/* ALiBi's slopes fall geometrically to 2^-max_bias over the largest power of two of the heads. The
 * heads beyond it take the slopes half-way between those. */
static float slope_of(int64_t head, int64_t heads, float max_bias) {
    if (max_bias <= 0)
        return 1;
    int64_t run = (int64_t)1 << ilogb((double)heads);
    float step = head < run ? (float)head + 1 : (float)(head - run) + 0.5F;
    return exp2f(-max_bias * step / (float)run);
}

typedef struct Slopes {
    const Op *op;
    const View *mask, *bias;
    int64_t first_head;
} Slopes;

static void slope_row(void *argument, int32_t index) {
    const Slopes *slopes = argument;
    const View *mask = slopes->mask;
    int64_t queries = mask->shape[TOKEN], keys = mask->shape[COLUMN];
    int64_t head = slopes->first_head + index / queries;
    float slope = slope_of(head, slopes->op->q.shape[HEAD], slopes->op->max_bias);
    float *row = row_at(slopes->bias, index);
    ggml_fp16_to_fp32_row(row_at(mask, head % mask->shape[HEAD] * queries + index % queries), row,
                          keys);
    for (int64_t i = 0; i < keys; i++)
        row[i] *= slope;
}

cattn_status apply_slopes(Runner *runner, const Op *op, const View *mask, Range heads, View *bias) {
    *bias = dense_like(slice(*mask, HEAD, 0, heads.end - heads.begin), GGML_TYPE_F32);
    bias->data = reserve(runner, SLOPED_MASK, dense_bytes(bias));
    if (!bias->data)
        return CATTN_OUT_OF_MEMORY;
    for_each_row(runner, count_rows(bias), bias->shape[COLUMN], slope_row,
                 &(Slopes){op, mask, bias, heads.begin});
    return CATTN_OK;
}
