#include "accuracy.h"

#include "inputs.h"
#include "plain.h"
#include "rows.h"

#include <inttypes.h>
#include <math.h>

/* A row of the output, by its indices in the tensor. */
typedef struct Row {
    int64_t batch, token, head;
} Row;

typedef struct Errors {
    double largest, squares;
} Errors;

typedef struct Tally {
    int64_t rows;
    Errors kernel, plain, expected; /* the last is of the reference against 0: its size */
    Text worst;
} Tally;

static Text row_text(Row row) {
    return text("batch %" PRId64 ", token %" PRId64 ", head %" PRId64, row.batch, row.token,
                row.head);
}

static float lse_at(const Trial *trial, Row row) {
    return *(const float *)row_address(&trial->host.lse, row.batch, row.head, row.token);
}

static bool is_used(const Trial *trial, Row row) {
    if (trial->spec.q.packing == DENSE)
        return true;
    for (int64_t sequence = 0; sequence < trial->spec.shape.batch; sequence++) {
        Place place = queries_of(trial, sequence);
        if (place.batch == row.batch && row.token >= place.start &&
            row.token < place.start + place.length)
            return true;
    }
    return false;
}

static bool row_is_written(const Trial *trial, Row row, Text *why) {
    bool used = is_used(trial, row);
    const char *expected = used ? "a number" : "that of an unused query";
    float out[CATTN_MAX_DIM];
    load_row(&trial->host.out, row.batch, row.token, row.head, out);
    for (int64_t c = 0; c < trial->spec.shape.value_dim; c++)
        if (used ? !isfinite(out[c]) : out[c] != 0)
            return failure(why, "out is %g, not %s, at %s, column %" PRId64, out[c], expected,
                           row_text(row).chars, c);
    float lse = trial->spec.no_lse ? -INFINITY : lse_at(trial, row);
    if (lse != -INFINITY && !(used && isfinite(lse)))
        return failure(why, "lse is %g, not %s, at %s", lse, expected, row_text(row).chars);
    return true;
}

static bool all_rows_are_written(const Trial *trial, Text *why) {
    const int64_t *shape = trial->host.out.shape;
    for (Row row = {0}; row.batch < shape[BATCH]; row.batch++)
        for (row.token = 0; row.token < shape[TOKEN]; row.token++)
            for (row.head = 0; row.head < shape[HEAD]; row.head++)
                if (!row_is_written(trial, row, why))
                    return false;
    return true;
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
    if (!alone.has_scale)
        alone.scale = 1 / sqrt((double)shape->dim);
    return alone;
}

static void add_error(Errors *errors, double error) {
    errors->largest = fmax(errors->largest, fabs(error));
    errors->squares += error * error;
}

static bool compare_row(const Trial *trial, int64_t sequence, Row row, Tally *tally, Text *why) {
    int64_t value_dim = trial->spec.shape.value_dim;
    float got[CATTN_MAX_DIM], plain[CATTN_MAX_DIM];
    float expected[CATTN_MAX_DIM] = {0}, expected_lse = 0;
    cattn_attention alone = isolate(trial, sequence, row);
    alone.out = cattn_dense(expected, CATTN_F32, 1, 1, 1, value_dim);
    alone.lse = cattn_dense(&expected_lse, CATTN_F32, 1, 1, 1, 1);
    const cattn_where reference = {.size = sizeof reference, .backend = CATTN_REFERENCE};
    if (cattn_forward(&alone, &reference) != CATTN_OK)
        return failure(why, "the reference failed: %s", cattn_last_error());
    double score_size = plain_attention(&alone, plain);
    load_row(&trial->host.out, row.batch, row.token, row.head, got);

    tally->rows++;
    for (int64_t c = 0; c < value_dim; c++) {
        double error = (double)got[c] - expected[c];
        if (fabs(error) > tally->kernel.largest)
            tally->worst = text("out is %.8g, not %.8g, at %s, column %" PRId64, got[c],
                                expected[c], row_text(row).chars, c);
        add_error(&tally->kernel, error);
        add_error(&tally->plain, (double)plain[c] - expected[c]);
        add_error(&tally->expected, expected[c]);
    }
    if (trial->spec.no_lse)
        return true;
    double lse = lse_at(trial, row);
    double limit = isinf(expected_lse) ? 0 : 2e-6 * (1 + score_size + fabsf(expected_lse));
    return lse == expected_lse || fabs(lse - expected_lse) <= limit ||
           failure(why, "lse is %.8g, not within %.2g of %.8g, at %s", lse, limit, expected_lse,
                   row_text(row).chars);
}

