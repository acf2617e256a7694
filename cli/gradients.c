/* A gradient's row is a sum over query-key pairs. Each is worked out twice: in double, and plainly,
 * with every step summed in fp32 and rounded to the inputs' dtype. */
#include "gradients.h"

#include "plain.h"
#include "rows.h"

#include <math.h>

/* Beyond it, the rounding of an LSE spoils the weights, and gradients need only be finite. */
#define LARGEST_LSE 1e4

/* A number in double, its plain counterpart, and the sum of its terms' sizes. */
typedef struct Value {
    double exact;
    float plain, size;
} Value;

typedef struct Query {
    float q[CATTN_MAX_DIM], dout[CATTN_MAX_DIM];
    double lse;
    Value delta;
} Query;

typedef struct Key {
    float k[CATTN_MAX_DIM], v[CATTN_MAX_DIM];
} Key;

/* The weight, and the derivative with respect to q . k. */
typedef struct Pair {
    Value weight, dproduct;
} Pair;

static Value dot(const float *a, const float *b, int64_t count) {
    Value sum = {0};
    for (int64_t c = 0; c < count; c++) {
        sum.exact += (double)a[c] * b[c];
        sum.plain += a[c] * b[c];
        sum.size += fabsf(a[c] * b[c]);
    }
    return sum;
}

static void load_query(const Trial *trial, Row row, Query *query) {
    const cattn_gradients *gradients = &trial->host_gradients;
    float out[CATTN_MAX_DIM], lse, dlse = 0;
    load_row(&trial->host.q, row.batch, row.token, row.head, query->q);
    load_row(&gradients->dout, row.batch, row.token, row.head, query->dout);
    load_row(&trial->host.out, row.batch, row.token, row.head, out);
    load_row(&trial->host.lse, row.batch, row.head, row.token, &lse);
    if (trial->spec.dlse)
        load_row(&gradients->dlse, row.batch, row.head, row.token, &dlse);
    query->lse = lse;
    query->delta = dot(query->dout, out, trial->spec.shape.value_dim);
    query->delta.exact -= dlse;
    query->delta.plain -= dlse;
}

static void load_key(const Trial *trial, Row row, Key *key) {
    load_row(&trial->host.k, row.batch, row.token, row.head, key->k);
    load_row(&trial->host.v, row.batch, row.token, row.head, key->v);
}

/* What the dtype cannot hold stays in fp32. */
static float narrowed(float value, const Shape *shape) {
    float narrow = rounded(value, shape->dtype);
    return isinf(narrow) ? value : narrow;
}

static Pair differentiate(const Shape *shape, const Query *query, const Key *key) {
    double scale = scale_of(shape);
    Value product = dot(query->q, key->k, shape->dim);
    float score = narrowed(narrowed(product.plain, shape) * (float)scale, shape);
    Value weight = {exp(product.exact * scale - query->lse),
                    narrowed(expf(score - (float)query->lse), shape), 0};

    Value dweight = dot(query->dout, key->v, shape->value_dim);
    float dscore = weight.plain * (narrowed(dweight.plain, shape) - query->delta.plain);
    Value dproduct = {scale * weight.exact * (dweight.exact - query->delta.exact),
                      (float)scale * narrowed(dscore, shape),
                      (float)(fabs(scale) * weight.exact * dweight.size)};
    return (Pair){weight, dproduct};
}

/* One row of a gradient, as its pairs are added. */
typedef struct Sum {
    Value columns[CATTN_MAX_DIM];
} Sum;

static void add_term(Sum *sum, Value factor, const float *row, int64_t count) {
    for (int64_t c = 0; c < count; c++) {
        sum->columns[c].exact += factor.exact * row[c];
        sum->columns[c].plain += factor.plain * row[c];
        sum->columns[c].size += factor.size * fabsf(row[c]);
    }
}

