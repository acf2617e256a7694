/* Attention as a reader would write it: one query at a time, in double. It states the rules of
 * visibility again, key by key, so that it can catch a mistake in the ranges that the kernels use.
 */
#include "ref/reference.h"

#include "base/remainders.h"
#include "ref/access.h"
#include "ref/functions.h"

#include <math.h>

/* One query head of one sequence. Below, i counts its queries and j its keys. */
typedef struct Head {
    const Problem *problem;
    Span queries, keys;
    int32_t sequence, head, kv_head;
} Head;

static Head head_of(const Problem *p, int32_t sequence, int32_t head) {
    return (Head){.problem = p,
                  .queries = locate(&p->queries, sequence),
                  .keys = locate(&p->keys, sequence),
                  .sequence = sequence,
                  .head = head,
                  .kv_head = head / (p->heads / p->kv_heads)}; /* GQA */
}

static double of_query(const Head *h, const cattn_tensor *tensor, int32_t i, int32_t column) {
    const Problem *p = h->problem;
    int32_t token = h->queries.start + i, block = token >> p->scale_block_log2;
    return element(tensor, h->queries.batch, token, h->head, column) *
           (tensor == &p->q ? scale_of(&p->q_scale, h->sequence, block, h->head) : 1);
}

/* An element of k or v, dequantised. */
static double of_key(const Head *h, const cattn_tensor *tensor, int32_t j, int32_t column) {
    const Problem *p = h->problem;
    int32_t token = h->keys.start + j, block = token >> p->scale_block_log2;
    const cattn_tensor *scales = tensor == &p->k ? &p->k_scale : &p->v_scale;
    if (!p->has_cache)
        return element(tensor, h->keys.batch, token, h->kv_head, column) *
               scale_of(scales, h->sequence, block, h->kv_head);
    Slot slot = locate_row(&p->pages, h->sequence, token);
    return element(tensor, slot.page, slot.row, h->kv_head, column) *
           scale_of_cached(scales, &p->pages, h->sequence, slot, h->kv_head);
}

static double of_pair(const Head *h, const cattn_tensor *tensor, int32_t i, int32_t j,
                      double if_absent) {
    return is_given(tensor) ? element(tensor, h->sequence, i, h->head, j) : if_absent;
}

/* ---- The rules ------------------------------------------------------------------------------- */

static int64_t position_of(const Head *h, int64_t i) {
    const Visibility *rules = &h->problem->rules;
    return i + (rules->has_position ? rules->position : h->keys.length - h->queries.length);
}

static double capped_dot(const Head *h, int32_t i, int32_t j) {
    const Problem *p = h->problem;
    double dot = 0;
    for (int32_t c = 0; c < p->dim; c++)
        dot += of_query(h, &p->q, i, c) * of_key(h, &p->k, j, c);
    return p->softcap != 0 ? p->softcap * tanh(p->scale * dot / p->softcap) : p->scale * dot;
}

static double call(const Head *h, const Program *function, int32_t i, int32_t j,
                   Evaluation *values) {
    const Problem *p = h->problem;
    double query = (double)(p->rules.has_position || p->has_cache ? position_of(h, i) : i);
    double score = function == p->score_mod ? capped_dot(h, i, j) : 0;
    return cattn_reference_evaluate(function, (double[]){score, h->sequence, h->head, query, j},
                                    values);
}

static double modified_dot(const Head *h, int32_t i, int32_t j) {
    Evaluation values;
    const Program *score_mod = h->problem->score_mod;
    return score_mod ? call(h, score_mod, i, j, &values) : capped_dot(h, i, j);
}

static bool passes_functions(const Head *h, int32_t i, int32_t j) {
    const Problem *p = h->problem;
    Evaluation values;
    return (!p->mask_mod || call(h, p->mask_mod, i, j, &values) != 0) &&
           (!p->score_mod || call(h, p->score_mod, i, j, &values) != -INFINITY);
}

static bool is_visible(const Head *h, int32_t i, int32_t j) {
    const Problem *p = h->problem;
    const Visibility *rules = &p->rules;
    int64_t position = position_of(h, i);
    if (rules->left != UNBOUNDED && j < position - rules->left)
        return false;
    if (rules->right != UNBOUNDED && j > position + rules->right)
        return false;
    if (rules->chunk && (position < 0 || j / rules->chunk != position / rules->chunk))
        return false;
    int32_t draft = j - (h->keys.length - h->queries.length);
    if (h->queries.length <= p->tree_mask.shape[TOKEN] && draft >= 0 &&
        of_pair(h, &p->tree_mask, i, draft, 1) == 0)
        return false;
    if (p->block_keys &&
        of_pair(h, &p->block_mask, i / p->block_queries, j / p->block_keys, 1) == 0)
        return false;
    return of_pair(h, &p->mask, i, j, 1) != 0 && of_pair(h, &p->bias, i, j, 0) != -INFINITY &&
           passes_functions(h, i, j);
}

