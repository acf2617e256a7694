/* A gradient's row is a sum over query-key pairs. Each is worked out twice: in double, and plainly,
 * with every step summed in fp32 and rounded to the inputs' dtype. */
#include "gradients.h"

#include "inputs.h"
#include "plain.h"
#include "rows.h"

#include <math.h>

/* Beyond this, the rounding of an LSE spoils the weights, and gradients need only be finite. */
static bool is_too_large(double lse) {
    return isfinite(lse) && fabs(lse) > 1e4;
}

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

/* The weight after dropout, and the derivatives with respect to the score and to q . k. */
typedef struct Pair {
    Value weight, dscore, dproduct;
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

static Pair differentiate(const Trial *trial, Spot spot, const Query *query, const Key *key) {
    const Shape *shape = &trial->spec.shape;
    Terms terms = has_terms(trial) ? terms_at(trial, spot) : NO_TERMS;
    if (terms.bias == -INFINITY)
        return (Pair){0};
    double scale = scale_of(shape), cap = shape->options.softcap;
    Value product = dot(query->q, key->k, shape->dim);
    double saturation = cap != 0 ? tanh(product.exact * scale / cap) : 0;
    double score =
        (cap != 0 ? cap * saturation : product.exact * scale) - terms.distance_term + terms.bias;
    cattn_dtype dtype = isinf(plain_score(product.plain, scale, 0, NO_TERMS, shape->dtype))
                            ? CATTN_F32
                            : shape->dtype;
    float plain = plain_score(product.plain, scale, cap, terms, dtype);
    Value weight = {exp(score - query->lse), narrowed(expf(plain - (float)query->lse), shape), 0};

    Value dweight = dot(query->dout, key->v, shape->value_dim);
    float pull = narrowed(dweight.plain * terms.share, shape) - query->delta.plain;
    Value dscore = {weight.exact * (dweight.exact * terms.share - query->delta.exact),
                    narrowed(weight.plain * pull, shape),
                    (float)weight.exact * dweight.size * terms.share};
    double slope = scale * (1 - saturation * saturation);
    return (Pair){
        {weight.exact * terms.share, narrowed(weight.plain * terms.share, shape), 0},
        dscore,
        {slope * dscore.exact, (float)slope * dscore.plain, (float)fabs(scale) * dscore.size}};
}

/* One row of a gradient, as its pairs are added. */
typedef struct Sum {
    Value columns[CATTN_MAX_DIM];
} Sum;

static void add_value(Value *sum, Value value, float factor) {
    sum->exact += value.exact * factor;
    sum->plain += value.plain * factor;
    sum->size += value.size * fabsf(factor);
}

static void add_term(Sum *sum, Value factor, const float *row, int64_t count) {
    for (int64_t c = 0; c < count; c++)
        add_value(&sum->columns[c], factor, row[c]);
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
        if (is_too_large(query.lse))
            return true;
        load_key(trial, (Row){keys.batch, keys.start + j, kv_head}, &key);
        Spot spot = {sequence, row.head, row.token - queries.start, j};
        add_term(&dq, differentiate(trial, spot, &query, &key).dproduct, key.k, shape->dim);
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
            if (is_too_large(query.lse))
                return true;
            Pair pair = differentiate(trial, (Spot){sequence, head, i, j}, &query, &key);
            add_term(&dk, pair.dproduct, query.q, shape->dim);
            add_term(&dv, pair.weight, query.dout, shape->value_dim);
        }
    }
    tally_sum((Tally *)tallies + (DK - DQ), trial, row, &dk);
    tally_sum((Tally *)tallies + (DV - DQ), trial, row, &dv);
    return true;
}

/* Of `count` things, those that an index of dbias stands for. */
static Interval served_by(const cattn_tensor *dbias, int axis, int64_t index, int64_t count) {
    return dbias->shape[axis] == 1 ? (Interval){0, count}
                                   : (Interval){index, smaller(index + 1, count)};
}

static void add_dscores(const Trial *trial, Spot spot, Sum *sum) {
    const Shape *shape = &trial->spec.shape;
    Place queries = queries_of(trial, spot.sequence), keys = keys_of(trial, spot.sequence);
    Interval seen = keys_of_query(shape, queries, keys, spot.query);
    int64_t kv_head = spot.head / (shape->heads / shape->kv_heads);
    Query query;
    Key key;
    load_query(trial, (Row){queries.batch, queries.start + spot.query, spot.head}, &query);
    for (spot.key = seen.begin; spot.key < seen.end; spot.key++) {
        load_key(trial, (Row){keys.batch, keys.start + spot.key, kv_head}, &key);
        add_value(&sum->columns[spot.key], differentiate(trial, spot, &query, &key).dscore, 1);
    }
}

