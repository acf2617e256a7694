#include "plain.h"

#include "rows.h"
#include "shape.h"

#include <float.h>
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
    float query[CATTN_MAX_CACHE_DIM], key[CATTN_MAX_CACHE_DIM], largest = 0;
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

float plain_score(float product, double scale, double softcap, Terms terms, cattn_dtype dtype) {
    float score = rounded(rounded(product, dtype) * (float)scale, dtype);
    if (softcap != 0)
        score = rounded((float)softcap * tanhf(score / (float)softcap), dtype);
    if (terms.distance_term != 0 || terms.bias != 0)
        score = rounded(score - (float)terms.distance_term + terms.bias, dtype);
    return score;
}

/* Turns products into weights, in place. */
static void softmax(const cattn_attention *row, const Terms *terms, float sink, float *scores,
                    int64_t count) {
    /* Where the dtype cannot hold the scores, the yardstick is plain attention in fp32. */
    cattn_dtype dtype = (cattn_dtype)row->q.dtype;
    for (int64_t j = 0; j < count; j++)
        if (isinf(plain_score(scores[j], row->scale, 0, NO_TERMS, dtype)))
            dtype = CATTN_F32;
    float row_max = fmaxf(sink, -FLT_MAX);
    for (int64_t j = 0; j < count; j++) {
        scores[j] =
            plain_score(scores[j], row->scale, row->softcap, terms ? terms[j] : NO_TERMS, dtype);
        row_max = fmaxf(row_max, scores[j]);
    }
    double row_sum = expf(sink - row_max);
    for (int64_t j = 0; j < count; j++) {
        scores[j] = expf(scores[j] - row_max);
        row_sum += scores[j];
    }
    for (int64_t j = 0; j < count && row_sum > 0; j++)
        scores[j] = rounded(scores[j] / (float)row_sum * (terms ? terms[j].share : 1), dtype);
}

double plain_attention(const cattn_attention *row, const Terms *terms, float sink, float *out) {
    cattn_dtype dtype = (cattn_dtype)row->q.dtype;
    int64_t value_dim = row->v.shape[DIM];
    Interval seen = keys_seen(row, row->query_position, row->k.shape[TOKEN]);
    float *weights = allocate((size_t)(seen.end - seen.begin) * sizeof *weights);
    float largest = multiply_keys(row, seen, weights);
    softmax(row, terms ? terms + seen.begin : NULL, sink, weights, seen.end - seen.begin);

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
