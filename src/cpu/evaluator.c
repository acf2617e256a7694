#include "cpu/evaluator.h"

#include "cpu/arena.h"

/* What a node is needed for: a bit for each stage that evaluates it, and these. */
enum { IS_READ_BY_PAIRS = 1 << STAGES, IS_KEPT = 2 << STAGES };

/* An evaluator that is being laid out, or with no memory only measured. */
typedef struct Builder {
    Evaluator *evaluator;
    Arena arena;
    Operand *in_line; /* of each node, in the line at hand */
    int16_t *holders; /* the node that each array for one vector of rows has now */
    int32_t arrays;
    uint8_t needs[MOST_NODES];
    int16_t last_uses[MOST_NODES];
} Builder;

static Stage stage_of(const Node *node, TileShape shape) {
    bool by_row = node->dependence & (shape.group > 1 ? ON_QUERY | ON_HEAD : ON_QUERY);
    bool by_key = node->dependence & ON_KEY;
    if (node->dependence & ON_SCORE)
        return BY_PAIR;
    if (by_row && by_key)
        return node->by_distance && shape.group < shape.rows ? BY_DISTANCE : BY_PAIR;
    return by_row ? BY_ROW : by_key ? BY_KEY : UNIFORM;
}

/* How far before the tile's first row the line of distances begins. */
static int32_t rows_before(Stage stage, TileShape shape) {
    return stage == BY_DISTANCE ? shape.keys * shape.group : 0;
}

static int32_t line_length(Stage stage, TileShape shape) {
    return stage == UNIFORM  ? shape.lanes
           : stage == BY_KEY ? shape.keys
                             : rows_before(stage, shape) + shape.rows;
}

/* ---- Laying out ------------------------------------------------------------------------------ */

static void need_for_pairs(Builder *b, int32_t i, uint8_t more) {
    const Evaluator *e = b->evaluator;
    b->needs[i] |= 1 << stage_of(&e->program->nodes[i], e->shape) | IS_READ_BY_PAIRS | more;
}

/* A line evaluates all its nodes' sources along itself, but for the uniform ones. */
static void find_needs(Builder *b) {
    const Program *program = b->evaluator->program;
    memset(b->needs, 0, (size_t)program->count);
    memset(b->last_uses, 0, (size_t)program->count * sizeof *b->last_uses);
    need_for_pairs(b, program->result, 0);
    b->last_uses[program->result] = MOST_NODES;
    if (program->slope != NO_NODE)
        need_for_pairs(b, program->slope, IS_KEPT);
    for (int32_t t = 0; t < program->term_count; t++) {
        need_for_pairs(b, program->terms[t].element, IS_KEPT);
        need_for_pairs(b, program->terms[t].factor, IS_KEPT);
    }
    for (int32_t i = program->count - 1; i >= 0; i--) {
        for (int32_t k = 0; k < count_operands(&program->nodes[i]); k++) {
            int32_t source = program->nodes[i].operands[k];
            bool is_uniform = stage_of(&program->nodes[source], b->evaluator->shape) == UNIFORM;
            b->needs[source] |= is_uniform ? 1 << UNIFORM : b->needs[i] & ((1 << BY_PAIR) - 1);
            if (b->needs[i] & 1 << BY_PAIR) {
                need_for_pairs(b, source, 0);
                b->last_uses[source] = (int16_t)max32(b->last_uses[source], i);
            }
        }
    }
}

static Value *take_values(Builder *b, int32_t count) {
    return take(&b->arena, (size_t)count, sizeof(Value));
}

static void emit(Builder *b, Stage stage, const Node *node, Operand to) {
    Evaluator *e = b->evaluator;
    Operand from[3];
    for (int32_t k = 0; k < 3; k++) {
        int32_t source = node->operands[k < count_operands(node) ? k : 0];
        from[k] = stage == BY_PAIR ? e->layouts[source].operand : b->in_line[source];
    }
    bool takes_floats = e->program->nodes[node->operands[0]].type == FLOAT_TYPE;
    e->instructions[stage][e->lengths[stage]++] = (Instruction){
        *node, takes_floats, &e->program->captured[node->tensor], to, from[0], from[1], from[2]};
}

static void add_to_line(Builder *b, Stage stage, int32_t i) {
    Evaluator *e = b->evaluator;
    const Node *node = &e->program->nodes[i];
    TileShape shape = e->shape;
    int32_t length = line_length(stage, shape);
    bool is_home = stage == stage_of(node, shape);
    bool is_spread = is_home && stage == BY_KEY && b->needs[i] & IS_READ_BY_PAIRS;
    Value *line = take_values(b, length);
    Value *spread = is_spread ? take_values(b, length * shape.lanes) : NULL;
    if (!b->arena.memory)
        return;

    b->in_line[i] = (Operand){line, stage == UNIFORM ? 0 : shape.lanes, false};
    if (count_operands(node))
        emit(b, stage, node, b->in_line[i]);
    else if (node->opcode <= CATTN_OP_KEY)
        e->arguments[stage][node->opcode - CATTN_OP_BATCH] = line;
    else
        for (int32_t lane = 0; lane < length; lane++)
            line[lane] = value_of_leaf(e->program, node);

    if (is_spread) {
        Operand to = {spread, shape.lanes, false}, from = b->in_line[i];
        e->instructions[stage][e->lengths[stage]++] =
            (Instruction){.node.opcode = OP_SPREAD, .to = to, .a = from, .b = from, .c = from};
        e->layouts[i] = (Layout){to, spread, length * shape.lanes, 1};
    } else if (is_home) {
        Operand operand = {line + rows_before(stage, shape),
                           stage == BY_DISTANCE ? -shape.group : 0, stage != UNIFORM};
        e->layouts[i] = (Layout){operand, line, length, stage == UNIFORM ? 1 : shape.group};
    }
}

