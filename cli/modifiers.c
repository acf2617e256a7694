#include "modifiers.h"

#include "inputs.h"
#include "rows.h"

#include <math.h>

/* An axis of size 1 is broadcast. */
static void *element_at(const cattn_tensor *tensor, Spot spot) {
    int64_t indices[] = {spot.sequence, spot.head, spot.query, spot.key}, index = 0;
    for (int axis = 0; axis < AXES; axis++)
        index += tensor->shape[axis] > 1 ? indices[axis] * tensor->stride[axis] : 0;
    return (char *)tensor->data + index * (int64_t)cattn_dtype_bytes((cattn_dtype)tensor->dtype);
}

static float number_at(const cattn_tensor *tensor, Spot spot, float if_absent) {
    float number = if_absent;
    if (tensor->dtype)
        cattn_convert(&number, CATTN_F32, element_at(tensor, spot), (cattn_dtype)tensor->dtype, 1);
    return number;
}

static bool is_masked(const cattn_attention *problem, Spot spot) {
    if (problem->mask.dtype && !*(uint8_t *)element_at(&problem->mask, spot))
        return true;
    if (!problem->block_mask.dtype)
        return false;
    spot.query /= problem->block_queries;
    spot.key /= problem->block_keys;
    return !*(uint8_t *)element_at(&problem->block_mask, spot);
}

Terms terms_at(const Trial *trial, Spot spot) {
    const cattn_attention *problem = &trial->host;
    int64_t position = position_of(problem, spot.query, queries_of(trial, spot.sequence).length,
                                   keys_of(trial, spot.sequence).length);
    double bias = is_masked(problem, spot) ? -INFINITY : number_at(&problem->bias, spot, 0);
    bias -= number_at(&problem->alibi, spot, 0) * fabs((double)(position - spot.key));
    return (Terms){(float)bias, number_at(&trial->dropout_factors, spot, 1)};
}

float sink_of(const Trial *trial, int64_t head) {
    return number_at(&trial->host.sinks, (Spot){.head = head}, -INFINITY);
}

bool has_terms(const Trial *trial) {
    const cattn_attention *p = &trial->host;
    return p->mask.dtype || p->bias.dtype || p->block_mask.dtype || p->alibi.dtype ||
           p->dropout != 0;
}

/* ---- Shapes ---------------------------------------------------------------------------------- */

static int64_t longest(const Side *side, int64_t sequences, int64_t tokens) {
    if (side->packing == DENSE || side->packing == PADDED)
        return tokens;
    int64_t length = 0;
    for (int64_t s = 0; s < sequences; s++)
        length = larger(length, side->lengths[s]);
    return length;
}

/* With one element for so many queries and keys. */
static cattn_tensor over_scores(const Case *spec, cattn_dtype dtype, int broadcast, int64_t queries,
                                int64_t keys) {
    const Shape *s = &spec->shape;
    int64_t rows = (longest(&spec->q, s->batch, s->queries) + queries - 1) / queries;
    int64_t columns = (longest(&spec->k, s->batch, s->keys) + keys - 1) / keys;
    return cattn_dense(NULL, dtype, broadcast & OVER_BATCH ? 1 : s->batch,
                       broadcast & OVER_HEADS ? 1 : s->heads, broadcast & OVER_QUERIES ? 1 : rows,
                       columns);
}

void shape_modifiers(Trial *trial) {
    const Case *spec = &trial->spec;
    const Shape *shape = &spec->shape;
    cattn_attention *p = &trial->host;
    if (spec->mask.pattern)
        p->mask = over_scores(spec, CATTN_BOOL, spec->mask.broadcast, 1, 1);
    if (spec->bias.pattern)
        p->bias = over_scores(spec, spec->bias_dtype ? spec->bias_dtype : shape->dtype,
                              spec->bias.broadcast, 1, 1);
    if (spec->block_mask.pattern)
        p->block_mask = over_scores(spec, CATTN_BOOL, spec->block_mask.broadcast, p->block_queries,
                                    p->block_keys);
    if (spec->alibi)
        p->alibi = cattn_dense(NULL, CATTN_F32, shape->batch, shape->heads, 1, 1);
    if (spec->sinks)
        p->sinks = cattn_dense(NULL, shape->dtype, 1, shape->heads, 1, 1);
}

/* ---- Contents -------------------------------------------------------------------------------- */

static float random_up_to(uint64_t *state, float size) {
    return size * (float)random_below(state, 1000) / 1000;
}

