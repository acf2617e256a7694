#include "strip.h"

#include "rows.h"

#include <math.h>

/* It has room for so many queries and keys, and none yet. */
static Strip new_strip(const Trial *trial, int64_t queries, int64_t keys) {
    const Shape *shape = &trial->spec.shape;
    int64_t dim = shape->dim, value_dim = shape->value_dim;
    Strip strip = {.shape = shape, .sink = -INFINITY};
    int64_t floats = queries * (dim + 2 * value_dim + 2 + keys) + keys * (dim + value_dim);
    strip.q = allocate((size_t)floats * sizeof(float));
    strip.k = strip.q + queries * dim;
    strip.v = strip.k + keys * dim;
    strip.out = strip.v + keys * value_dim;
    strip.dout = strip.out + queries * value_dim;
    strip.lse = strip.dout + queries * value_dim;
    strip.dlse = strip.lse + queries;
    strip.bias = has_terms(trial) ? strip.dlse + queries : NULL;
    return strip;
}

void free_strip(const Strip *strip) {
    free(strip->q);
}

static void add_query(Strip *strip, const Trial *trial, Spot spot) {
    Place place = queries_of(trial, spot.sequence);
    int64_t i = strip->queries++, token = place.start + spot.query;
    load_row(&trial->host.q, place.batch, token, spot.head, strip->q + i * strip->shape->dim);
    if (!trial->is_backward)
        return;
    const cattn_gradients *gradients = &trial->host_gradients;
    int64_t start = i * strip->shape->value_dim;
    load_row(&trial->host.out, place.batch, token, spot.head, strip->out + start);
    load_row(&gradients->dout, place.batch, token, spot.head, strip->dout + start);
    load_row(&trial->host.lse, place.batch, spot.head, token, strip->lse + i);
    strip->dlse[i] = 0;
    if (trial->spec.dlse)
        load_row(&gradients->dlse, place.batch, spot.head, token, strip->dlse + i);
}

static void add_key(Strip *strip, const Trial *trial, Spot spot) {
    const Shape *shape = strip->shape;
    Place place = keys_of(trial, spot.sequence);
    int64_t j = strip->keys++, token = place.start + spot.key;
    int64_t kv_head = spot.head / (shape->heads / shape->kv_heads);
    load_row(&trial->host.k, place.batch, token, kv_head, strip->k + j * shape->dim);
    load_row(&trial->host.v, place.batch, token, kv_head, strip->v + j * shape->value_dim);
}

static Interval keys_of_query(const Trial *trial, Spot spot) {
    const cattn_attention *options = &trial->spec.shape.options;
    int64_t queries = queries_of(trial, spot.sequence).length;
    int64_t keys = keys_of(trial, spot.sequence).length;
    return keys_seen(options, position_of(options, spot.query, queries, keys), keys);
}

Strip row_strip(const Trial *trial, Spot spot) {
    Interval seen = keys_of_query(trial, spot);
    Strip strip = new_strip(trial, 1, seen.end - seen.begin);
    strip.sink = sink_of(trial, spot.head);
    strip.first_key = seen.begin;
    add_query(&strip, trial, spot);
    for (spot.key = seen.begin; spot.key < seen.end; spot.key++) {
        int64_t j = strip.keys, value_dim = strip.shape->value_dim;
        add_key(&strip, trial, spot);
        if (!strip.bias)
            continue;
        Terms terms = terms_at(trial, spot);
        strip.bias[j] = terms.bias;
        for (int64_t c = 0; c < value_dim; c++)
            strip.v[j * value_dim + c] *= terms.dropout_factor;
    }
    return strip;
}

/* In dS = P (factor dout . v - dout . out + dlse), only the first product has the factor. */
static void fold_dropout(const Strip *strip, int64_t i, float factor) {
    int64_t value_dim = strip->shape->value_dim;
    float *out = strip->out + i * value_dim, *dout = strip->dout + i * value_dim;
    double delta = 0;
    for (int64_t c = 0; c < value_dim; c++) {
        delta += (double)dout[c] * out[c];
        dout[c] *= factor;
        out[c] = factor == 0 ? 0 : out[c] / factor;
    }
    if (factor == 0)
        strip->dlse[i] -= (float)delta;
}

Strip column_strip(const Trial *trial, Spot spot) {
    const Shape *shape = &trial->spec.shape;
    int64_t queries = queries_of(trial, spot.sequence).length;
    int64_t group = shape->heads / shape->kv_heads, first_head = spot.head / group * group;
    Strip strip = new_strip(trial, queries * group, 1);
    add_key(&strip, trial, spot);
    for (spot.query = 0; spot.query < queries; spot.query++) {
        Interval seen = keys_of_query(trial, spot);
        if (spot.key < seen.begin || spot.key >= seen.end)
            continue;
        for (spot.head = first_head; spot.head < first_head + group; spot.head++) {
            int64_t i = strip.queries;
            add_query(&strip, trial, spot);
            if (!strip.bias)
                continue;
            Terms terms = terms_at(trial, spot);
            strip.bias[i] = terms.bias;
            fold_dropout(&strip, i, terms.dropout_factor);
        }
    }
    return strip;
}

Strip sink_strip(const Trial *trial, Spot spot) {
    int64_t queries = queries_of(trial, spot.sequence).length;
    Strip strip = new_strip(trial, queries, 0);
    strip.sink = sink_of(trial, spot.head);
    for (spot.query = 0; spot.query < queries; spot.query++)
        add_query(&strip, trial, spot);
    return strip;
}
