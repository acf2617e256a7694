/* A marker stands for all of a lane's elements of a block, which lie as kernels/fragment.cuh says.
 * Each node is written only once for all the elements in which it must have the same value: once
 * for the block, for each row, for each column or for each diagonal. */
#include "cuda/host/markers.h"

#include "cuda/host/instructions.h"

#include <stdlib.h>
#include <string.h>

#define MOST_ELEMENTS 64

/* A warp's lanes have many diagonals in common. So what is costly is found for 32 of them at a
 * time, one in each lane, and then handed round. Such spans count as elements from MOST_ELEMENTS
 * on. */
#define MOST_SPANS 6
#define SPAN_STEP 24 /* columns; the rest of the 32 lets each instance lie within one span */

/* The registers through which a kernel talks to its markers:
 *
 *     batch, head, row, column   the arguments, for the lane's two rows and its first column
 *     early                      what SCORE_MOD needs and the marker EARLY has found for it
 *     lane                       its index in the warp
 *     bits                       of the pairs that MASK_BITS shows
 *     input, factor              the score is their product
 *     value                      SCORE_MOD sets it; MASK_MOD may replace it with `hidden`; and
 *                                TERMS turns it from a weight into what a `read` adds
 *     gradient                   SCORE_MOD_AND_SLOPE multiplies it by the derivative
 *     dp_minus_delta             for TERMS, which also gives the read's `tensor` and `sharing`
 *     element                    of the read's gradient: ONE_ELEMENT's or EACH_ELEMENT's */
static const char declarations[] =
    ".reg .b32 %lane<1>, %batch<1>, %head<2>, %row<2>, %column<1>, %factor<1>, %hidden<1>;\n"
    ".reg .b32 %input<64>, %value<64>, %gradient<64>, %dp_minus_delta<64>, %element<64>;\n"
    ".reg .b32 %read<1>, %tensor<1>, %sharing<1>, %bits<8>, %operand<2>, %early<64>;\n"
    ".reg .b32 %features<1>, %has_slope<1>, %has_limbs<1>, %terms<1>;\n"
    ".reg .b64 %address<2>; .reg .b16 %half<1>; .reg .pred %flag<1>;\n";

typedef struct Expansion {
    Text text;
    const Settings *settings;
    const Program *program;
    int32_t function, elements, early_registers;
    uint32_t of_row, of_column; /* ON_QUERY and ON_KEY, in some order */
    int32_t registers;          /* so far; 0 is none */
    int32_t (*found)[MOST_ELEMENTS +
                     MOST_SPANS]; /* [node][instance]: its register, once it has been written */
} Expansion;

static bool has_slope(const Program *program) {
    return program && program->slope != NO_NODE &&
           !is_float_constant(&program->nodes[program->slope], 1);
}

void cattn_declare_registers(Text *text, const Splice *splice) {
    const Program *program = splice->programs[OF_SCORE_MOD];
    cattn_write(text, declarations, strlen(declarations));
    cattn_print(text,
                "// BEGIN CONSTANTS\nmov.b32 %%features0, %u; mov.b32 %%has_slope0, %d;\n"
                "mov.b32 %%has_limbs0, %d; mov.b32 %%terms0, %d;\n// END MARKER\n",
                splice->settings.features, has_slope(program), splice->settings.has_limbs,
                program ? program->term_count : 0);
}

static bool differs_by_row(const Expansion *e, const Node *node) {
    return node->dependence & (e->of_row | (e->settings->has_packed_heads ? ON_HEAD : 0));
}

static int32_t sharing_of(const Expansion *e, const Node *node) {
    if (node->dependence & ON_SCORE)
        return SHARED_BY_NONE;
    if (!(node->dependence & e->of_column))
        return SHARED_BY_ROW;
    if (!differs_by_row(e, node))
        return SHARED_BY_COLUMN;
    return node->by_distance && !e->settings->has_packed_heads ? SHARED_BY_DIAGONAL
                                                               : SHARED_BY_NONE;
}

/* Elements with the same instance of a node have the same value. The second row is 8 below the
 * first, so its diagonals are those of the first row, 8 columns earlier. */
