#include "cuda/host/expansion.h"

#include "cuda/host/instructions.h"

static bool differs_by_row(const Expansion *e, const Node *node) {
    return node->dependence & (e->of_row | (e->settings->has_packed_heads ? ON_HEAD : 0));
}

int32_t cattn_sharing_of(const Expansion *e, const Node *node) {
    if (node->dependence & ON_SCORE)
        return SHARED_BY_NONE;
    if (!(node->dependence & e->of_column))
        return SHARED_BY_ROW;
    if (!differs_by_row(e, node))
        return SHARED_BY_COLUMN;
    return node->by_distance && !e->settings->has_packed_heads ? SHARED_BY_DIAGONAL
                                                               : SHARED_BY_NONE;
}

/* The second row is 8 below the first, so its diagonals are those of the first, 8 columns earlier.
 */
int32_t cattn_instance_of(const Expansion *e, const Node *node, int32_t i) {
    int32_t side = i / 2 % 2, column = i / 4 * 2 + i % 2;
    if (i >= MOST_ELEMENTS)
        return node->dependence & (ON_QUERY | ON_KEY) ? i : 0;
    switch (cattn_sharing_of(e, node)) {
    case SHARED_BY_ROW:
        return differs_by_row(e, node) ? side : 0;
    case SHARED_BY_COLUMN:
        return column;
    case SHARED_BY_DIAGONAL:
        return column + 2 - 2 * side;
    default:
        return i;
    }
}

/* What an int gains from one row to the next, and from one column, if that is a constant. */
typedef struct Steps {
    uint32_t row, column;
    bool are_known;
} Steps;

// NOLINTBEGIN(misc-no-recursion): as deep as a function is long
static Steps steps_of(const Expansion *e, const Node *node, int depth) {
    bool on_row = node->dependence & e->of_row, on_column = node->dependence & e->of_column;
    if (node->type != INT_TYPE || node->dependence & ON_SCORE)
        return (Steps){0};
    if (node->opcode <= CATTN_OP_KEY || !(on_row || on_column))
        return (Steps){on_row, on_column, true};
    if ((node->opcode != CATTN_OP_ADD && node->opcode != CATTN_OP_SUB) || depth == 0)
        return (Steps){0};
    Steps a = steps_of(e, &e->program->nodes[node->operands[0]], depth - 1);
    Steps b = steps_of(e, &e->program->nodes[node->operands[1]], depth - 1);
    uint32_t sign = node->opcode == CATTN_OP_SUB ? UINT32_MAX : 1;
    return (Steps){a.row + sign * b.row, a.column + sign * b.column, a.are_known && b.are_known};
}

/* Returns whether the node is such as q - k, which is a constant away from an earlier element. */
static bool write_stepped(Expansion *e, int32_t index, int32_t to, int32_t i) {
    int32_t first = e->settings->has_packed_heads ? i & 2 : 0;
    Steps steps = steps_of(e, &e->program->nodes[index], 4);
    if (!steps.are_known || i >= MOST_ELEMENTS ||
        e->found[index][cattn_instance_of(e, &e->program->nodes[index], first)] == to)
        return false;
    uint32_t rows = 4 * (uint32_t)((i & 2) - first), columns = (uint32_t)(i / 4 * 8 + i % 2);
    cattn_print(&e->text, "add.s32 %%w%d, %%w%d, %d;\n", to, cattn_evaluate_node(e, index, first),
                (int32_t)(rows * steps.row + columns * steps.column));
    return true;
}

/* How many instructions a node takes for each element, roughly, and up to a few. */
static int32_t cost_of(const Expansion *e, const Node *node, int depth) {
    if (!(node->dependence & e->of_column) || depth == 0)
        return 0;
    int32_t cost = node->opcode == OP_LOAD ? 3 : 1;
    for (int k = 0; k < 3 && node->operands[k] != NO_NODE && !steps_of(e, node, 4).are_known; k++)
        cost += cost_of(e, &e->program->nodes[node->operands[k]], depth - 1);
    return cost;
}