/* Returns how many rows of scores went into it. */
static int64_t compare_bias_row(const Trial *trial, Row row, Tally *tally) {
    const cattn_tensor *dbias = host_tensor(trial, DBIAS);
    Interval sequences = served_by(dbias, BATCH, row.batch, trial->spec.shape.batch);
    Interval heads = served_by(dbias, HEAD, row.head, trial->spec.shape.heads);
    Sum sum = {0};
    int64_t rows = 0;
    for (Spot spot = {.sequence = sequences.begin}; spot.sequence < sequences.end;
         spot.sequence++) {
        Interval queries =
            served_by(dbias, TOKEN, row.token, queries_of(trial, spot.sequence).length);
        for (spot.head = heads.begin; spot.head < heads.end; spot.head++)
            for (spot.query = queries.begin; spot.query < queries.end; spot.query++, rows++)
                add_dscores(trial, spot, &sum);
    }
    tally_sum(tally, trial, row, &sum);
    return rows;
}

/* Goes through dbias in steps of a large prime, which would reach each of its rows once. */
static void compare_bias(const Trial *trial, int64_t rows_of_scores, Tally *tally) {
    const int64_t *shape = host_tensor(trial, DBIAS)->shape;
    int64_t count = shape[BATCH] * shape[TOKEN] * shape[HEAD];
    uint64_t state = ~trial->seed + trial->spec.shape.dtype;
    for (int64_t i = 0, index = random_below(&state, count); i < count && rows_of_scores > 0; i++) {
        index = (index + 1000003) % count;
        Row row = {index / shape[HEAD] / shape[TOKEN], index / shape[HEAD] % shape[TOKEN],
                   index % shape[HEAD]};
        rows_of_scores -= compare_bias_row(trial, row, tally);
    }
}

static void compare_sink(const Trial *trial, int64_t head, Tally *tally) {
    const Shape *shape = &trial->spec.shape;
    Sum sum = {0};
    for (int64_t sequence = 0; sequence < shape->batch; sequence++) {
        Place queries = queries_of(trial, sequence);
        for (int64_t i = 0; i < queries.length; i++) {
            Query query;
            load_query(trial, (Row){queries.batch, queries.start + i, head}, &query);
            double weight = exp(sink_of(trial, head) - query.lse);
            Value term = {weight * query.delta.exact,
                          narrowed((float)weight, shape) * query.delta.plain,
                          (float)weight * query.delta.size};
            add_value(sum.columns, term, -1);
        }
    }
    tally_sum(tally, trial, (Row){0, 0, head}, &sum);
}

bool gradients_are_accurate(const Trial *trial, int64_t rows, double work,
                            Accuracy accuracy[GRADIENTS], Text *why) {
    enum { PASSES = 8 }; /* over a pair's rows, for each one that the forward's reference makes */
    const Shape *shape = &trial->spec.shape;
    int64_t rows_of_key = shape->queries * (shape->heads / shape->kv_heads);
    int64_t query_rows = rows ? rows : rows_for_work(shape, shape->keys, work / PASSES);
    Tally tallies[] = {
        {.which = DQ}, {.which = DK}, {.which = DV}, {.which = DBIAS}, {.which = DSINKS}};
    visit_sample(trial, DQ, query_rows, compare_query, tallies, why);
    visit_sample(trial, DK, rows ? rows : rows_for_work(shape, rows_of_key, work / PASSES),
                 compare_key, tallies, why);
    if (trial->spec.bias.pattern)
        compare_bias(trial, query_rows, &tallies[DBIAS - DQ]);
    for (int64_t head = 0; trial->spec.sinks && head < shape->heads; head++)
        compare_sink(trial, head, &tallies[DSINKS - DQ]);

    for (size_t i = 0; i < COUNT(tallies); i++) {
        Accuracy unreported;
        if (host_tensor(trial, tallies[i].which)->dtype &&
            (!visit_all(trial, tallies[i].which, is_written, why) ||
             !is_within_limit(&tallies[i], trial, i < GRADIENTS ? &accuracy[i] : &unreported, why)))
            return false;
    }
    return true;
}
