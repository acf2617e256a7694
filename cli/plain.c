#include "plain.h"

#include "rows.h"
#include "shape.h"

#include <math.h>

float rounded(float value, cattn_dtype dtype) {
    uint16_t narrow;
    if (dtype != CATTN_F32) {
        cattn_convert(&narrow, dtype, &value, CATTN_F32, 1);
        cattn_convert(&value, CATTN_F32, &narrow, dtype, 1);
    }
    return value;
}

/* Writes the unscaled products[count], and returns the largest sum of their terms' sizes. */
static float multiply_keys(const cattn_attention *row, Interval seen, float *products) {
    float query[CATTN_MAX_DIM], key[CATTN_MAX_DIM], largest = 0;
    load_row(&row->q, 0, 0, 0, query);
    for (int64_t j = seen.begin; j < seen.end; j++) {
        float sum = 0, size = 0;
        load_row(&row->k, 0, j, 0, key);
        for (int64_t c = 0; c < row->q.shape[DIM]; c++) {
            sum += query[c] * key[c];
            size += fabsf(query[c] * key[c]);
        }
        products[j - seen.begin] = sum;
        largest = fmaxf(largest, size);
    }
    return largest;
}

/* Turns products into weights, in place. */
static void softmax(float *scores, int64_t count, float scale, cattn_dtype dtype) {
    /* Where the dtype cannot hold the scores, the yardstick is plain attention in fp32. */
    for (int64_t j = 0; j < count; j++)
        if (isinf(rounded(rounded(scores[j], dtype) * scale, dtype)))
            dtype = CATTN_F32;
    float row_max = -INFINITY;
    for (int64_t j = 0; j < count; j++) {
        scores[j] = rounded(rounded(scores[j], dtype) * scale, dtype);
        row_max = fmaxf(row_max, scores[j]);
    }
    double row_sum = 0;
    for (int64_t j = 0; j < count; j++) {
        scores[j] = expf(scores[j] - row_max);
        row_sum += scores[j];
    }
    for (int64_t j = 0; j < count; j++)
        scores[j] = rounded(scores[j] / (float)row_sum, dtype);
}

double plain_attention(const cattn_attention *row, float *out) {
    cattn_dtype dtype = (cattn_dtype)row->q.dtype;
    int64_t value_dim = row->v.shape[DIM];
    Interval seen = keys_seen(row, row->query_position, row->k.shape[TOKEN]);
    float *weights = allocate((size_t)(seen.end - seen.begin) * sizeof *weights);
    float largest = multiply_keys(row, seen, weights);
    softmax(weights, seen.end - seen.begin, (float)row->scale, dtype);

    float value[CATTN_MAX_DIM], total[CATTN_MAX_DIM] = {0};
    for (int64_t j = seen.begin; j < seen.end; j++) {
        load_row(&row->v, 0, j, 0, value);
        for (int64_t c = 0; c < value_dim; c++)
            total[c] += weights[j - seen.begin] * value[c];
    }
    for (int64_t c = 0; c < value_dim; c++)
        out[c] = rounded(total[c], dtype);
    free(weights);
    return fabs(row->scale) * largest;
}