/* Returns whether the node is fetched from the lane that has its diagonal in a span. That lane is
 * 2 (lane % 4) - lane / 4 + 7 for the first instance. */
static bool write_handed_round(Expansion *e, int32_t index, int32_t to, int32_t i) {
    const Node *node = &e->program->nodes[index];
    if (i >= MOST_ELEMENTS || e->elements < 16 || node->type == BOOL_TYPE ||
        cattn_sharing_of(e, node) != SHARED_BY_DIAGONAL || cost_of(e, node, 4) < 4)
        return false;
    int32_t instance = cattn_instance_of(e, node, i), column = instance / 2 * 8 + instance % 2;
    int32_t span = cattn_evaluate_node(e, index, MOST_ELEMENTS + column / SPAN_STEP);
    cattn_print(&e->text,
                "and.b32 %%operand0, %%lane0, 3; add.s32 %%operand0, %%operand0, %%operand0;\n"
                "shr.s32 %%operand1, %%lane0, 2; sub.s32 %%operand0, %%operand0, %%operand1;\n");
    cattn_print(
        &e->text,
        "add.s32 %%operand0, %%operand0, %d; shfl.sync.idx.b32 %%w%d, %%w%d, %%operand0, 31, -1;\n",
        column % SPAN_STEP + 7, to, span);
    return true;
}

/* A span lies in the warp's first row, and the first begins 15 columns before the block. */
static void write_position_in_span(Expansion *e, const Node *node, int32_t to, int32_t span) {
    if (node->dependence & e->of_row)
        cattn_print(&e->text, "shr.s32 %%w%d, %%lane0, 2; sub.s32 %%w%d, %%row0, %%w%d;\n", to, to,
                    to);
    else
        cattn_print(
            &e->text,
            "and.b32 %%operand0, %%lane0, 3; add.s32 %%operand0, %%operand0, %%operand0;\n"
            "sub.s32 %%operand0, %%column0, %%operand0; add.s32 %%operand0, %%operand0, %%lane0;\n"
            "add.s32 %%w%d, %%operand0, %d;\n",
            to, span * SPAN_STEP - 15);
}

static void write_argument(Expansion *e, const Node *node, int32_t to, int32_t i) {
    int32_t side = i / 2 % 2, own = e->settings->has_packed_heads ? side : 0;
    if (node->opcode == CATTN_OP_SCORE)
        cattn_print(&e->text, "mul.rn.f32 %%w%d, %%input%d, %%factor0;\n", to, i);
    else if (node->opcode == CATTN_OP_BATCH)
        cattn_print(&e->text, "mov.b32 %%w%d, %%batch0;\n", to);
    else if (node->opcode == CATTN_OP_HEAD)
        cattn_print(&e->text, "mov.b32 %%w%d, %%head%d;\n", to, own);
    else if (i >= MOST_ELEMENTS)
        write_position_in_span(e, node, to, i - MOST_ELEMENTS);
    else if (node->dependence & e->of_row)
        cattn_print(&e->text, "add.s32 %%w%d, %%row%d, %d;\n", to, own, 8 * (side - own));
    else
        cattn_print(&e->text, "add.s32 %%w%d, %%column0, %d;\n", to, i / 4 * 8 + i % 2);
}

static bool is_product_of_score(const Node *node) {
    return node->dependence & ON_SCORE &&
           (node->opcode == CATTN_OP_SCORE || node->opcode == CATTN_OP_MUL);
}