static double score(const Head *h, int32_t i, int32_t j) {
    double distance = fabs((double)(position_of(h, i) - j));
    return modified_dot(h, i, j) - of_pair(h, &h->problem->alibi, 0, 0, 0) * distance +
           of_pair(h, &h->problem->bias, i, j, 0);
}

/* What dropout multiplies a weight by. */
static double dropout_factor(const Head *h, int32_t i, int32_t j) {
    const Dropout *dropout = &h->problem->dropout;
    if (!dropout->threshold)
        return 1;
    uint64_t state = dropout_state(dropout);
    uint32_t query = dropout_word(dropout_source(state, h->sequence, h->head, OF_QUERIES), i);
    uint32_t key = dropout_word(dropout_source(state, h->sequence, h->head, OF_KEYS), j);
    return is_kept(query, key, dropout->threshold) ? dropout->factor : 0;
}

/* ---- Forward --------------------------------------------------------------------------------- */

/* Of a query's output, which is `total` times `factor`. */
static void store_out_remainder(const Head *h, int32_t i, const double *total, double factor) {
    const cattn_tensor *tensor = &h->problem->out_remainder;
    uint8_t *row = row_at(tensor, h->queries.batch, h->queries.start + i, h->head);
    for (int32_t c = 0; c < tensor->shape[DIM]; c++)
        row[c * tensor->stride[DIM]] = (uint8_t)remainder_of(
            bits_of_float((float)(total[c] * factor)), h->problem->out.dtype == CATTN_F16);
}

/* A query's results before they are rounded. A weight is exp(score - row_max) * factor. */
typedef struct Attended {
    double row_max, factor, total[CATTN_MAX_DIM];
} Attended;

/* `scores` has room for [keys.length], and gets those of the visible keys. */
static Attended attend(const Head *h, int32_t i, double *scores) {
    const Problem *p = h->problem;
    double sink = of_pair(h, &p->sinks, 0, 0, -INFINITY), largest = -INFINITY;
    for (int32_t j = 0; j < h->keys.length; j++) {
        if (!is_visible(h, i, j))
            continue;
        scores[j] = score(h, i, j);
        largest = fmax(largest, scores[j]);
    }

    Attended row = {.row_max = fmax(largest, sink)};
    double row_max = row.row_max, *total = row.total;
    double row_sum = sink == -INFINITY ? 0 : exp(sink - row_max);
    for (int32_t j = 0; j < h->keys.length; j++) {
        if (!is_visible(h, i, j))
            continue;
        double weight = scores[j] == -INFINITY ? 0 : exp(scores[j] - row_max);
        row_sum += weight;
        weight *= dropout_factor(h, i, j);
        for (int32_t c = 0; c < p->value_dim; c++)
            total[c] += weight * of_key(h, &p->v, j, c);
    }

    int64_t batch = h->queries.batch, token = h->queries.start + i;
    double lse = row_max + log(row_sum), factor = row_sum == 0 ? 0 : 1 / row_sum;
    double remainder = is_large_lse((float)lse) ? (row_max - (float)lse) + log(row_sum) : 0;
    store_row(&p->out, batch, token, h->head, total, factor);
    if (is_given(&p->lse))
        store_row(&p->lse, batch, token, h->head, &lse, 1);
    if (is_given(&p->out_remainder))
        store_out_remainder(h, i, total, factor);
    if (is_given(&p->lse_remainder))
        store_row(&p->lse_remainder, batch, token, h->head, &remainder, 1);
    if (is_given(&p->row_max))
        store_row(&p->row_max, batch, token, h->head, &largest, 1);
    row.factor = factor;
    return row;
}

/* ---- Forward mode ---------------------------------------------------------------------------- */

