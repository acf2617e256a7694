#include "plain.h"

#include <float.h>
#include <math.h>

static float converted(float value, cattn_dtype dtype) {
    uint16_t narrow;
    if (dtype != CATTN_F32) {
        cattn_convert(&narrow, dtype, &value, CATTN_F32, 1);
        cattn_convert(&value, CATTN_F32, &narrow, dtype, 1);
    }
    return value;
}

float rounded(float value, cattn_dtype dtype) {
    float narrow = converted(value, dtype);
    return isinf(narrow) ? value : narrow;
}

typedef struct Dot {
    float sum, sizes, squares; /* of its terms */
} Dot;

static Dot dot(const float *a, const float *b, int64_t count) {
    Dot result = {0};
    for (int64_t c = 0; c < count; c++) {
        float term = a[c] * b[c];
        result.sum += term;
        result.sizes += fabsf(term);
        result.squares += term * term;
    }
    return result;
}

/* The bias is added in fp32, since 16 bits would lose a score beside a large one. */
static float score_of(const Strip *strip, int64_t pair, float product, cattn_dtype dtype) {
    float cap = (float)strip->shape->options.softcap;
    float score = converted(converted(product, dtype) * (float)scale_of(strip->shape), dtype);
    if (cap != 0)
        score = converted(cap * tanhf(score / cap), dtype);
    return strip->bias ? score + strip->bias[pair] : score;
}

static bool is_hidden(const Strip *strip, int64_t pair) {
    return strip->bias && strip->bias[pair] == -INFINITY;
}

/* Of a factor that a kernel rounds. Below the normal range its error shrinks no further. */
static double squared(const Strip *strip, double factor) {
    double size = fmax(fabs(factor), strip->shape->dtype == CATTN_F16 ? 0x1p-14 : 0x1p-100);
    return size * size;
}

static void add_terms(Estimate *sums, Estimate factor, const float *row, int64_t count) {
    for (int64_t c = 0; sums && c < count; c++) {
        sums[c].plain += factor.plain * row[c];
        sums[c].squares += factor.squares * row[c] * row[c];
        sums[c].slack += factor.slack * fabsf(row[c]);
    }
}

double plain_forward(const Strip *strip, Estimate *out) {
    int64_t dim = strip->shape->dim, value_dim = strip->shape->value_dim;
    float *scores = allocate((size_t)strip->keys * sizeof *scores), magnitude = 0;
    cattn_dtype dtype = strip->shape->dtype; /* or fp32, if that cannot hold the scores */
    for (int64_t j = 0; j < strip->keys; j++) {
        Dot product = dot(strip->q, strip->k + j * dim, dim);
        scores[j] = product.sum;
        magnitude = fmaxf(magnitude, product.sizes);
        if (!is_hidden(strip, j) && isinf(score_of(strip, j, product.sum, dtype)))
            dtype = CATTN_F32;
    }
    float row_max = fmaxf(strip->sink, -FLT_MAX);
    for (int64_t j = 0; j < strip->keys; j++) {
        scores[j] = score_of(strip, j, scores[j], dtype);
        row_max = fmaxf(row_max, scores[j]);
    }
    double row_sum = expf(strip->sink - row_max);
    for (int64_t j = 0; j < strip->keys; j++)
        row_sum += expf(scores[j] - row_max);
    for (int64_t j = 0; j < strip->keys; j++) {
        if (is_hidden(strip, j))
            continue;
        float weight = rounded(expf(scores[j] - row_max) / (float)row_sum, dtype);
        add_terms(out, (Estimate){.plain = weight, .squares = squared(strip, weight)},
                  strip->v + j * value_dim, value_dim);
    }
    free(scores);
    return fabs(scale_of(strip->shape)) * magnitude;
}

/* dS = P (dP - delta + dlse). It counts with the sizes of all three, since each may be rounded
 * before they cancel. */
static Estimate dscore_of(const Strip *strip, float weight, Dot dweight, Dot delta, float dlse) {
    cattn_dtype dtype = strip->shape->dtype;
    float size = hypotf(hypotf(dweight.sum, delta.sum), hypotf(sqrtf(delta.squares), dlse));
    return (Estimate){.plain =
                          rounded(weight * (rounded(dweight.sum, dtype) - delta.sum + dlse), dtype),
                      .squares = squared(strip, (double)weight * size),
                      .slack = 0x1p-22F * weight * dweight.sizes};
}

void plain_backward(const Strip *strip, GradientEstimates sums) {
    const Shape *shape = strip->shape;
    int64_t dim = shape->dim, value_dim = shape->value_dim;
    float scale = (float)scale_of(shape), cap = (float)shape->options.softcap, one = 1;
    for (int64_t i = 0; i < strip->queries; i++) {
        const float *q = strip->q + i * dim, *dout = strip->dout + i * value_dim;
        Dot delta = dot(dout, strip->out + i * value_dim, value_dim);
        float of_sink = rounded(expf(strip->sink - strip->lse[i]), shape->dtype);
        add_terms(sums.dsink,
                  dscore_of(strip, of_sink, (Dot){.sizes = delta.sizes}, delta, strip->dlse[i]),
                  &one, 1);
        for (int64_t j = 0, pair = i * strip->keys; j < strip->keys; j++, pair++) {
            if (is_hidden(strip, pair))
                continue;
            const float *k = strip->k + j * dim;
            float product = dot(q, k, dim).sum,
                  score = score_of(strip, pair, product, shape->dtype);
            score = isinf(score) ? score_of(strip, pair, product, CATTN_F32) : score;
            float weight = rounded(expf(score - strip->lse[i]), shape->dtype);
            Dot dweight = dot(dout, strip->v + j * value_dim, value_dim);
            Estimate dscore = dscore_of(strip, weight, dweight, delta, strip->dlse[i]);

            /* The size leaves out the soft cap's slope, whose error does not shrink with it. */
            float saturation = cap != 0 ? tanhf(product * scale / cap) : 0;
            Estimate dproduct = {.plain = dscore.plain * scale * (1 - saturation * saturation),
                                 .squares = dscore.squares * scale * scale,
                                 .slack = dscore.slack * fabsf(scale)};
            add_terms(sums.dq, dproduct, k, dim);
            add_terms(sums.dk, dproduct, q, dim);
            add_terms(sums.dv, (Estimate){.plain = weight, .squares = squared(strip, weight)}, dout,
                      value_dim);
            add_terms(sums.dbias ? sums.dbias + pair : NULL, dscore, &one, 1);
        }
    }
}