/* Returns whether the node is a sum that one instruction can make of a product with the score. */
static bool write_fused(Expansion *e, const Node *node, int32_t to, int32_t i) {
    const Node *nodes = e->program->nodes;
    if ((node->opcode != CATTN_OP_ADD && node->opcode != CATTN_OP_SUB) ||
        node->type != FLOAT_TYPE || node->decides)
        return false;
    int32_t which = is_product_of_score(&nodes[node->operands[0]]) ? 0 : 1;
    const Node *product = &nodes[node->operands[which]];
    if (!is_product_of_score(product))
        return false;
    int32_t other = cattn_evaluate_node(e, node->operands[1 - which], i);
    if (product->opcode == CATTN_OP_SCORE) {
        cattn_print(&e->text, "mov.b32 %%operand0, %%input%d; mov.b32 %%operand1, %%factor0;\n", i);
    } else {
        int32_t a = cattn_evaluate_node(e, product->operands[0], i),
                b = cattn_evaluate_node(e, product->operands[1], i);
        cattn_print(&e->text, "mov.b32 %%operand0, %%w%d; mov.b32 %%operand1, %%w%d;\n", a, b);
    }
    bool subtracts = node->opcode == CATTN_OP_SUB;
    if (subtracts && which == 1)
        cattn_print(&e->text, "neg.f32 %%operand1, %%operand1;\n");
    cattn_print(&e->text, "%s %%w%d, %%w%d; fma.rn.f32 %%w%d, %%operand0, %%operand1, %%w%d;\n",
                subtracts && which == 0 ? "neg.f32" : "mov.b32", to, other, to, to);
    return true;
}

/* For all elements at once. As under a soft cap, a warp whose operands are all small takes a
 * shorter way to the same bits. */
static void write_tanh_of_scores(Expansion *e, int32_t index) {
    const Node *node = &e->program->nodes[index];
    int32_t operands[MOST_ELEMENTS], largest = ++e->registers;
    cattn_print(&e->text, "mov.b32 %%w%d, 0;\n", largest);
    for (int32_t i = 0; i < e->elements; i++) {
        operands[i] = cattn_evaluate_node(e, node->operands[0], i);
        e->found[index][i] = ++e->registers;
        cattn_print(&e->text, "abs.f32 %%operand0, %%w%d; max.f32 %%w%d, %%w%d, %%operand0;\n",
                    operands[i], largest, largest);
    }
    cattn_print(&e->text,
                "setp.gt.f32 %%flag0, %%w%d, 0f%08X; vote.sync.any.pred %%flag0, %%flag0, -1;\n"
                "@%%flag0 bra large_%d;\n",
                largest, bits_of_float(SMALL_FOR_TANH), largest);
    for (int is_small = 1; is_small >= 0; is_small--) {
        for (int32_t i = 0; i < e->elements; i++) {
            Instruction instruction = {e->program,
                                       e->function,
                                       node,
                                       e->found[index][i],
                                       .operands[0] = operands[i],
                                       .is_small = is_small};
            cattn_write_instruction(&e->text, &instruction);
        }
        if (is_small)
            cattn_print(&e->text, "bra done_%d;\nlarge_%d:\n", largest, largest);
    }
    cattn_print(&e->text, "done_%d:\n", largest);
}

int32_t cattn_evaluate_node(Expansion *e, int32_t index, int32_t i) {
    const Node *node = &e->program->nodes[index];
    int32_t *found = &e->found[index][cattn_instance_of(e, node, i)];
    if (!*found && node->opcode == CATTN_OP_TANH && node->dependence & ON_SCORE && e->elements > 1)
        write_tanh_of_scores(e, index);
    if (*found)
        return *found;
    *found = ++e->registers;
    if (node->opcode <= CATTN_OP_KEY) {
        write_argument(e, node, *found, i);
    } else if (!write_stepped(e, index, *found, i) && !write_handed_round(e, index, *found, i) &&
               !write_fused(e, node, *found, i)) {
        Instruction instruction = {e->program, e->function, node, *found,
                                   .is_precise = node->decides || e->settings->is_precise};
        for (int which = 0; which < 3 && node->operands[which] != NO_NODE; which++)
            instruction.operands[which] = cattn_evaluate_node(e, node->operands[which], i);
        cattn_write_instruction(&e->text, &instruction);
    }
    return *found;
}
// NOLINTEND(misc-no-recursion)