/* The derivative of a score with respect to scale * q.k. */
static double slope_of_score(const Head *h, int32_t i, int32_t j) {
    const Problem *p = h->problem;
    double saturation = p->softcap != 0 ? capped_dot(h, i, j) / p->softcap : 0;
    double slope = 1 - saturation * saturation;
    if (!p->score_mod)
        return slope;
    Evaluation values;
    call(h, p->score_mod, i, j, &values);
    return slope * values.of[p->score_mod->slope];
}

static double tangent_of_score(const Head *h, int32_t i, int32_t j) {
    const Problem *p = h->problem;
    const Tangents *t = p->tangents;
    double dot = 0;
    for (int32_t c = 0; c < p->dim; c++) {
        dot += is_given(&t->q) ? of_query(h, &t->q, i, c) * of_key(h, &p->k, j, c) : 0;
        dot += is_given(&t->k) ? of_query(h, &p->q, i, c) * of_key(h, &t->k, j, c) : 0;
    }
    return p->scale * dot * slope_of_score(h, i, j) + of_pair(h, &t->bias, i, j, 0);
}

static double weight_in(const Attended *row, double score) {
    return score == -INFINITY ? 0 : exp(score - row->row_max) * row->factor;
}

/* With weights P and the scores' tangents tS: tlse = sum of P tS, and tout = sum of P (tv + tS v),
 * after dropout, less tlse * out. */
static void push_forward(const Head *h, int32_t i, const double *scores, const Attended *row) {
    const Problem *p = h->problem;
    const Tangents *t = p->tangents;
    double sink = of_pair(h, &p->sinks, 0, 0, -INFINITY), tout[CATTN_MAX_DIM] = {0};
    double tlse = sink == -INFINITY ? 0 : weight_in(row, sink) * of_pair(h, &t->sinks, 0, 0, 0);
    for (int32_t j = 0; j < h->keys.length; j++) {
        if (!is_visible(h, i, j))
            continue;
        double weight = weight_in(row, scores[j]), tscore = tangent_of_score(h, i, j);
        tlse += weight * tscore;
        weight *= dropout_factor(h, i, j);
        for (int32_t c = 0; c < p->value_dim; c++) {
            double tv = is_given(&t->v) ? of_key(h, &t->v, j, c) : 0;
            tout[c] += weight * (tv + tscore * of_key(h, &p->v, j, c));
        }
    }
    for (int32_t c = 0; c < p->value_dim; c++)
        tout[c] -= tlse * row->total[c] * row->factor;
    store_row(&t->out, h->queries.batch, h->queries.start + i, h->head, tout, 1);
    if (is_given(&t->lse))
        store_row(&t->lse, h->queries.batch, h->queries.start + i, h->head, &tlse, 1);
}

cattn_status cattn_reference_forward(const Problem *p, const cattn_where *where) {
    for (int32_t sequence = 0; sequence < p->sequences; sequence++) {
        for (int32_t head = 0; head < p->heads; head++) {
            Head h = head_of(p, sequence, head);
            for (int32_t i = 0; i < h.queries.length; i++) {
                Attended row = attend(&h, i, where->workspace);
                if (p->tangents)
                    push_forward(&h, i, where->workspace, &row);
            }
        }
    }
    return CATTN_OK;
}

/* ---- Backward -------------------------------------------------------------------------------- */

/* A weight is at most 1, though a remainder that is lost could say otherwise. */
static double weight_of(const Head *h, int32_t i, double score) {
    const Problem *p = h->problem;
    double exponent = score - of_query(h, &p->lse, i, 0);
    exponent -= is_given(&p->lse_remainder) ? of_query(h, &p->lse_remainder, i, 0) : 0;
    return exponent > 0 ? 1 : exp(exponent);
}

static double unrounded_out(const Head *h, int32_t i, int32_t column) {
    const Problem *p = h->problem;
    float out = (float)of_query(h, &p->out, i, column);
    if (!is_given(&p->out_remainder))
        return out;
    uint32_t remainder = (uint32_t)of_query(h, &p->out_remainder, i, column);
    return float_of_bits(with_remainder(bits_of_float(out), remainder, p->out.dtype == CATTN_F16));
}

/* dP - delta, where dP = kept * dout . v and delta = dout . out - dlse. `kept` is dropout's factor
 * for the pair. It is 0 for a sink, which has no value. */
static double dp_minus_delta(const Head *h, int32_t i, int32_t j, double kept) {
    const Problem *p = h->problem;
    double sum = is_given(&p->dlse) ? of_query(h, &p->dlse, i, 0) : 0;
    for (int32_t c = 0; c < p->value_dim; c++) {
        double value = kept == 0 ? 0 : kept * of_key(h, &p->v, j, c);
        sum += of_query(h, &p->dout, i, c) * (value - unrounded_out(h, i, c));
    }
    return sum;
}