/* The i-th of `samples` indices below `count`: the first, the last, and one at random from each
 * equal part between. With as many samples as indices, that is each one. */
static int64_t sample(int64_t i, int64_t samples, int64_t count, uint64_t *state) {
    if (i == samples - 1)
        return count - 1;
    double part = (double)count / (double)samples;
    return i ? (int64_t)((double)i * part) + random_below(state, (int64_t)part) : 0;
}

static bool compare_rows(const Trial *trial, int64_t rows, Tally *tally, Text *why) {
    const Shape *shape = &trial->spec.shape;
    uint64_t state = ~trial->seed + shape->dtype; /* each dtype looks at other rows */
    int64_t sequences = smaller(shape->batch, larger(rows / 2, 1));
    for (int64_t s = 0; s < sequences; s++) {
        int64_t sequence = sample(s, sequences, shape->batch, &state);
        Place queries = queries_of(trial, sequence);
        int64_t count = queries.length * shape->heads, samples = smaller(count, rows / sequences);
        for (int64_t i = 0; i < samples; i++) {
            int64_t index = sample(i, samples, count, &state);
            Row row = {queries.batch, queries.start + index / shape->heads, index % shape->heads};
            if (!compare_row(trial, sequence, row, tally, why))
                return false;
        }
    }
    return true;
}

static Accuracy apply_rule(const Trial *trial, const Tally *tally) {
    const Case *spec = &trial->spec;
    if (spec->shape.dtype != CATTN_F32) {
        static const double rounding[] = {
            [CATTN_F32] = 0x1p-24, [CATTN_BF16] = 0x1p-8, [CATTN_F16] = 0x1p-11};
        double one_rounding = rounding[trial->host.out.dtype] * tally->expected.largest;
        return (Accuracy){tally->rows, "largest", tally->kernel.largest, tally->plain.largest,
                          2 * tally->plain.largest + one_rounding};
    }
    double size = tally->expected.squares ? tally->expected.squares : 1;
    double plain = sqrt(tally->plain.squares / size);
    bool normal = spec->inputs == NORMAL && !spec->shape.options.has_scale;
    return (Accuracy){tally->rows, "relative L2", sqrt(tally->kernel.squares / size), plain,
                      normal ? 2e-6 * fmax(1, sqrt((double)spec->shape.keys / 131072)) : 4 * plain};
}

int64_t rows_for_work(const Trial *trial, double work) {
    enum { OVERHEAD = 2000 }; /* of a call, in multiplications */
    const Shape *shape = &trial->spec.shape;
    int64_t per_row = shape->keys * (shape->dim + shape->value_dim) + OVERHEAD;
    return larger((int64_t)(work / (double)per_row), 4);
}

bool is_accurate(const Trial *trial, int64_t rows, Accuracy *accuracy, Text *why) {
    Tally tally = {0};
    if (!all_rows_are_written(trial, why) || !compare_rows(trial, rows, &tally, why))
        return false;
    *accuracy = apply_rule(trial, &tally);
    return accuracy->error <= accuracy->limit ||
           failure(why, "the %s error is %.3g, above the limit of %.3g; %s", accuracy->measure,
                   accuracy->error, accuracy->limit, tally.worst.chars);
}
