#include "cpu/results.h"

#include "cpu/sinks.h"

#include <math.h>

static void find_lse(Scale scale, const QueryTile *tile, float lse[]) {
    for (int32_t i = 0; i < tile->rows; i++) {
        float sum = tile->row_sum[i];
        lse[i] = sum == 0 ? -INFINITY : (float)(tile->row_max[i] * scale.in_softmax + logf(sum));
    }
}

void cattn_finish_rows(const Head *head, Scale scale, QueryTile *tile) {
    const Problem *problem = head->problem;
    float lse[MAX_TILE_ROWS] = {0};
    if (is_given(&problem->sinks))
        cattn_add_sinks(head, scale, tile, lse);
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