/* Of one query and one key: the weight after dropout, and the loss's derivatives with respect to
 * their score and to scale * q.k. */
typedef struct Pair {
    double weight, dscore, ddot;
} Pair;

static Pair differentiate(const Head *h, int32_t i, int32_t j) {
    const Problem *p = h->problem;
    if (of_query(h, &p->lse, i, 0) == -INFINITY)
        return (Pair){0, 0, 0};
    double weight = weight_of(h, i, score(h, i, j)), kept = dropout_factor(h, i, j);
    double dscore = weight * dp_minus_delta(h, i, j, kept);
    return (Pair){weight * kept, dscore, dscore * slope_of_score(h, i, j)};
}

static void query_gradient(const Head *h, int32_t i) {
    const Problem *p = h->problem;
    double dq[CATTN_MAX_CACHE_DIM] = {0};
    for (int32_t j = 0; j < h->keys.length; j++) {
        if (!is_visible(h, i, j))
            continue;
        Pair pair = differentiate(h, i, j);
        for (int32_t c = 0; c < p->dim; c++)
            dq[c] += pair.ddot * of_key(h, &p->k, j, c);
    }
    store_row(&p->dq, h->queries.batch, h->queries.start + i, h->head, dq, p->scale);
}

static void key_gradients(const Problem *p, int32_t sequence, int32_t kv_head, int32_t j) {
    int32_t group = p->heads / p->kv_heads;
    double dk[CATTN_MAX_CACHE_DIM] = {0}, dv[CATTN_MAX_DIM] = {0};
    for (int32_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        Head h = head_of(p, sequence, head);
        for (int32_t i = 0; i < h.queries.length; i++) {
            if (!is_visible(&h, i, j))
                continue;
            Pair pair = differentiate(&h, i, j);
            for (int32_t c = 0; c < p->dim; c++)
                dk[c] += pair.ddot * of_query(&h, &p->q, i, c);
            for (int32_t c = 0; c < p->value_dim; c++)
                dv[c] += pair.weight * of_query(&h, &p->dout, i, c);
        }
    }
    Span keys = locate(&p->keys, sequence);
    store_row(&p->dk, keys.batch, keys.start + j, kv_head, dk, p->scale);
    store_row(&p->dv, keys.batch, keys.start + j, kv_head, dv, 1);
}

/* Which of `count` sequences, heads, queries or keys the bias's element `at` is added to. */
static Range served_by(const Problem *p, int axis, const int32_t at[AXES], int32_t count) {
    return p->bias.shape[axis] == 1 ? (Range){0, count}
                                    : (Range){at[axis], min32(at[axis] + 1, count)};
}

static double bias_gradient(const Problem *p, const int32_t at[AXES]) {
    Range sequences = served_by(p, BATCH, at, p->sequences);
    Range heads = served_by(p, HEAD, at, p->heads);
    double sum = 0;
    for (int32_t sequence = sequences.begin; sequence < sequences.end; sequence++) {
        for (int32_t head = heads.begin; head < heads.end; head++) {
            Head h = head_of(p, sequence, head);
            Range queries = served_by(p, TOKEN, at, h.queries.length);
            Range keys = served_by(p, DIM, at, h.keys.length);
            for (int32_t i = queries.begin; i < queries.end; i++)
                for (int32_t j = keys.begin; j < keys.end; j++)
                    sum += is_visible(&h, i, j) ? differentiate(&h, i, j).dscore : 0;
        }
    }
    return sum;
}

static void store_bias_gradient(const Problem *p) {
    const cattn_tensor *dbias = &p->dbias;
    int32_t at[AXES];
    for (at[BATCH] = 0; at[BATCH] < dbias->shape[BATCH]; at[BATCH]++)
        for (at[TOKEN] = 0; at[TOKEN] < dbias->shape[TOKEN]; at[TOKEN]++)
            for (at[HEAD] = 0; at[HEAD] < dbias->shape[HEAD]; at[HEAD]++)
                for (at[DIM] = 0; at[DIM] < dbias->shape[DIM]; at[DIM]++)
                    store_element(row_at(dbias, at[BATCH], at[TOKEN], at[HEAD]), dbias->dtype,
                                  at[DIM] * dbias->stride[DIM], (float)bias_gradient(p, at));
}