/* As a bias. No edge of a pattern falls on that of a tile. */
static float draw(Pattern pattern, Spot spot, uint64_t *state) {
    int64_t document = 171 + 20 * (spot.sequence + spot.head);
    switch (pattern) {
    case DOCUMENTS:
        return spot.query / document == spot.key / document ? 0 : -INFINITY;
    case KEY_PADDING:
        return spot.key >= 70 * spot.sequence && spot.key < document ? 0 : -INFINITY;
    case SCATTERED:
        return spot.query % 37 != 5 && random_below(state, 2) ? 0 : -INFINITY;
    default:
        return random_up_to(state, 4) - 2;
    }
}

/* A bias of one sequence's own stays NaN outside that sequence's lengths. */
static bool is_padding(const Trial *trial, const cattn_tensor *tensor, Spot spot) {
    return tensor == &trial->host.bias && tensor->shape[0] > 1 &&
           (spot.query >= larger(queries_of(trial, spot.sequence).length, 1) ||
            spot.key >= keys_of(trial, spot.sequence).length);
}

static void set_number(const cattn_tensor *tensor, Spot spot, float number) {
    if (tensor->dtype == CATTN_BOOL)
        *(uint8_t *)element_at(tensor, spot) = number == 0;
    else
        cattn_convert(element_at(tensor, spot), (cattn_dtype)tensor->dtype, &number, CATTN_F32, 1);
}

static void fill(const Trial *trial, const cattn_tensor *tensor, Pattern pattern, uint64_t *state) {
    for (Spot spot = {0}; spot.sequence < tensor->shape[0]; spot.sequence++)
        for (spot.head = 0; spot.head < tensor->shape[1]; spot.head++)
            for (spot.query = 0; spot.query < tensor->shape[2]; spot.query++)
                for (spot.key = 0; spot.key < tensor->shape[3]; spot.key++)
                    if (!is_padding(trial, tensor, spot))
                        set_number(tensor, spot, draw(pattern, spot, state));
}

static cattn_tensor repeated(const float *number, cattn_tensor like) {
    return (cattn_tensor){.data = (void *)number,
                          .dtype = CATTN_F32,
                          .shape = {like.shape[0], like.shape[1], like.shape[2], like.shape[3]}};
}

/* With scores, outputs and an LSE of 0, and values and dout of 1, a pair's dbias is its factor. */
static cattn_tensor find_dropout_factors(const Trial *trial) {
    static const float zero = 0, one = 1;
    cattn_tensor dropout_factors = allocated_like(over_scores(&trial->spec, CATTN_F32, 0, 1, 1));
    int64_t batch = dropout_factors.shape[0], heads = dropout_factors.shape[1],
            queries = dropout_factors.shape[2];
    cattn_tensor q = allocated_like(cattn_dense(NULL, CATTN_F32, batch, queries, heads, 1));
    cattn_tensor k = cattn_dense(NULL, CATTN_F32, batch, dropout_factors.shape[3], heads, 1);
    cattn_attention problem = {
        .size = sizeof problem,
        .q = repeated(&zero, q),
        .k = repeated(&zero, k),
        .v = repeated(&one, k),
        .out = repeated(&zero, q),
        .lse = repeated(&zero, cattn_dense(NULL, CATTN_F32, batch, heads, queries, 1)),
        .bias = repeated(&zero, dropout_factors),
        .dropout = trial->host.dropout,
        .dropout_seed = trial->host.dropout_seed,
        .dropout_offset_at = trial->host.dropout_offset_at};
    cattn_gradients gradients = {.size = sizeof gradients,
                                 .dout = repeated(&one, q),
                                 .dq = q,
                                 .dk = allocated_like(k),
                                 .dv = allocated_like(k),
                                 .dbias = dropout_factors};
    const cattn_where reference = {.size = sizeof reference, .backend = CATTN_REFERENCE};
    if (cattn_backward(&problem, &gradients, &reference) != CATTN_OK)
        quit(EXIT_FAILURE, "the reference failed: %s", cattn_last_error());
    free(gradients.dq.data);
    free(gradients.dk.data);
    free(gradients.dv.data);
    return dropout_factors;
}

void make_modifiers(Trial *trial) {
    const cattn_attention *p = &trial->host;
    uint64_t state = trial->seed;
    fill(trial, &p->mask, trial->spec.mask.pattern, &state);
    fill(trial, &p->bias, trial->spec.bias.pattern, &state);
    fill(trial, &p->block_mask, trial->spec.block_mask.pattern, &state);
    for (Spot spot = {0}; spot.sequence < p->alibi.shape[0]; spot.sequence++)
        for (spot.head = 0; spot.head < p->alibi.shape[1]; spot.head++)
            set_number(&p->alibi, spot, 0.01F + random_up_to(&state, 0.05F));
    for (Spot spot = {0}; spot.head < p->sinks.shape[1]; spot.head++)
        set_number(&p->sinks, spot, 2 + random_up_to(&state, 4));
    if (p->dropout != 0)
        trial->dropout_factors = find_dropout_factors(trial);
}
