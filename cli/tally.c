#include "tally.h"

#include "inputs.h"
#include "plain.h"
#include "rows.h"

#include <float.h>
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
    float got[WIDEST_ROW];
    load_row(tensor, row.batch, row.token, row.head, got);
    for (int64_t c = 0; c < tensor->shape[DIM]; c++)
        if (used ? !isfinite(got[c]) : got[c] != 0)
            return failure(why, "%s is %g, not %s, at %s, column %" PRId64, output_names[which],
                           got[c], used ? "a number" : "that of an unused token",
                           row_text(row).chars, c);
    return true;
}

/* The largest relative error of one rounding. */
static double roundoff(int32_t dtype) {
    return dtype == CATTN_F32 ? 0x1p-24 : dtype == CATTN_BF16 ? 0x1p-8 : 0x1p-11;
}

static void add_error(Errors *errors, double error, double relative) {
    errors->largest = fmax(errors->largest, fabs(error));
    errors->squares += error * error;
    errors->relative = fmax(errors->relative, relative);
}

void tally_row(Tally *tally, const Trial *trial, Row row, const Estimate *estimates) {
    const cattn_tensor *tensor = host_tensor(trial, tally->which);
    cattn_dtype dtype = trial->spec.shape.dtype;
    /* Below the normal range an error shrinks no further, and in fp32 it may be the whole number.
     */
    double least = dtype == CATTN_F16 ? 0x1p-14 : FLT_MIN / roundoff(dtype);
    float got[WIDEST_ROW];
    load_row(tensor, row.batch, row.token, row.head, got);
    tally->rows++;
    for (int64_t c = 0; c < tensor->shape[DIM]; c++) {
        Estimate x = estimates[c];
        double error = fabs(got[c] - x.exact), plain = fabs(rounded(x.plain, dtype) - x.exact);
        double rounding = roundoff(tensor->dtype) * fabs(x.exact);
        double size = sqrt(x.squares + x.exact * x.exact) + least;
        double relative = (error - rounding - x.slack) / size;
        if (error > tally->kernel.largest || relative > tally->kernel.relative) {
            Text element =
                text("%s is %.8g, not %.8g, at %s, column %" PRId64, output_names[tally->which],
                     got[c], x.exact, row_text(row).chars, c);
            if (error > tally->kernel.largest)
                tally->worst = element;
            if (relative > tally->kernel.relative)
                tally->worst_relative = element;
        }
        add_error(&tally->kernel, error, relative);
        add_error(&tally->plain, plain, (plain - rounding) / size);
        add_error(&tally->exact, x.exact, 0);
        tally->slack = fmax(tally->slack, x.slack);
    }
}

static bool holds(const Accuracy *accuracy, const Text *worst, Text *why) {
    return accuracy->error <= accuracy->limit ||
           failure(why, "the %s error is %.3g, above the limit of %.3g by a factor of %.3g; %s",
                   accuracy->measure, accuracy->error, accuracy->limit,
                   accuracy->error / accuracy->limit, worst->chars);
}

/* oracle/rule.py gives the reasons. */
bool is_within_limit(const Tally *tally, const Trial *trial, Accuracy *accuracy, Text *why) {
    const Case *spec = &trial->spec;
    const Errors *kernel = &tally->kernel, *plain = &tally->plain, *exact = &tally->exact;
    bool is_gradient = tally->which != OUT, is_fp32 = spec->shape.dtype == CATTN_F32;
    int32_t stored = host_tensor(trial, tally->which)->dtype;
    /* Rows of one key have a gradient of 0, to which no error can be relative. */
    if (is_fp32 && stored == CATTN_F32 && exact->largest >= tally->slack) {
        double size = exact->squares ? exact->squares : 1;
        double plain_l2 = sqrt(plain->squares / size), limit = 4 * plain_l2;
        if (spec->inputs == NORMAL && !spec->shape.options.has_scale)
            limit = (is_gradient ? 1e-5 : 2e-6) * fmax(1, sqrt((double)spec->shape.keys / 131072));
        *accuracy =
            (Accuracy){tally->rows, "relative L2", sqrt(kernel->squares / size), plain_l2, limit};
        return holds(accuracy, &tally->worst, why);
    }
    double times = is_gradient ? 3 : 2;
    double rounding = roundoff(stored) * exact->largest;
    *accuracy = (Accuracy){tally->rows, "largest", kernel->largest, plain->largest,
                           times * plain->largest + rounding + tally->slack};
    cattn_dtype precision = spec->quantized ? CATTN_BF16 : spec->shape.dtype;
    Accuracy by_row = {tally->rows, "row-by-row", kernel->relative, plain->relative,
                       times * fmax(plain->relative, 2 * roundoff(precision))};
    return holds(accuracy, &tally->worst, why) &&
           (is_fp32 || holds(&by_row, &tally->worst_relative, why));
}
