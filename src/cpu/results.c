#include "cpu/results.h"

#include "base/remainders.h"

static Lse lse_of_row(Scale scale, float row_max, float row_sum) {
    float log_sum = logf(row_sum);
    return lse_of((float)(row_max * scale.in_softmax + log_sum), rounded_score(scale, row_max),
                  log_sum);
}

static void find_lse(Scale scale, const QueryTile *tile, Lse lse[]) {
    for (int32_t i = 0; i < tile->rows; i++)
        lse[i] = tile->row_sum[i] == 0 ? (Lse){-INFINITY, 0}
                                       : lse_of_row(scale, tile->row_max[i], tile->row_sum[i]);
}

/* A sink touches no score and no weight, only a finished row's sum, so no kernel knows of it. */
static void add_sinks(const Head *head, Scale scale, QueryTile *tile, Lse lse[]) {
    Row row = first_row_of(head, tile);
    for (int32_t i = 0; i < tile->rows; i++, row = next_row(head, row)) {
        float sink = sink_of(head->problem, row.head);
        lse[i] = (Lse){sink, 0};
        if (tile->row_sum[i] == 0) /* it stays 0, which gives an output of 0 */
            continue;
        /* Where the sum overflows, the keys have no weight that a float can hold. */
        tile->row_sum[i] += weight_of_sink(scale, tile, i, sink);
        if (!isinf(tile->row_sum[i]))
            lse[i] = lse_of_row(scale, tile->row_max[i], tile->row_sum[i]);
    }
}

void cattn_store_per_row(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                         const float values[]) {
    Rows rows;
    cattn_find_queries(head, tile, tensor, &rows);
    for (int32_t i = 0; i < tile->rows; i++)
        *(float *)rows.at[i] = values[i];
}

void cattn_store_row_max(const Head *head, Scale scale, const QueryTile *tile,
                         const float maxima[]) {
    if (!is_given(&head->problem->row_max))
        return;
    float largest[MAX_TILE_ROWS];
    for (int32_t i = 0; i < tile->rows; i++) {
        float sum = tile->row_sum[i]; /* only this shows a score of NaN */
        largest[i] = sum == 0 ? -INFINITY : isnan(sum) ? sum : rounded_score(scale, maxima[i]);
    }
    cattn_store_per_row(head, tile, &head->problem->row_max, largest);
}

void cattn_finish_rows(const Head *head, Scale scale, QueryTile *tile) {
    const Problem *problem = head->problem;
    Lse lse[MAX_TILE_ROWS];
    if (is_given(&problem->sinks))
        add_sinks(head, scale, tile, lse);
    else if (is_given(&problem->lse))
        find_lse(scale, tile, lse);
    if (!is_given(&problem->lse))
        return;
    Rows rows;
    cattn_find_queries(head, tile, &problem->lse, &rows);
    for (int32_t i = 0; i < tile->rows; i++)
        *(float *)rows.at[i] = lse[i].value;
    if (!is_given(&problem->lse_remainder))
        return;
    cattn_find_queries(head, tile, &problem->lse_remainder, &rows);
    for (int32_t i = 0; i < tile->rows; i++)
        *(float *)rows.at[i] = lse[i].remainder;
}

const Rows *cattn_find_out_remainders(const Head *head, const QueryTile *tile, Rows *rows) {
    if (!is_given(&head->problem->out_remainder))
        return NULL;
    cattn_find_queries(head, tile, &head->problem->out_remainder, rows);
    return rows;
}

float cattn_output_factor(const Head *head) {
    return dropout_factor(head->problem) * scale_of_sequence(head, &head->problem->v_scale);
}
