#include "cpu/overflow.h"

#include <math.h>

float cattn_headroom(const Head *head, Scale scale) {
    return (float)(log(2.0 * (head->seen.end - head->seen.begin)) / scale.in_softmax);
}

/* A row_sum of NaN comes from the scores, and another pass would not change it. */
static bool has_overflowed(float row_sum, const float *output, int64_t columns, int64_t stride) {
    for (int64_t column = 0; row_sum > 0 && column < columns; column++)
        if (!isfinite(output[column * stride]))
            return true;
    return false;
}

void cattn_restart_overflowed_rows(const Head *head, Scale scale, QueryTile *tile,
                                   int64_t row_stride, int64_t column_stride) {
    for (int32_t i = 0; i < MAX_TILE_ROWS; i++) {
        bool needs_headroom =
            i < tile->rows && has_overflowed(tile->row_sum[i], tile->output + i * row_stride,
                                             head->problem->value_dim, column_stride);
        tile->row_max[i] =
            needs_headroom ? tile->row_max[i] + cattn_headroom(head, scale) : -INFINITY;
        tile->row_sum[i] = 0;
    }
    tile->has_output = false;
    tile->is_restarted = true;
}