static int32_t instance_of(const Expansion *e, const Node *node, int32_t i) {
    int32_t side = i / 2 % 2, column = i / 4 * 2 + i % 2;
    if (i >= MOST_ELEMENTS)
        return node->dependence & (ON_QUERY | ON_KEY) ? i : 0;
    switch (sharing_of(e, node)) {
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

static int32_t evaluate(Expansion *e, int32_t index, int32_t i);

/* Returns whether the node is such as q - k, which is a constant away from an earlier element. */
static bool write_stepped(Expansion *e, int32_t index, int32_t to, int32_t i) {
    int32_t first = e->settings->has_packed_heads ? i & 2 : 0;
    Steps steps = steps_of(e, &e->program->nodes[index], 4);
    if (!steps.are_known || i >= MOST_ELEMENTS ||
        e->found[index][instance_of(e, &e->program->nodes[index], first)] == to)
        return false;
    uint32_t rows = 4 * (uint32_t)((i & 2) - first), columns = (uint32_t)(i / 4 * 8 + i % 2);
    cattn_print(&e->text, "add.s32 %%w%d, %%w%d, %d;\n", to, evaluate(e, index, first),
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
        sharing_of(e, node) != SHARED_BY_DIAGONAL || cost_of(e, node, 4) < 4)
        return false;
    int32_t instance = instance_of(e, node, i), column = instance / 2 * 8 + instance % 2;
    int32_t span = evaluate(e, index, MOST_ELEMENTS + column / SPAN_STEP);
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
    int32_t other = evaluate(e, node->operands[1 - which], i);
    if (product->opcode == CATTN_OP_SCORE) {
        cattn_print(&e->text, "mov.b32 %%operand0, %%input%d; mov.b32 %%operand1, %%factor0;\n", i);
    } else {
        int32_t a = evaluate(e, product->operands[0], i), b = evaluate(e, product->operands[1], i);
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
        operands[i] = evaluate(e, node->operands[0], i);
        e->found[index][i] = ++e->registers;
        cattn_print(&e->text, "abs.f32 %%operand0, %%w%d; max.f32 %%w%d, %%w%d, %%operand0;\n",
                    operands[i], largest, largest);
    }
    cattn_print(&e->text,
                "setp.gt.f32 %%flag0, %%w%d, 0f%08X; vote.sync.any.pred %%flag0, %%flag0, -1;\n"
                "@%%flag0 bra large_%d;\n",
                largest, bits_of_float(SMALL_FOR_TANH), largest);
    for (int is_small = 1; is_small >= 0; is_small--) {
        for (int32_t i = 0; i < e->elements; i++)
            cattn_write_instruction(&e->text, &(Instruction){e->program,
                                                             e->function,
                                                             node,
                                                             e->found[index][i],
                                                             {operands[i]},
                                                             .is_small = is_small});
        if (is_small)
            cattn_print(&e->text, "bra done_%d;\nlarge_%d:\n", largest, largest);
    }
    cattn_print(&e->text, "done_%d:\n", largest);
}

/* Gives the register that holds a node's value in element i. */
static int32_t evaluate(Expansion *e, int32_t index, int32_t i) {
    const Node *node = &e->program->nodes[index];
    int32_t *found = &e->found[index][instance_of(e, node, i)];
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
            instruction.operands[which] = evaluate(e, node->operands[which], i);
        cattn_write_instruction(&e->text, &instruction);
    }
    return *found;
}
// NOLINTEND(misc-no-recursion)

/* Gives a node's instances their `early` registers, from `first` on, and returns how many. */
static int32_t hand_over(Expansion *e, int32_t index, int32_t first, bool finds) {
    const Node *node = &e->program->nodes[index];
    uint64_t done = 0;
    for (int32_t i = 0; i < e->elements; i++) {
        int32_t instance = instance_of(e, node, i);
        if (done >> instance & 1)
            continue;
        done |= (uint64_t)1 << instance;
        if (finds)
            cattn_print(&e->text, "mov.b32 %%early%d, %%w%d;\n", first + instance,
                        evaluate(e, index, i));
        else
            cattn_print(&e->text, "mov.b32 %%w%d, %%early%d;\n",
                        e->found[index][instance] = ++e->registers, first + instance);
    }
    return __builtin_popcountll(done);
}

/* What meets the score, but does not depend on it, can be found while the scores are being
 * computed. As much of it is as fits the registers that the kernel then has to spare. */
static void hand_over_early(Expansion *e, bool finds) {
    const Node *nodes = e->program->nodes;
    bool is_taken[MOST_NODES] = {false};
    int32_t used = 0;
    for (int32_t user = 0; user <= e->program->result; user++) {
        for (int which = 0; which < 3 && nodes[user].dependence & ON_SCORE; which++) {
            int32_t index = nodes[user].operands[which];
            if (index == NO_NODE || is_taken[index] || nodes[index].dependence & ON_SCORE ||
                nodes[index].type == BOOL_TYPE || nodes[index].operands[0] == NO_NODE)
                continue;
            int32_t most = max32(instance_of(e, &nodes[index], e->elements - 1),
                                 instance_of(e, &nodes[index], e->elements - 3));
            is_taken[index] = used + most < e->early_registers;
            used += is_taken[index] ? hand_over(e, index, used, finds) : 0;
        }
    }
}

static void write_score(Expansion *e, int32_t i) {
    cattn_print(&e->text, "mov.b32 %%value%d, %%w%d;\n", i, evaluate(e, e->program->result, i));
}

static void write_score_and_slope(Expansion *e, int32_t i) {
    write_score(e, i);
    if (has_slope(e->program))
        cattn_print(&e->text, "mul.rn.f32 %%gradient%d, %%gradient%d, %%w%d;\n", i, i,
                    evaluate(e, e->program->slope, i));
}

static void write_mask(Expansion *e, int32_t i) {
    cattn_print(&e->text, "selp.b32 %%value%d, %%value%d, %%hidden0, %%t%d;\n", i, i,
                evaluate(e, e->program->result, i));
}

static void write_mask_bits(Expansion *e) {
    for (int32_t word = 0; word < 8; word++)
        cattn_print(&e->text, "mov.b32 %%bits%d, 0;\n", word);
    for (int32_t i = 0; i < e->elements; i++) {
        int32_t column = i / 4 * 8 + i % 2, word = column / 32 * 2 + i / 2 % 2;
        cattn_print(&e->text, "@%%t%d or.b32 %%bits%d, %%bits%d, %u;\n",
                    evaluate(e, e->program->result, i), word, word, 1U << column % 32);
    }
}

/* A hidden pair has a weight of 0, but its factor may be NaN. */
static void write_term(Expansion *e, const GradientTerm *term, int32_t i) {
    if (i == 0)
        cattn_print(&e->text, "mov.b32 %%tensor0, %d; mov.b32 %%sharing0, %d;\n", term->tensor,
                    sharing_of(e, &e->program->nodes[term->element]));
    if (is_float_constant(&e->program->nodes[term->factor], 1)) {
        cattn_print(&e->text, "mul.f32 %%value%d, %%value%d, %%dp_minus_delta%d;\n", i, i, i);
        return;
    }
    cattn_print(&e->text,
                "mul.rn.f32 %%operand0, %%dp_minus_delta%d, %%w%d;\n"
                "setp.neu.f32 %%flag0, %%value%d, 0f00000000;\n"
                "@%%flag0 mul.rn.f32 %%value%d, %%value%d, %%operand0;\n",
                i, evaluate(e, term->factor, i), i, i, i);
}

static void write_element(Expansion *e, const GradientTerm *term, int32_t i) {
    cattn_print(&e->text, "mov.b32 %%element%d, %%w%d;\n", i, evaluate(e, term->element, i));
}

/* A branch for each value of `read`. The last needs no test, so that one read needs no branch. */
static void write_reads(Expansion *e, void (*write)(Expansion *, const GradientTerm *, int32_t)) {
    const int32_t count = e->program->term_count;
    for (int32_t read = 0; read < count; read++) {
        if (read < count - 1)
            cattn_print(&e->text, "setp.ne.s32 %%flag0, %%read0, %d; @%%flag0 bra after_%d;\n",
                        read, read);
        memset(e->found, 0, (size_t)e->program->count * sizeof *e->found);
        for (int32_t i = 0; i < e->elements; i++)
            write(e, &e->program->terms[read], i);
        if (read < count - 1)
            cattn_print(&e->text, "bra after_%d;\n", count - 1);
        cattn_print(&e->text, "after_%d:\n", read);
    }
}

static bool is_named(const char *marker, const char *name) {
    return strncmp(marker, name, strlen(name)) == 0 && marker[strlen(name)] == ' ';
}

/* Where the host has no function, or no gradient to find, the kernel never comes to the marker. */
static void expand(Expansion *e, const char *marker) {
    if (is_named(marker, "TERMS")) {
        write_reads(e, write_term);
    } else if (is_named(marker, "ONE_ELEMENT") || is_named(marker, "EACH_ELEMENT")) {
        write_reads(e, write_element);
    } else if (is_named(marker, "EARLY")) {
        hand_over_early(e, true);
    } else if (is_named(marker, "MASK_BITS")) {
        write_mask_bits(e);
    } else if (is_named(marker, "MASK_MOD")) {
        for (int32_t i = 0; i < e->elements; i++)
            write_mask(e, i);
    } else {
        hand_over_early(e, false);
        for (int32_t i = 0; i < e->elements; i++)
            (is_named(marker, "SCORE_MOD") ? write_score : write_score_and_slope)(e, i);
    }
}

void cattn_expand_marker(Text *text, const Splice *splice, const char *marker) {
    char *numbers = strchr(marker, ' ');
    int32_t function = strncmp(marker, "MASK_", 5) == 0 ? OF_MASK_MOD : OF_SCORE_MOD;
    Expansion e = {
        .settings = &splice->settings, .program = splice->programs[function], .function = function};
    if (!e.program)
        return;
    cattn_print(text, "// BEGIN %.*s\n", (int)(numbers - marker), marker);
    e.elements = (int32_t)strtol(numbers, &numbers, 10);
    e.of_row = strtol(numbers, &numbers, 10) ? ON_KEY : ON_QUERY;
    e.early_registers = (int32_t)strtol(numbers, NULL, 10);
    e.of_column = e.of_row ^ (ON_KEY | ON_QUERY);
    e.found = calloc((size_t)e.program->count, sizeof *e.found);
    if (e.found)
        expand(&e, marker);
    text->has_failed |= !e.found || e.text.has_failed;
    cattn_print(text, "{ .reg .b32 %%w<%d>; .reg .pred %%t<%d>;\n", e.registers + 1,
                e.registers + 1);
    cattn_write(text, e.text.data, e.text.length);
    cattn_print(text, "}\n// END MARKER\n");
    free(e.text.data);
    free((void *)e.found);
}
