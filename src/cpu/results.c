#include "cpu/results.h"

#include <math.h>

static void find_lse(Scale scale, const QueryTile *tile, float lse[]) {
    for (int32_t i = 0; i < tile->rows; i++) {
        float sum = tile->row_sum[i];
        lse[i] = sum == 0 ? -INFINITY : (float)(tile->row_max[i] * scale.in_softmax + logf(sum));
    }
}

/* A sink touches no score and no weight, only a finished row's sum, so no kernel knows of it. */
static void add_sinks(const Head *head, Scale scale, QueryTile *tile, float lse[]) {
    const cattn_tensor *sinks = &head->problem->sinks;
    Row row = first_row_of(head, tile);
    for (int32_t i = 0; i < tile->rows; i++, row = next_row(head, row)) {
        double sink = load_element(row_at(sinks, 0, 0, row.head), sinks->dtype, 0);
        if (tile->row_sum[i] == 0) { /* it stays 0, which gives an output of 0 */
            lse[i] = (float)sink;
            continue;
        }
        /* Where the sum overflows, the keys have no weight that a float can hold. */
        double row_max = tile->row_max[i] * scale.in_softmax;
        float sum = tile->row_sum[i] + expf((float)(sink - row_max));
        lse[i] = (float)(isinf(sum) ? sink : row_max + logf(sum));
        tile->row_sum[i] = sum;
    }
}

void cattn_finish_rows(const Head *head, Scale scale, QueryTile *tile) {
    const Problem *problem = head->problem;
    float lse[MAX_TILE_ROWS] = {0};
    if (is_given(&problem->sinks))
        add_sinks(head, scale, tile, lse);
    else if (is_given(&problem->lse))
        find_lse(scale, tile, lse);
    if (is_given(&problem->lse)) {
        Rows rows;
        cattn_find_queries(head, tile, &problem->lse, &rows);
        for (int32_t i = 0; i < tile->rows; i++)
            *(float *)rows.at[i] = lse[i];
    }
}

float cattn_output_factor(const Head *head) {
    return dropout_factor(head->problem) * scale_of_sequence(head, &head->problem->v_scale);
}