/* An array whose node has had its last use is taken over, so few are in the cache at a time. */
static Value *find_array(Builder *b, int32_t i) {
    TileShape shape = b->evaluator->shape;
    for (int32_t array = 0; b->arena.memory && array < b->arrays; array++) {
        int32_t holder = b->holders[array];
        if (b->last_uses[holder] <= i) {
            b->holders[array] = (int16_t)i;
            return b->evaluator->layouts[holder].first;
        }
    }
    if (b->arena.memory)
        b->holders[b->arrays++] = (int16_t)i;
    return take_values(b, shape.keys * shape.lanes);
}

/* The score is written before any instruction runs, so it is the first to get its array. */
static void add_to_pairs(Builder *b, int32_t i) {
    Evaluator *e = b->evaluator;
    const Node *node = &e->program->nodes[i];
    bool is_kept = b->needs[i] & IS_KEPT;
    int32_t width = is_kept ? e->shape.rows : e->shape.lanes;
    Value *array = is_kept ? take_values(b, e->shape.keys * width) : find_array(b, i);
    if (!b->arena.memory)
        return;
    e->layouts[i] = (Layout){{array, width, is_kept}, array, e->shape.keys * width, width};
    if (node->opcode == CATTN_OP_SCORE)
        e->score = e->layouts[i].operand;
    else
        emit(b, BY_PAIR, node, e->layouts[i].operand);
}

static void add_term_sums(Builder *b) {
    Evaluator *e = b->evaluator;
    e->term_sums = take(&b->arena, (size_t)e->program->term_count, sizeof(Value *));
    for (int32_t t = 0; t < e->program->term_count; t++) {
        Stage stage = stage_of(&e->program->nodes[e->program->terms[t].element], e->shape);
        int32_t size = stage == BY_PAIR  ? e->shape.keys * e->shape.rows
                       : stage == BY_KEY ? e->shape.keys * e->shape.lanes
                                         : line_length(stage, e->shape);
        Value *sums = take_values(b, size);
        if (sums)
            e->term_sums[t] = memset(sums, 0, (size_t)size * sizeof *sums);
    }
}

static size_t lay_out(Evaluator *e, void *memory) {
    const Program *program = e->program;
    size_t count = (size_t)program->count;
    Builder b;
    b.evaluator = e;
    b.arena = (Arena){.memory = memory};
    b.arrays = 0;
    b.in_line = take(&b.arena, count, sizeof *b.in_line);
    b.holders = take(&b.arena, count, sizeof *b.holders);
    e->layouts = take(&b.arena, count, sizeof *e->layouts);
    find_needs(&b);
    for (Stage stage = UNIFORM; stage < STAGES; stage++)
        e->instructions[stage] =
            take(&b.arena, stage == BY_KEY ? 2 * count : count, sizeof(Instruction));
    for (Stage stage = UNIFORM; stage < BY_PAIR; stage++)
        for (int32_t i = 0; i < program->count; i++)
            if (b.needs[i] & 1 << stage)
                add_to_line(&b, stage, i);
    for (int32_t i = 0; i < program->count; i++)
        if (program->nodes[i].opcode == CATTN_OP_SCORE)
            add_to_pairs(&b, i);
    for (int32_t i = 0; i < program->count; i++)
        if (b.needs[i] & 1 << BY_PAIR && program->nodes[i].opcode != CATTN_OP_SCORE)
            add_to_pairs(&b, i);
    add_term_sums(&b);
    return b.arena.bytes;
}

size_t cattn_evaluator_bytes(const Program *program, TileShape shape) {
    return lay_out(&(Evaluator){.program = program, .shape = shape}, NULL);
}

void cattn_start_evaluator(Evaluator *evaluator, const Program *program, TileShape shape,
                           const Kernels *kernels, void *memory) {
    *evaluator = (Evaluator){.kernels = float_kernels(kernels),
                             .program = program,
                             .shape = shape,
                             .tile_rows = kernels->tile_rows};
    lay_out(evaluator, memory);
}

/* ---- Running --------------------------------------------------------------------------------- */

static void fill(Value *line, int32_t length, int32_t first, int32_t step) {
    for (int32_t i = 0; line && i < length; i++)
        line[i].i = first + i * step;
}

static void fill_arguments(const Evaluator *e, Stage stage, Corner corner) {
    Value *const *lines = e->arguments[stage], *heads = lines[1], *queries = lines[2];
    int32_t length = line_length(stage, e->shape), group = e->shape.group;
    int32_t query = corner.query - rows_before(stage, e->shape) / group, member = corner.member;
    fill(lines[0], length, corner.sequence, 0);
    fill(lines[3], length, corner.key, stage == BY_KEY);
    if (group == 1) {
        fill(heads, length, corner.first_head, 0);
        fill(queries, length, query, 1);
        return;
    }
    for (int32_t i = 0; (heads || queries) && i < length; i++) {
        if (heads)
            heads[i].i = corner.first_head + member;
        if (queries)
            queries[i].i = query;
        if (++member == group) {
            member = 0;
            query++;
        }
    }
}

void cattn_evaluate_lines(const Evaluator *e, Corner corner) {
    for (Stage stage = UNIFORM; stage < BY_PAIR; stage++) {
        fill_arguments(e, stage, corner);
        e->kernels->execute(e->instructions[stage], e->lengths[stage], 0,
                            line_length(stage, e->shape) / e->shape.lanes);
    }
}

Operand cattn_evaluate_pairs(const Evaluator *e, int32_t lane, int32_t keys) {
    e->kernels->execute(e->instructions[BY_PAIR], e->lengths[BY_PAIR], lane, keys);
    return e->layouts[e->program->result].operand;
}
