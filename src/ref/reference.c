/* Attention as a reader would write it: one query at a time, in double. It states the rules of
 * visibility again, key by key, so that it can catch a mistake in the ranges that the kernels use.
 */
#include "base/backend.h"

#include <math.h>
#include <stdio.h>

static bool is_visible(const Visibility *rules, Span queries, Span keys, int64_t query,
                       int64_t key) {
    int64_t position =
        query + (rules->has_position ? rules->position : keys.length - queries.length);
    if (rules->left != UNBOUNDED && key < position - rules->left)
        return false;
    if (rules->right != UNBOUNDED && key > position + rules->right)
        return false;
    return !rules->chunk || (position >= 0 && key / rules->chunk == position / rules->chunk);
}

static Span locate(const Sequences *side, int32_t sequence) {
    Span span = {.batch = sequence, .length = side->tokens};
    if (side->offsets)
        span = (Span){.start = side->offsets[sequence],
                      .length = side->offsets[sequence + 1] - side->offsets[sequence]};
    if (side->lengths)
        span.length = side->lengths[sequence];
    return span;
}

static double element(const cattn_tensor *tensor, Span span, int32_t token, int32_t head,
                      int32_t column) {
    const void *row = row_at(tensor, span.batch, span.start + token, head);
    return load_element(row, tensor->dtype, column * tensor->stride[DIM]);
}

static double score(const Problem *p, Span queries, Span keys, int32_t i, int32_t j, int32_t head) {
    int32_t kv_head = head / (p->heads / p->kv_heads);
    double dot = 0;
    for (int32_t c = 0; c < p->dim; c++)
        dot += element(&p->q, queries, i, head, c) * element(&p->k, keys, j, kv_head, c);
    return p->scale * dot;
}

static void store_row(const cattn_tensor *tensor, Span span, int32_t token, int32_t head,
                      const double *values, double factor) {
    void *row = row_at(tensor, span.batch, span.start + token, head);
    for (int32_t c = 0; c < tensor->shape[DIM]; c++)
        store_element(row, tensor->dtype, c * tensor->stride[DIM], (float)(values[c] * factor));
}

/* One query of one head. `scores` has room for [keys.length]. */
static void attend(const Problem *p, Span queries, Span keys, int32_t i, int32_t head,
                   double *scores) {
    int32_t kv_head = head / (p->heads / p->kv_heads);

    double row_max = -INFINITY;
    for (int32_t j = 0; j < keys.length; j++) {
        if (!is_visible(&p->rules, queries, keys, i, j))
            continue;
        scores[j] = score(p, queries, keys, i, j, head);
        row_max = fmax(row_max, scores[j]);
    }

    double row_sum = 0, total[CATTN_MAX_DIM] = {0};
    for (int32_t j = 0; j < keys.length; j++) {
        if (!is_visible(&p->rules, queries, keys, i, j))
            continue;
        double weight = scores[j] == -INFINITY ? 0 : exp(scores[j] - row_max);
        row_sum += weight;
        for (int32_t c = 0; c < p->value_dim; c++)
            total[c] += weight * element(&p->v, keys, j, kv_head, c);
    }

    store_row(&p->out, queries, i, head, total, row_sum == 0 ? 0 : 1 / row_sum);
    if (p->lse.dtype)
        *(float *)row_at(&p->lse, queries.batch, queries.start + i, head) =
            (float)(row_max + log(row_sum));
}

static cattn_status forward(const Problem *problem, const cattn_where *where) {
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++) {
        Span queries = locate(&problem->queries, sequence), keys = locate(&problem->keys, sequence);
        for (int32_t head = 0; head < problem->heads; head++)
            for (int32_t i = 0; i < queries.length; i++)
                attend(problem, queries, keys, i, head, where->workspace);
    }
    return CATTN_OK;
}

/* Of one query and one key: the weight, and the loss's derivative with respect to their score. */
typedef struct Pair {
    double weight, dscore;
} Pair;

