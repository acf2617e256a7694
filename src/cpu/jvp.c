#include "cpu/jvp.h"

#include "cpu/results.h"

#include <math.h>

static TangentTile *tangent_of(const Jvp *jvp, const QueryTile *tile) {
    return jvp->scratch->tangents.tiles + (tile - jvp->scratch->tiles);
}

static QueryTile *twin_of(const Jvp *jvp, const QueryTile *tile) {
    return &tangent_of(jvp, tile)->base;
}

static bool moves_scores(const Tangents *t) {
    return is_given(&t->q) || is_given(&t->k) || is_given(&t->bias);
}

void cattn_load_query_tangents(const Jvp *jvp, const QueryTile *tile) {
    const cattn_tensor *tq = &jvp->head->problem->tangents->q;
    if (!is_given(tq))
        return;
    Rows rows;
    cattn_find_queries(jvp->head, tile, tq, &rows);
    jvp->kernels->pack_transposed(twin_of(jvp, tile)->queries, &rows, jvp->scale.in_queries);
}

void cattn_load_key_tangents(const Jvp *jvp, Range block) {
    const Tangents *t = jvp->head->problem->tangents;
    Rows rows;
    if (is_given(&t->k)) {
        cattn_find_keys(jvp->head, block, &t->k, &rows);
        jvp->kernels->pack_along(&jvp->scratch->tangents.keys, &rows);
    }
    if (is_given(&t->v)) {
        cattn_find_keys(jvp->head, block, &t->v, &rows);
        jvp->kernels->pack_values(&jvp->scratch->tangents.values, &rows);
    }
}

/* Leaves H in the first of the dots. */
static void weigh_score_tangents(const Jvp *jvp, const QueryTile *tile, const Step *step,
                                 const Changes *changes) {
    const Kernels *kernels = jvp->kernels;
    const Tangents *t = jvp->head->problem->tangents;
    const TangentScratch *scratch = &jvp->scratch->tangents;
    QueryTile *twin = twin_of(jvp, tile);
    TangentStep tangents = {.dots = {scratch->dots[0], scratch->dots[1]},
                            .value_dim = jvp->head->problem->value_dim,
                            .scale = (float)jvp->scale.in_softmax,
                            .dcaps = changes ? changes->dcaps : NULL};
    cattn_tensor bias;
    Rows bias_rows;
    if (is_given(&t->bias)) {
        bias = columns_of(&t->bias, keys_of_step(jvp->head, tile, step));
        cattn_find_pairs(jvp->head, tile, &bias, &bias_rows);
        tangents.bias = &bias_rows;
    }
    if (is_given(&t->q))
        kernels->dot_keys(tangents.dots[tangents.terms++], tile, step, &jvp->scratch->keys,
                          twin->queries);
    if (is_given(&t->k))
        kernels->dot_keys(tangents.dots[tangents.terms++], tile, step, &scratch->keys,
                          tile->queries);
    kernels->weigh_tangents(tangent_of(jvp, tile), tile, step, &tangents);
}

void cattn_push_step(const Jvp *jvp, const QueryTile *tile, const Step *step,
                     const Changes *changes) {
    const Kernels *kernels = jvp->kernels;
    const Tangents *t = jvp->head->problem->tangents;
    bool drops = changes && changes->threshold;
    QueryTile *twin = twin_of(jvp, tile);
    twin->rows = tile->rows;
    twin->vectors = tile->vectors;
    twin->has_output = tile->has_output;
    memcpy(twin->rescale, tile->rescale, sizeof twin->rescale);
    if (moves_scores(t)) {
        Step of_h = *step;
        of_h.scores = jvp->scratch->tangents.dots[0];
        weigh_score_tangents(jvp, tile, step, changes);
        if (drops)
            kernels->drop(tile, &of_h, changes);
        kernels->accumulate(twin, &of_h, &jvp->scratch->values);
        for (int32_t i = 0; i < MAX_TILE_ROWS; i++)
            twin->rescale[i] = 1;
    }
    if (drops)
        kernels->drop(tile, step, changes);
    if (is_given(&t->v))
        kernels->accumulate(twin, step, &jvp->scratch->tangents.values);
}

/* The sink's weight times its tangent, less the centre. It has all the weight where the keys have
 * none. */
static float term_of_sink(const Problem *problem, const QueryTile *tile, Scale scale, int32_t i,
                          int32_t head, float centre) {
    const cattn_tensor *tangents = &problem->tangents->sinks;
    float sink = sink_of(problem, head), sum = tile->row_sum[i];
    float tangent = (is_given(tangents) ? element_of_head(tangents, head) : 0) - centre;
    if (sink == -INFINITY)
        return 0;
    return sum == 0 || isinf(sum) ? tangent
                                  : tangent * (weight_of_sink(scale, tile, i, sink) / sum);
}

/* `off_centre` is tlse less the row's centre. */
static void find_lse_tangents(const Jvp *jvp, const QueryTile *tile, Scale scale, float tlse[],
                              float off_centre[]) {
    const Problem *problem = jvp->head->problem;
    const float *sums = twin_of(jvp, tile)->row_sum;
    Row row = first_row_of(jvp->head, tile);
    for (int32_t i = 0; i < tile->rows; i++, row = next_row(jvp->head, row)) {
        bool has_sum = tile->has_output && moves_scores(problem->tangents) && tile->row_sum[i] != 0;
        float centre = has_sum ? tangent_of(jvp, tile)->centre[i] : 0;
        off_centre[i] = has_sum ? sums[i] / tile->row_sum[i] : 0;
        if (is_given(&problem->sinks))
            off_centre[i] += term_of_sink(problem, tile, scale, i, row.head, centre);
        tlse[i] = off_centre[i] + centre;
    }
}

void cattn_store_tangents(const Jvp *jvp, const QueryTile *tile, Scale scale) {
    const Head *head = jvp->head;
    const Tangents *t = head->problem->tangents;
    QueryTile *twin = twin_of(jvp, tile);
    int64_t tile_rows = jvp->kernels->tile_rows, columns = head->problem->value_dim;
    float tlse[MAX_TILE_ROWS], off_centre[MAX_TILE_ROWS];
    find_lse_tangents(jvp, tile, scale, tlse, off_centre);

    if (!moves_scores(t) && !is_given(&t->v))
        memset(twin->output, 0, sizeof(float) * columns * tile_rows);
    for (int64_t column = 0; tile->has_output && column < columns; column++) {
        float *restrict to = twin->output + column * tile_rows;
        const float *restrict output = tile->output + column * tile_rows;
        for (int32_t i = 0; i < tile->rows; i++)
            to[i] -= off_centre[i] * output[i];
    }
    memcpy(twin->row_sum, tile->row_sum, sizeof twin->row_sum);

    Rows rows;
    cattn_find_queries(head, tile, &t->out, &rows);
    jvp->kernels->store_output(&rows, NULL, twin, cattn_output_factor(head));
    if (is_given(&t->lse))
        cattn_store_per_row(head, tile, &t->lse, tlse);
}
