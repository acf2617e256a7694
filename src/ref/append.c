/* Filling a KV cache as a reader would write it: one row at a time, in double. */
#include "base/fp8.h"
#include "ref/access.h"
#include "ref/reference.h"

#include <math.h>

/* The new token at [batch, token] of the append's tensors. */
typedef struct Token {
    int32_t sequence, batch, token;
    int64_t position;
} Token;

static void load_row(const cattn_tensor *tensor, int64_t batch, int64_t token, int64_t head,
                     double *row) {
    for (int32_t c = 0; c < tensor->shape[DIM]; c++)
        row[c] = element(tensor, batch, token, head, c);
}

static void rotate(const Append *a, int64_t position, double *row) {
    int64_t pairs = a->cos.shape[DIM];
    for (int64_t pair = 0; pair < pairs; pair++) {
        double cos = element(&a->cos, 0, position, 0, pair);
        double sin = element(&a->sin, 0, position, 0, pair);
        double *x = row + a->rotary_column + (a->interleaved ? 2 * pair : pair);
        double *y = x + (a->interleaved ? 1 : pairs), old_x = *x;
        *x = old_x * cos - *y * sin;
        *y = old_x * sin + *y * cos;
    }
}

static void store_scale(const cattn_tensor *scales, Slot slot, int32_t head, const double *row,
                        int64_t dim) {
    float largest = 0;
    for (int64_t c = 0; c < dim; c++)
        largest = with_finite(largest, (float)row[c]);
    double scale = scale_for(largest);
    store_row(scales, slot.page, slot.row, head, &scale, 1);
}

static void store_blocks(const cattn_tensor *cache, Slot slot, int32_t head, const double *row) {
    float rounded[CATTN_MAX_CACHE_DIM];
    for (int32_t c = 0; c < cache->shape[DIM]; c++)
        rounded[c] = (float)row[c];
    cattn_quantize_blocks(row_at(cache, slot.page, slot.row, head), cache->dtype, rounded,
                          cache->shape[DIM]);
}

static void store_heads(const Append *a, Token t, Slot slot, bool keys) {
    const cattn_tensor *from = keys ? &a->k : &a->v, *cache = keys ? &a->k_cache : &a->v_cache;
    const cattn_tensor *scales = keys ? &a->k_scale : &a->v_scale;
    for (int32_t head = 0; head < from->shape[HEAD]; head++) {
        double row[CATTN_MAX_CACHE_DIM] = {0};
        load_row(from, t.batch, t.token, head, row);
        if (keys)
            rotate(a, t.position, row);
        if (keys ? a->finds_k_scale : a->finds_v_scale)
            store_scale(scales, slot, head, row, from->shape[DIM]);
        double scale = scale_of_cached(scales, &a->arrivals.pages, t.sequence, slot, head);
        for (int32_t c = 0; c < from->shape[DIM]; c++)
            row[c] = cache->dtype == CATTN_F8_E4M3 && isinf(row[c]) ? NAN : row[c] / scale;
        if (has_quant_blocks(cache->dtype))
            store_blocks(cache, slot, head, row);
        else
            store_row(cache, slot.page, slot.row, head, row, 1);
    }
}

/* The i-th of a sequence's new tokens, which are `own`. */
static void append_token(const Append *a, int32_t sequence, Span own, int32_t i) {
    const Arrivals *arrivals = &a->arrivals;
    const Sequences *keys = &arrivals->keys;
    int64_t row = (int64_t)length_of(keys, sequence, keys->tokens) - own.length + i;
    Token t = {sequence, own.batch, own.start + i, row - padding_of(keys, sequence)};
    int64_t index = t.batch * a->k.shape[TOKEN] + t.token;
    if (arrivals->positions)
        t.position = entry(arrivals->positions, arrivals->int64_positions, index);
    if (t.position < 0 || t.position >= a->cos.shape[TOKEN]) /* only if the token is skipped */
        t.position = 0;

    for (int32_t head = 0; head < a->q.shape[HEAD]; head++) {
        double query[CATTN_MAX_CACHE_DIM] = {0};
        load_row(&a->q, t.batch, t.token, head, query);
        rotate(a, t.position, query);
        store_row(&a->rotated_q, t.batch, t.token, head, query, 1);
    }

    Slot slot;
    if (arrivals->slots) {
        int64_t given = entry(arrivals->slots, arrivals->int64_slots, index);
        if (given == -1)
            return;
        slot = (Slot){(int32_t)(given / arrivals->pages.size),
                      (int32_t)(given % arrivals->pages.size)};
    } else {
        slot = locate_row(&arrivals->pages, sequence, (int32_t)row);
    }
    store_heads(a, t, slot, true);
    store_heads(a, t, slot, false);
}

/* The tokens that no sequence uses keep these values. */
static void copy_queries(const Append *a) {
    for (int32_t batch = 0; batch < a->q.shape[BATCH]; batch++) {
        for (int32_t token = 0; token < a->q.shape[TOKEN]; token++) {
            for (int32_t head = 0; head < a->q.shape[HEAD]; head++) {
                double query[CATTN_MAX_CACHE_DIM] = {0};
                load_row(&a->q, batch, token, head, query);
                store_row(&a->rotated_q, batch, token, head, query, 1);
            }
        }
    }
}

cattn_status cattn_reference_append(const Append *a, const cattn_where *where) {
    (void)where;
    copy_queries(a);
    for (int32_t sequence = 0; sequence < a->sequences; sequence++) {
        Span own = locate(&a->arrivals.tokens, sequence);
        for (int32_t i = 0; i < own.length; i++)
            append_token(a, sequence, own, i);
    }
    return CATTN_OK;
}