static void tally_sum(Tally *tally, const Trial *trial, Row row, const Sum *sum) {
    float expected[CATTN_MAX_DIM], plain[CATTN_MAX_DIM];
    for (int64_t c = 0; c < host_tensor(trial, tally->which)->shape[DIM]; c++) {
        expected[c] = (float)sum->columns[c].exact;
        plain[c] = narrowed(sum->columns[c].plain, &trial->spec.shape);
        tally->cancellation = fmax(tally->cancellation, 0x1p-22 * sum->columns[c].size);
    }
    tally_row(tally, trial, row, expected, plain);
}

static Interval keys_of_query(const Shape *shape, Place queries, Place keys, int64_t query) {
    int64_t position = position_of(&shape->options, query, queries.length, keys.length);
    return keys_seen(&shape->options, position, keys.length);
}

static bool compare_query(const Trial *trial, int64_t sequence, Row row, void *tallies, Text *why) {
    (void)why;
    const Shape *shape = &trial->spec.shape;
    Place queries = queries_of(trial, sequence), keys = keys_of(trial, sequence);
    Interval seen = keys_of_query(shape, queries, keys, row.token - queries.start);
    int64_t kv_head = row.head / (shape->heads / shape->kv_heads);
    Query query;
    Key key;
    Sum dq = {0};
    load_query(trial, row, &query);
    for (int64_t j = seen.begin; j < seen.end; j++) {
        if (fabs(query.lse) > LARGEST_LSE)
            return true;
        load_key(trial, (Row){keys.batch, keys.start + j, kv_head}, &key);
        add_term(&dq, differentiate(shape, &query, &key).dproduct, key.k, shape->dim);
    }
    tally_sum(tallies, trial, row, &dq);
    return true;
}

static bool compare_key(const Trial *trial, int64_t sequence, Row row, void *tallies, Text *why) {
    (void)why;
    const Shape *shape = &trial->spec.shape;
    Place queries = queries_of(trial, sequence), keys = keys_of(trial, sequence);
    int64_t group = shape->heads / shape->kv_heads, j = row.token - keys.start;
    Query query;
    Key key;
    Sum dk = {0}, dv = {0};
    load_key(trial, row, &key);
    for (int64_t i = 0; i < queries.length; i++) {
        Interval seen = keys_of_query(shape, queries, keys, i);
        if (j < seen.begin || j >= seen.end)
            continue;
        for (int64_t head = row.head * group; head < (row.head + 1) * group; head++) {
            load_query(trial, (Row){queries.batch, queries.start + i, head}, &query);
            if (fabs(query.lse) > LARGEST_LSE)
                return true;
            Pair pair = differentiate(shape, &query, &key);
            add_term(&dk, pair.dproduct, query.q, shape->dim);
            add_term(&dv, pair.weight, query.dout, shape->value_dim);
        }
    }
    tally_sum((Tally *)tallies + (DK - DQ), trial, row, &dk);
    tally_sum((Tally *)tallies + (DV - DQ), trial, row, &dv);
    return true;
}

bool gradients_are_accurate(const Trial *trial, int64_t rows, double work,
                            Accuracy accuracy[GRADIENTS], Text *why) {
    enum { PASSES = 8 }; /* over a pair's rows, for each one that the forward's reference makes */
    const Shape *shape = &trial->spec.shape;
    int64_t rows_of_key = shape->queries * (shape->heads / shape->kv_heads);
    Tally tallies[GRADIENTS] = {{.which = DQ}, {.which = DK}, {.which = DV}};
    visit_sample(trial, DQ, rows ? rows : rows_for_work(shape, shape->keys, work / PASSES),
                 compare_query, tallies, why);
    visit_sample(trial, DK, rows ? rows : rows_for_work(shape, rows_of_key, work / PASSES),
                 compare_key, tallies, why);
    for (int i = 0; i < GRADIENTS; i++)
        if (!visit_all(trial, tallies[i].which, is_written, why) ||
            !is_within_limit(&tallies[i], trial, &accuracy[i], why))
            return false;
    return true;
}
