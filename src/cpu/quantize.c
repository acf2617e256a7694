#include "cpu/quantize.h"

#include "base/fp8.h"
#include "cpu/tokens.h"

#include <math.h>

typedef struct Call {
    const Quantization *quantization;
    const Kernels *kernels;
} Call;

/* The fast Hadamard transform: each stage turns pairs (a, b) into (a + b, a - b). */
static void rotate(float *row, int32_t dim) {
    int32_t width = rotation_width(dim);
    float norm = 1 / sqrtf((float)width);
    for (int32_t column = 0; column < dim; column++)
        row[column] *= changes_sign(column) ? -norm : norm;
    for (int32_t distance = 1; distance < width; distance *= 2) {
        for (int32_t first = 0; first < dim; first += 2 * distance) {
            for (int32_t column = first; column < first + distance; column++) {
                float a = row[column], b = row[column + distance];
                row[column] = a + b;
                row[column + distance] = a - b;
            }
        }
    }
}

static void find_row(const Call *call, int32_t batch, int64_t token, int32_t head, FloatRow *row) {
    const cattn_tensor *input = &call->quantization->input;
    cattn_read_row(call->kernels, row, input, row_at(input, batch, token, head));
    if (call->quantization->rotate)
        rotate(row->columns, (int32_t)input->shape[DIM]);
    for (int64_t column = 0; column < input->shape[DIM]; column++)
        row->columns[column] = finite_or_nan(row->columns[column]);
}

/* Up the block for its scale, and down again, so that a block of one row is read once. */
static void quantize_head(const Call *call, int32_t batch, int32_t block, int32_t head) {
    const Quantization *q = call->quantization;
    int64_t first = (int64_t)block * q->scale_block, dim = q->input.shape[DIM];
    int64_t last = min64(first + q->scale_block, q->input.shape[TOKEN]) - 1, token = first;
    FloatRow row;
    float largest = 0;
    do {
        find_row(call, batch, token, head, &row);
        for (int64_t column = 0; column < dim; column++)
            largest = fabsf(row.columns[column]) > largest ? fabsf(row.columns[column]) : largest;
    } while (token++ < last);
    float scale = scale_for(largest), factor = 1 / scale;
    *(float *)row_at(&q->scale, batch, block, head) = scale;
    for (token = last; token >= first; token--) {
        if (token < last)
            find_row(call, batch, token, head, &row);
        for (int64_t column = 0; column < dim; column++)
            row.columns[column] *= factor;
        cattn_write_row(call->kernels, &q->out, row_at(&q->out, batch, token, head), &row);
    }
}

static void quantize_block(const void *argument, int32_t batch, int32_t block) {
    const Call *call = argument;
    for (int32_t head = 0; head < call->quantization->input.shape[HEAD]; head++)
        quantize_head(call, batch, block, head);
}

void cattn_cpu_quantize(const Quantization *q, const Kernels *kernels, const cattn_where *where) {
    const int64_t *shape = q->input.shape;
    cattn_for_each_token(&q->scale, min64(q->scale_block, shape[TOKEN]) * shape[HEAD] * shape[DIM],
                         quantize_block, &(Call){q, float_kernels(kernels)}, where);
}
