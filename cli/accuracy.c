#include "accuracy.h"

#include "plain.h"
#include "rows.h"

#include <math.h>

static float lse_at(const Trial *trial, Row row) {
    return *(const float *)row_address(&trial->host.lse, row.batch, row.head, row.token);
}

static bool lse_is_written(const Trial *trial, int which, Row row, Text *why) {
    bool used = is_used(trial, which, row);
    float lse = trial->spec.no_lse ? -INFINITY : lse_at(trial, row);
    return lse == -INFINITY || (used && isfinite(lse)) ||
           failure(why, "lse is %g, not %s, at %s", lse,
                   used ? "a number" : "that of an unused token", row_text(row).chars);
}

/* One head of one sequence, as [1, length, 1, dim]. */
static cattn_tensor slice(cattn_tensor tensor, Place place, int64_t head) {
    tensor.data = row_address(&tensor, place.batch, place.start, head);
    tensor.shape[BATCH] = tensor.shape[HEAD] = 1;
    tensor.shape[TOKEN] = place.length;
    return tensor;
}

/* A row as a problem of its own, without outputs. */
static cattn_attention isolate(const Trial *trial, int64_t sequence, Row row) {
    const Shape *shape = &trial->spec.shape;
    Place queries = queries_of(trial, sequence), keys = keys_of(trial, sequence);
    int64_t kv_head = row.head / (shape->heads / shape->kv_heads);
    cattn_attention alone = shape->options;
    alone.q = slice(trial->host.q, (Place){row.batch, row.token, 1}, row.head);
    alone.k = slice(trial->host.k, keys, kv_head);
    alone.v = slice(trial->host.v, keys, kv_head);
    alone.query_position =
        position_of(&shape->options, row.token - queries.start, queries.length, keys.length);
    alone.has_query_position = true;
    alone.scale = scale_of(shape);
    alone.dropout = 0;
    alone.has_cache = shape->dim > CATTN_MAX_DIM; /* nothing else may be so wide */
    return alone;
}

/* For each key of the row's sequence, or NULL for plain attention. The caller frees them. */
static Terms *terms_of_row(const Trial *trial, int64_t sequence, Row row) {
    if (!has_terms(trial))
        return NULL;
    int64_t keys = keys_of(trial, sequence).length;
    Terms *terms = allocate((size_t)keys * sizeof *terms);
    Spot spot = {sequence, row.head, row.token - queries_of(trial, sequence).start, 0};
    for (; spot.key < keys; spot.key++)
        terms[spot.key] = terms_at(trial, spot);
    return terms;
}

/* A row that is taken out of its problem would drop other weights, so the reference gets a copy in
 * fp32 whose values carry the shares, and whose bias holds the other terms. Returns its memory. */
static float *fold_terms(cattn_attention *alone, const Terms *terms) {
    int64_t keys = alone->k.shape[TOKEN], dim = alone->q.shape[DIM];
    int64_t value_dim = alone->v.shape[DIM];
    float *q = allocate((size_t)(dim + keys * (dim + value_dim + 1)) * sizeof *q);
    float *k = q + dim, *v = k + keys * dim, *bias = v + keys * value_dim;
    load_row(&alone->q, 0, 0, 0, q);
    for (int64_t j = 0; j < keys; j++) {
        load_row(&alone->k, 0, j, 0, k + j * dim);
        load_row(&alone->v, 0, j, 0, v + j * value_dim);
        for (int64_t c = 0; c < value_dim; c++)
            v[j * value_dim + c] *= terms[j].share;
        bias[j] = (float)(terms[j].bias - terms[j].distance_term);
    }
    alone->q = cattn_dense(q, CATTN_F32, 1, 1, 1, dim);
    alone->k = cattn_dense(k, CATTN_F32, 1, keys, 1, dim);
    alone->v = cattn_dense(v, CATTN_F32, 1, keys, 1, value_dim);
    alone->bias = cattn_dense(bias, CATTN_F32, 1, 1, 1, keys);
    return q;
}

static bool compare_row(const Trial *trial, int64_t sequence, Row row, void *tally, Text *why) {
    int64_t value_dim = trial->spec.shape.value_dim;
    float plain[CATTN_MAX_DIM];
    float expected[CATTN_MAX_DIM] = {0}, expected_lse = 0;
    cattn_attention alone = isolate(trial, sequence, row);
    alone.out = cattn_dense(expected, CATTN_F32, 1, 1, 1, value_dim);
    alone.lse = cattn_dense(&expected_lse, CATTN_F32, 1, 1, 1, 1);
    float sink = sink_of(trial, row.head);
    if (trial->spec.sinks)
        alone.sinks = cattn_dense(&sink, CATTN_F32, 1, 1, 1, 1);
    Terms *terms = terms_of_row(trial, sequence, row);
    double score_size = plain_attention(&alone, terms, sink, plain);
    float *folded = terms ? fold_terms(&alone, terms) : NULL;
    const cattn_where reference = {.size = sizeof reference, .backend = CATTN_REFERENCE};
    cattn_status status = cattn_forward(&alone, &reference);
    free(folded);
    free(terms);
    if (status != CATTN_OK)
        return failure(why, "the reference failed: %s", cattn_last_error());
    tally_row(tally, trial, row, expected, plain);
    if (trial->spec.no_lse)
        return true;
    double lse = lse_at(trial, row);
    double coarse_sum = trial->spec.quantized ? 0x1p-7 * score_size : 0;
    double limit =
        isinf(expected_lse) ? 0 : 2e-6 * (1 + score_size + fabsf(expected_lse)) + coarse_sum;
    return lse == expected_lse || fabs(lse - expected_lse) <= limit ||
           failure(why, "lse is %.8g, not within %.2g of %.8g, at %s", lse, limit, expected_lse,
                   row_text(row).chars);
}

bool is_accurate(const Trial *trial, int64_t rows, double work, Accuracy *accuracy, Text *why) {
    const Shape *shape = &trial->spec.shape;
    Tally tally = {.which = OUT};
    return visit_all(trial, OUT, is_written, why) && visit_all(trial, OUT, lse_is_written, why) &&
           visit_sample(trial, OUT, rows ? rows : rows_for_work(shape, shape->keys, work),
                        compare_row, &tally, why) &&
           is_within_limit(&tally, trial, accuracy, why);
}