static Pair differentiate(const Problem *p, Span queries, Span keys, int32_t i, int32_t j,
                          int32_t head) {
    int32_t kv_head = head / (p->heads / p->kv_heads);
    double lse = element(&p->lse, queries, i, head, 0);
    if (lse == -INFINITY)
        return (Pair){0, 0};
    /* A weight is at most 1, though the rounding of a huge LSE could say otherwise. */
    double exponent = score(p, queries, keys, i, j, head) - lse;
    double weight = exponent > 0 ? 1 : exp(exponent);

    /* Raising the score raises the LSE, and pulls the output towards this key's value. */
    double pull = p->dlse.dtype ? element(&p->dlse, queries, i, head, 0) : 0;
    for (int32_t c = 0; c < p->value_dim; c++)
        pull += element(&p->dout, queries, i, head, c) *
                (element(&p->v, keys, j, kv_head, c) - element(&p->out, queries, i, head, c));
    return (Pair){weight, weight * pull};
}

static void query_gradient(const Problem *p, Span queries, Span keys, int32_t i, int32_t head) {
    int32_t kv_head = head / (p->heads / p->kv_heads);
    double dq[CATTN_MAX_DIM] = {0};
    for (int32_t j = 0; j < keys.length; j++) {
        if (!is_visible(&p->rules, queries, keys, i, j))
            continue;
        Pair pair = differentiate(p, queries, keys, i, j, head);
        for (int32_t c = 0; c < p->dim; c++)
            dq[c] += pair.dscore * element(&p->k, keys, j, kv_head, c);
    }
    store_row(&p->dq, queries, i, head, dq, p->scale);
}

static void key_gradients(const Problem *p, Span queries, Span keys, int32_t j, int32_t kv_head) {
    int32_t group = p->heads / p->kv_heads;
    double dk[CATTN_MAX_DIM] = {0}, dv[CATTN_MAX_DIM] = {0};
    for (int32_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        for (int32_t i = 0; i < queries.length; i++) {
            if (!is_visible(&p->rules, queries, keys, i, j))
                continue;
            Pair pair = differentiate(p, queries, keys, i, j, head);
            for (int32_t c = 0; c < p->dim; c++)
                dk[c] += pair.dscore * element(&p->q, queries, i, head, c);
            for (int32_t c = 0; c < p->value_dim; c++)
                dv[c] += pair.weight * element(&p->dout, queries, i, head, c);
        }
    }
    store_row(&p->dk, keys, j, kv_head, dk, p->scale);
    store_row(&p->dv, keys, j, kv_head, dv, 1);
}

static cattn_status backward(const Problem *problem, const cattn_where *where) {
    (void)where;
    for (int32_t sequence = 0; sequence < problem->sequences; sequence++) {
        Span queries = locate(&problem->queries, sequence), keys = locate(&problem->keys, sequence);
        for (int32_t head = 0; head < problem->heads; head++)
            for (int32_t i = 0; i < queries.length; i++)
                query_gradient(problem, queries, keys, i, head);
        for (int32_t kv_head = 0; kv_head < problem->kv_heads; kv_head++)
            for (int32_t j = 0; j < keys.length; j++)
                key_gradients(problem, queries, keys, j, kv_head);
    }
    return CATTN_OK;
}

static const char *kernel_name(int32_t index) {
    return index == 0 ? "reference" : NULL;
}

static cattn_status plan(const Problem *problem, const cattn_where *where, cattn_plan *plan) {
    (void)where;
    plan->workspace_bytes =
        is_backward(problem) ? 0 : (size_t)problem->keys.tokens * sizeof(double);
    plan->kernel = kernel_name(0);
    plan->tile_queries = 1;
    plan->tile_keys = problem->keys.tokens;
    return CATTN_OK;
}

static cattn_status count_devices(int32_t *count) {
    *count = 1;
    return CATTN_OK;
}

static cattn_status describe_device(const cattn_where *where, cattn_device *device) {
    (void)where;
    (void)snprintf(device->name, sizeof device->name, "reference in double");
    (void)snprintf(device->architecture, sizeof device->architecture, "portable");
    device->processors = 1;
    return CATTN_OK;
}

static cattn_status preload(const cattn_where *where) {
    (void)where;
    return CATTN_OK;
}

const Backend cattn_reference_backend = {
    .on_host = true,
    .plan = plan,
    .forward = forward,
    .plan_backward = plan,
    .backward = backward,
    .count_devices = count_devices,
    .describe_device = describe_device,
    .kernel_name = kernel_name,
    .preload = preload,
};
