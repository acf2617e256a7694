#include "exact.h"

#include "rows.h"

#include <math.h>

static const cattn_where reference = {.size = sizeof reference, .backend = CATTN_REFERENCE};

static cattn_tensor rows_at(const float *data, int64_t rows, int64_t columns) {
    return cattn_dense(data, CATTN_F32, 1, rows, 1, columns);
}

static cattn_tensor scores_at(const float *data, int64_t queries, int64_t keys) {
    return cattn_dense(data, CATTN_F32, 1, 1, queries, keys);
}

static cattn_attention problem_of(const Strip *strip) {
    const Shape *shape = strip->shape;
    cattn_attention problem = {.size = sizeof problem,
                               .q = rows_at(strip->q, strip->queries, shape->dim),
                               .k = rows_at(strip->k, strip->keys, shape->dim),
                               .v = rows_at(strip->v, strip->keys, shape->value_dim),
                               .out = rows_at(strip->out, strip->queries, shape->value_dim),
                               .lse = scores_at(strip->lse, strip->queries, 1),
                               .scale = scale_of(shape),
                               .has_scale = true,
                               .softcap = shape->options.softcap};
    if (strip->bias)
        problem.bias = scores_at(strip->bias, strip->queries, strip->keys);
    if (strip->sink != -INFINITY)
        problem.sinks = scores_at(&strip->sink, 1, 1);
    return problem;
}

static void add_exact(Estimate *sums, const float *values, int64_t count) {
    for (int64_t i = 0; sums && i < count; i++)
        sums[i].exact += values[i];
}

float exact_forward(const Strip *strip, Estimate *out) {
    cattn_attention problem = problem_of(strip);
    if (cattn_forward(&problem, &reference) != CATTN_OK)
        quit(EXIT_FAILURE, "the reference failed: %s", cattn_last_error());
    add_exact(out, strip->out, strip->shape->value_dim);
    return strip->lse[0];
}

void exact_backward(const Strip *strip, GradientEstimates sums) {
    cattn_attention problem = problem_of(strip);
    cattn_gradients gradients = {.size = sizeof gradients,
                                 .dout =
                                     rows_at(strip->dout, strip->queries, strip->shape->value_dim),
                                 .dlse = scores_at(strip->dlse, strip->queries, 1),
                                 .dq = allocated_like(problem.q),
                                 .dk = allocated_like(problem.k),
                                 .dv = allocated_like(problem.v)};
    if (sums.dbias)
        gradients.dbias = allocated_like(problem.bias);
    if (sums.dsink)
        gradients.dsinks = allocated_like(problem.sinks);
    if (cattn_backward(&problem, &gradients, &reference) != CATTN_OK)
        quit(EXIT_FAILURE, "the reference failed: %s", cattn_last_error());

    const cattn_tensor results[] = {gradients.dq, gradients.dk, gradients.dv, gradients.dbias,
                                    gradients.dsinks};
    Estimate *const wanted[] = {sums.dq, sums.dk, sums.dv, sums.dbias, sums.dsink};
    for (size_t i = 0; i < COUNT(results); i++) {
        add_exact(wanted[i], results[i].data, results[i].shape[DIM]);
        free(results[i].data);
    }
}