static void sink_gradient(const Problem *p, int32_t head) {
    double sum = 0;
    for (int32_t sequence = 0; sequence < p->sequences; sequence++) {
        Head h = head_of(p, sequence, head);
        double sink = of_pair(&h, &p->sinks, 0, 0, 0);
        for (int32_t i = 0; i < h.queries.length; i++)
            if (of_query(&h, &p->lse, i, 0) != -INFINITY)
                sum += weight_of(&h, i, sink) * dp_minus_delta(&h, i, 0, 0);
    }
    store_row(&p->dsinks, 0, 0, head, &sum, 1);
}

static void add_terms(const Head *h, int32_t i, int32_t j, double *sums) {
    const Program *f = h->problem->score_mod;
    double dscore = differentiate(h, i, j).dscore;
    Evaluation values;
    call(h, f, i, j, &values);
    for (const GradientTerm *term = f->terms; term < f->terms + f->term_count; term++)
        sums[start_of_gradient(f, term->tensor) + (int64_t)values.of[term->element]] +=
            dscore * values.of[term->factor];
}

/* `sums` has room for all the wanted gradients. */
static void captured_gradients(const Problem *p, double *sums) {
    const Program *f = p->score_mod;
    memset(sums, 0, (size_t)start_of_gradient(f, f->captured_count) * sizeof *sums);
    for (int32_t sequence = 0; sequence < p->sequences; sequence++) {
        for (int32_t head = 0; head < p->heads; head++) {
            Head h = head_of(p, sequence, head);
            for (int32_t i = 0; i < h.queries.length; i++)
                for (int32_t j = 0; j < h.keys.length; j++)
                    if (is_visible(&h, i, j))
                        add_terms(&h, i, j, sums);
        }
    }
    for (int32_t t = 0; t < f->captured_count; t++)
        for (int64_t e = 0; f->wanted >> t & 1 && e < count_elements(&f->captured[t]); e++)
            f->gradients[t][e] = (float)*sums++;
}

cattn_status cattn_reference_backward(const Problem *p, const cattn_where *where) {
    for (int32_t sequence = 0; sequence < p->sequences; sequence++) {
        for (int32_t head = 0; head < p->heads; head++) {
            Head h = head_of(p, sequence, head);
            for (int32_t i = 0; i < h.queries.length; i++)
                query_gradient(&h, i);
        }
        for (int32_t kv_head = 0; kv_head < p->kv_heads; kv_head++)
            for (int32_t j = 0; j < locate(&p->keys, sequence).length; j++)
                key_gradients(p, sequence, kv_head, j);
    }
    store_bias_gradient(p);
    for (int32_t head = 0; head < p->dsinks.shape[HEAD]; head++)
        sink_gradient(p, head);
    if (wants_dcaptured(p))
        captured_gradients(p, where->workspace);
    return CATTN_OK;
}

/* ---- The weights themselves ------------------------------------------------------------------ */

static void weigh_key(const Problem *p, int32_t sequence, int32_t kv_head, int32_t j) {
    const Weighing *w = p->weighing;
    Span keys = locate(&p->keys, sequence);
    int32_t group = p->heads / p->kv_heads;
    double total = 0;
    for (int32_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        Head h = head_of(p, sequence, head);
        for (int32_t i = 0; i < h.queries.length; i++) {
            int32_t n = h.queries.start + i - w->first_query;
            bool is_chosen = 0 <= n && n < w->rows.shape[TOKEN];
            if (!(is_chosen || is_given(&w->key_totals)) || !is_visible(&h, i, j) ||
                of_query(&h, &p->lse, i, 0) == -INFINITY)
                continue;
            double weight = weight_of(&h, i, score(&h, i, j));
            total += weight;
            if (is_chosen)
                store_element(row_at(&w->rows, h.queries.batch, n, head), CATTN_F32,
                              (keys.start + j) * w->rows.stride[DIM], (float)weight);
        }
    }
    if (is_given(&w->key_totals))
        store_row(&w->key_totals, keys.batch, keys.start + j, kv_head, &total, 1);
}

cattn_status cattn_reference_weigh(const Problem *p) {
    for (int32_t sequence = 0; sequence < p->sequences; sequence++)
        for (int32_t kv_head = 0; kv_head < p->kv_heads; kv_head++)
            for (int32_t j = 0; j < locate(&p->keys, sequence).length; j++)
                weigh_key(p, sequence, kv_head, j);
    return CATTN_OK;
}
