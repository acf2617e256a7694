#include "cpu/functions.h"

/* It is a multiple of every level's lanes and key_step. */
enum { KEY_MULTIPLE = 32 };

TileShape cattn_shape_of_steps(const Problem *problem, const Kernels *kernels, int32_t keys) {
    int32_t group = group_size(problem);
    int64_t rows = ROUND_UP((int64_t)problem->queries.tokens * group, kernels->lanes);
    return (TileShape){.lanes = kernels->lanes,
                       .rows = (int32_t)min64(rows, kernels->tile_rows),
                       .keys = min32(keys, ROUND_UP(problem->keys.tokens, KEY_MULTIPLE)),
                       .group = group};
}

static void evaluate_lines(const Evaluator *e, const Head *head, const QueryTile *tile,
                           const Step *step) {
    const Problem *p = head->problem;
    Row row = first_row_of(head, tile);
    int32_t first_head = head->kv_head * e->shape.group;
    int32_t origin =
        first_query_argument(&p->rules, p->has_cache, head->queries.length, head->keys.length);
    cattn_evaluate_lines(e, (Corner){head->sequence, first_head, row.head - first_head,
                                     origin + row.query, step->first_key});
}

/* An array with the layout of the step's scores. */
static Operand over_step(const Evaluator *e, float *array) {
    return (Operand){(Value *)array, e->tile_rows, true};
}

static Operand splat(Value vector[LINE_WORDS], float value) {
    for (int32_t lane = 0; lane < LINE_WORDS; lane++)
        vector[lane].f = value;
    return (Operand){vector, 0, false};
}

/* Runs one operation on vector v of the step's rows. */
static void run(const Evaluator *e, const Step *step, int32_t v, uint8_t opcode, Operand to,
                Operand a, Operand b, Operand c) {
    Instruction instruction = {{.opcode = opcode}, opcode != CATTN_OP_WHERE, NULL, to, a, b, c};
    e->kernels->execute(&instruction, 1, v * e->shape.lanes, step->keys[v]);
}

void cattn_apply_score_mod(const Evaluator *e, const Head *head, const QueryTile *tile,
                           const Step *step, float scale) {
    Value vectors[2][LINE_WORDS], is_live[MAX_TILE_ROWS];
    Operand scores = over_step(e, step->scores), factor = splat(vectors[0], scale);
    Operand hidden = splat(vectors[1], -INFINITY), live = {is_live, 0, true};
    /* A row that pads the tile, or has no gradient, was loaded as zeros. Whatever the function
     * makes of those must not reach dk. */
    bool all_are_live = !is_backward(head->problem);
    for (int32_t i = 0; i < tile->vectors * e->shape.lanes; i++)
        is_live[i].i = i < tile->rows && (all_are_live || tile->row_sum[i] != 0);

    evaluate_lines(e, head, tile, step);
    for (int32_t v = 0; v < tile->vectors; v++) {
        if (e->score.at)
            run(e, step, v, CATTN_OP_MUL, e->score, scores, factor, factor);
        Operand result = cattn_evaluate_pairs(e, v * e->shape.lanes, step->keys[v]);
        run(e, step, v, CATTN_OP_WHERE, scores, live, result, hidden);
    }
}

void cattn_apply_mask_mod(const Evaluator *e, const Head *head, const QueryTile *tile,
                          const Step *step) {
    Value vector[LINE_WORDS];
    Operand scores = over_step(e, step->scores), hidden = splat(vector, -INFINITY);
    evaluate_lines(e, head, tile, step);
    for (int32_t v = 0; v < tile->vectors; v++) {
        Operand is_visible = cattn_evaluate_pairs(e, v * e->shape.lanes, step->keys[v]);
        run(e, step, v, CATTN_OP_WHERE, scores, is_visible, scores, hidden);
    }
}

void cattn_find_slopes(const Evaluator *e, const QueryTile *tile, const Step *step, float *slopes,
                       bool has_cap) {
    Value vector[LINE_WORDS];
    Operand to = over_step(e, slopes), of_cap = has_cap ? to : splat(vector, 1);
    for (int32_t v = 0; v < tile->vectors; v++)
        run(e, step, v, OP_UNLESS_HIDDEN, to, over_step(e, step->scores),
            e->layouts[e->program->slope].operand, of_cap);
}

/* The pairs that share an entry of the element's line are summed there first, in vectors. */
void cattn_add_terms(const Evaluator *e, const QueryTile *tile, const Step *step, float *dscores,
                     CapturedSums *sums) {
    for (int32_t t = 0; t < e->program->term_count; t++) {
        const GradientTerm *term = &e->program->terms[t];
        const Layout *elements = &e->layouts[term->element];
        Operand factor = e->layouts[term->factor].operand, to = elements->operand;
        to.at = e->term_sums[t] + (to.at - elements->first);
        for (int32_t v = 0; v < tile->vectors; v++)
            run(e, step, v, OP_ADD_PRODUCT, to, over_step(e, dscores), factor, factor);
        cattn_move_to_sums(sums, term->tensor, elements, e->term_sums[t]);
    }
}
