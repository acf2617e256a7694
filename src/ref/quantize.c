/* Quantising as a reader would write it, with the rotation as a matrix, in double. */
#include "base/fp8.h"
#include "ref/access.h"
#include "ref/reference.h"

#include <math.h>

static double rotated(const Quantization *q, int32_t batch, int32_t token, int32_t head,
                      int32_t column) {
    if (!q->rotate)
        return element(&q->input, batch, token, head, column);
    int32_t width = rotation_width((int32_t)q->input.shape[DIM]), first = column - column % width;
    double sum = 0;
    for (int32_t c = first; c < first + width; c++) {
        bool is_negative = __builtin_parity((c - first) & column) != changes_sign(c);
        sum += (is_negative ? -1 : 1) * element(&q->input, batch, token, head, c);
    }
    return sum / sqrt(width);
}

static void quantize_block(const Quantization *q, int32_t batch, int32_t block, int32_t head) {
    int32_t first = block * q->scale_block, dim = (int32_t)q->input.shape[DIM];
    int64_t end = min64((int64_t)first + q->scale_block, q->input.shape[TOKEN]);
    double largest = 0, row[CATTN_MAX_CACHE_DIM] = {0};
    for (int32_t token = first; token < end; token++)
        for (int32_t c = 0; c < dim; c++)
            largest = fmax(largest, fabsf(finite_or_nan((float)rotated(q, batch, token, head, c))));
    double scale = scale_for((float)largest);
    store_row(&q->scale, batch, block, head, &scale, 1);
    for (int32_t token = first; token < end; token++) {
        for (int32_t c = 0; c < dim; c++)
            row[c] = finite_or_nan((float)rotated(q, batch, token, head, c));
        store_row(&q->out, batch, token, head, row, 1 / scale);
    }
}

cattn_status cattn_reference_quantize(const Quantization *q, const cattn_where *where) {
    (void)where;
    for (int32_t batch = 0; batch < q->scale.shape[BATCH]; batch++)
        for (int32_t block = 0; block < q->scale.shape[TOKEN]; block++)
            for (int32_t head = 0; head < q->scale.shape[HEAD]; head++)
                quantize_block(q, batch, block, head);
    return CATTN_OK;
}
