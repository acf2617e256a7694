#include "tally.h"

#include "inputs.h"
#include "rows.h"

#include <inttypes.h>
#include <math.h>

Text row_text(Row row) {
    return text("batch %" PRId64 ", token %" PRId64 ", head %" PRId64, row.batch, row.token,
                row.head);
}

static bool is_of_keys(int which) {
    return which == DK || which == DV;
}

static Place place_in(const Trial *trial, int which, int64_t sequence) {
    return is_of_keys(which) ? keys_of(trial, sequence) : queries_of(trial, sequence);
}

bool is_used(const Trial *trial, int which, Row row) {
    if (which == DBIAS || which == DSINKS)
        return true;
    if ((is_of_keys(which) ? trial->spec.k : trial->spec.q).packing == DENSE)
        return true;
    for (int64_t sequence = 0; sequence < trial->spec.shape.batch; sequence++) {
        Place place = place_in(trial, which, sequence);
        if (place.batch == row.batch && row.token >= place.start &&
            row.token < place.start + place.length)
            return true;
    }
    return false;
}

bool visit_all(const Trial *trial, int which, VisitRow *visit, Text *why) {
    const int64_t *shape = host_tensor(trial, which)->shape;
    for (Row row = {0}; row.batch < shape[BATCH]; row.batch++)
        for (row.token = 0; row.token < shape[TOKEN]; row.token++)
            for (row.head = 0; row.head < shape[HEAD]; row.head++)
                if (!visit(trial, which, row, why))
                    return false;
    return true;
}

/* The i-th of `samples` indices below `count`: the first, the last, and one at random from each
 * equal part between. With as many samples as indices, that is each one. */
static int64_t sample(int64_t i, int64_t samples, int64_t count, uint64_t *state) {
    if (i == samples - 1)
        return count - 1;
    double part = (double)count / (double)samples;
    return i ? (int64_t)((double)i * part) + random_below(state, (int64_t)part) : 0;
}

bool visit_sample(const Trial *trial, int which, int64_t rows, VisitSample *visit, void *context,
                  Text *why) {
    const Shape *shape = &trial->spec.shape;
    uint64_t state = ~trial->seed + shape->dtype; /* each dtype looks at other rows */
    int64_t sequences = smaller(shape->batch, larger(rows / 2, 1));
    int64_t heads = host_tensor(trial, which)->shape[HEAD];
    for (int64_t s = 0; s < sequences; s++) {
        int64_t sequence = sample(s, sequences, shape->batch, &state);
        Place place = place_in(trial, which, sequence);
        int64_t count = place.length * heads, samples = smaller(count, rows / sequences);
        for (int64_t i = 0; i < samples; i++) {
            int64_t index = sample(i, samples, count, &state);
            Row row = {place.batch, place.start + index / heads, index % heads};
            if (!visit(trial, sequence, row, context, why))
                return false;
        }
    }
    return true;
}

int64_t rows_for_work(const Shape *shape, int64_t pairs, double work) {
    enum { OVERHEAD = 2000, FEWEST_ROWS = 4 }; /* the first is of a row, in multiplications */
    double per_row = (double)pairs * (double)(shape->dim + shape->value_dim) + OVERHEAD;
    return larger((int64_t)(work / per_row), FEWEST_ROWS);
}

bool is_written(const Trial *trial, int which, Row row, Text *why) {
    const cattn_tensor *tensor = host_tensor(trial, which);
    bool used = is_used(trial, which, row);
    float got[CATTN_MAX_DIM];
    load_row(tensor, row.batch, row.token, row.head, got);
    for (int64_t c = 0; c < tensor->shape[DIM]; c++)
        if (used ? !isfinite(got[c]) : got[c] != 0)
            return failure(why, "%s is %g, not %s, at %s, column %" PRId64, output_names[which],
                           got[c], used ? "a number" : "that of an unused token",
                           row_text(row).chars, c);
    return true;
}

static void add_error(Errors *errors, double error) {
    errors->largest = fmax(errors->largest, fabs(error));
    errors->squares += error * error;
}

void tally_row(Tally *tally, const Trial *trial, Row row, const float *expected,
               const float *plain) {
    const cattn_tensor *tensor = host_tensor(trial, tally->which);
    float got[CATTN_MAX_DIM];
    load_row(tensor, row.batch, row.token, row.head, got);
    tally->rows++;
    for (int64_t c = 0; c < tensor->shape[DIM]; c++) {
        double error = (double)got[c] - expected[c];
        if (fabs(error) > tally->kernel.largest)
            tally->worst =
                text("%s is %.8g, not %.8g, at %s, column %" PRId64, output_names[tally->which],
                     got[c], expected[c], row_text(row).chars, c);
        add_error(&tally->kernel, error);
        add_error(&tally->plain, (double)plain[c] - expected[c]);
        add_error(&tally->expected, expected[c]);
    }
}

static Accuracy apply_rule(const Tally *tally, const Trial *trial) {
    const Case *spec = &trial->spec;
    bool is_gradient = tally->which != OUT;
    /* Rows of one key have a gradient of 0, to which no error can be relative. */
    if (spec->shape.dtype != CATTN_F32 || tally->expected.largest < tally->cancellation) {
        static const double rounding[] = {
            [CATTN_F32] = 0x1p-24, [CATTN_BF16] = 0x1p-8, [CATTN_F16] = 0x1p-11};
        double one_rounding =
            rounding[host_tensor(trial, tally->which)->dtype] * tally->expected.largest;
        double limit =
            (is_gradient ? 3 : 2) * tally->plain.largest + one_rounding + tally->cancellation;
        return (Accuracy){tally->rows, "largest", tally->kernel.largest, tally->plain.largest,
                          limit};
    }
    double size = tally->expected.squares ? tally->expected.squares : 1;
    double plain = sqrt(tally->plain.squares / size), limit = 4 * plain;
    if (spec->inputs == NORMAL && !spec->shape.options.has_scale)
        limit = (is_gradient ? 1e-5 : 2e-6) * fmax(1, sqrt((double)spec->shape.keys / 131072));
    return (Accuracy){tally->rows, "relative L2", sqrt(tally->kernel.squares / size), plain, limit};
}

bool is_within_limit(const Tally *tally, const Trial *trial, Accuracy *accuracy, Text *why) {
    *accuracy = apply_rule(tally, trial);
    return accuracy->error <= accuracy->limit ||
           failure(why, "the %s error is %.3g, above the limit of %.3g; %s", accuracy->measure,
                   accuracy->error, accuracy->limit, tally->worst.chars);
}
