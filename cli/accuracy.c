#include "accuracy.h"

#include "exact.h"
#include "inputs.h"
#include "plain.h"
#include "rows.h"

#include <math.h>

static Spot spot_of_query(const Trial *trial, int64_t sequence, Row row) {
    return (Spot){sequence, row.head, row.token - queries_of(trial, sequence).start, 0};
}

/* ---- Forward --------------------------------------------------------------------------------- */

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

static bool compare_output(const Trial *trial, int64_t sequence, Row row, void *tally, Text *why) {
    Estimate out[WIDEST_ROW] = {0};
    Strip strip = row_strip(trial, spot_of_query(trial, sequence, row));
    double exact_lse = exact_forward(&strip, out), magnitude = plain_forward(&strip, out);
    free_strip(&strip);
    tally_row(tally, trial, row, out);
    if (trial->spec.no_lse)
        return true;
    double lse = lse_at(trial, row), coarse_sum = trial->spec.quantized ? 0x1p-7 * magnitude : 0;
    double limit = isinf(exact_lse) ? 0 : 2e-6 * (1 + magnitude + fabs(exact_lse)) + coarse_sum;
    return lse == exact_lse || fabs(lse - exact_lse) <= limit ||
           failure(why, "lse is %.8g, not within %.2g of %.8g, at %s", lse, limit, exact_lse,
                   row_text(row).chars);
}

static bool output_is_accurate(const Trial *trial, int64_t rows, double work, Accuracy *accuracy,
                               Text *why) {
    const Shape *shape = &trial->spec.shape;
    Tally tally = {.which = OUT};
    return visit_all(trial, OUT, is_written, why) && visit_all(trial, OUT, lse_is_written, why) &&
           visit_sample(trial, OUT, rows ? rows : rows_for_work(shape, shape->keys, work),
                        compare_output, &tally, why) &&
           is_within_limit(&tally, trial, accuracy, why);
}

/* ---- Backward -------------------------------------------------------------------------------- */

/* Frees the strip. It adds nothing and fails if an LSE is so large that its rounding spoils the
 * weights: such gradients need only be finite. */
static bool add_gradients(Strip strip, GradientEstimates sums) {
    bool is_judged = true;
    for (int64_t i = 0; i < strip.queries; i++)
        is_judged &= isinf(strip.lse[i]) || fabsf(strip.lse[i]) <= 1e4F;
    if (is_judged) {
        exact_backward(&strip, sums);
        plain_backward(&strip, sums);
    }
    free_strip(&strip);
    return is_judged;
}

static bool compare_query(const Trial *trial, int64_t sequence, Row row, void *tally, Text *why) {
    (void)why;
    Estimate dq[WIDEST_ROW] = {0};
    Spot spot = spot_of_query(trial, sequence, row);
    if (add_gradients(row_strip(trial, spot), (GradientEstimates){.dq = dq}))
        tally_row(tally, trial, row, dq);
    return true;
}

/* The tallies are dK's and dV's. */
static bool compare_key(const Trial *trial, int64_t sequence, Row row, void *tallies, Text *why) {
    (void)why;
    const Shape *shape = &trial->spec.shape;
    Estimate dk[WIDEST_ROW] = {0}, dv[WIDEST_ROW] = {0};
    Spot spot = {sequence, row.head * (shape->heads / shape->kv_heads), 0,
                 row.token - keys_of(trial, sequence).start};
    if (add_gradients(column_strip(trial, spot), (GradientEstimates){.dk = dk, .dv = dv})) {
        tally_row(tallies, trial, row, dk);
        tally_row((Tally *)tallies + 1, trial, row, dv);
    }
    return true;
}

/* Of `count` things, those that an index of dbias stands for. */
static Interval served_by(const cattn_tensor *dbias, int axis, int64_t index, int64_t count) {
    return dbias->shape[axis] == 1 ? (Interval){0, count}
                                   : (Interval){index, smaller(index + 1, count)};
}

/* Returns how many rows of scores went into it. */
static int64_t compare_bias_row(const Trial *trial, Row row, Tally *tally) {
    const cattn_tensor *dbias = host_tensor(trial, DBIAS);
    Interval sequences = served_by(dbias, BATCH, row.batch, trial->spec.shape.batch);
    Interval heads = served_by(dbias, HEAD, row.head, trial->spec.shape.heads);
    Estimate sums[WIDEST_ROW] = {0};
    int64_t rows = 0;
    for (Spot spot = {.sequence = sequences.begin}; spot.sequence < sequences.end;
         spot.sequence++) {
        Interval queries =
            served_by(dbias, TOKEN, row.token, queries_of(trial, spot.sequence).length);
        for (spot.head = heads.begin; spot.head < heads.end; spot.head++)
            for (spot.query = queries.begin; spot.query < queries.end; spot.query++, rows++) {
                Strip strip = row_strip(trial, spot);
                add_gradients(strip, (GradientEstimates){.dbias = sums + strip.first_key});
            }
    }
    tally_row(tally, trial, row, sums);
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
    Estimate sum = {0};
    for (Spot spot = {.head = head}; spot.sequence < trial->spec.shape.batch; spot.sequence++)
        add_gradients(sink_strip(trial, spot), (GradientEstimates){.dsink = &sum});
    tally_row(tally, trial, (Row){0, 0, head}, &sum);
}

static bool gradients_are_accurate(const Trial *trial, int64_t rows, double work,
                                   Accuracy accuracy[GRADIENTS], Text *why) {
    enum { PASSES = 8 }; /* over a pair's rows, for each one that the forward's reference makes */
    const Shape *shape = &trial->spec.shape;
    int64_t rows_of_key = shape->queries * (shape->heads / shape->kv_heads);
    int64_t query_rows = rows ? rows : rows_for_work(shape, shape->keys, work / PASSES);
    Tally tallies[] = {
        {.which = DQ}, {.which = DK}, {.which = DV}, {.which = DBIAS}, {.which = DSINKS}};
    visit_sample(trial, DQ, query_rows, compare_query, tallies, why);
    visit_sample(trial, DK, rows ? rows : rows_for_work(shape, rows_of_key, work / PASSES),
                 compare_key, &tallies[DK - DQ], why);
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

bool is_accurate(const Trial *trial, int64_t rows, double work, Accuracy accuracy[GRADIENTS],
                 Text *why) {
    return (trial->is_backward ? gradients_are_accurate : output_is_accurate)(trial, rows, work,
                                                                              accuracy, why);
}
