#include "cuda/host/markers.h"

#include "cuda/host/expansion.h"

#include <stdlib.h>
#include <string.h>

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

/* Gives a node's instances their `early` registers, from `first` on, and returns how many. */
static int32_t hand_over(Expansion *e, int32_t index, int32_t first, bool finds) {
    const Node *node = &e->program->nodes[index];
    uint64_t done = 0;
    for (int32_t i = 0; i < e->elements; i++) {
        int32_t instance = cattn_instance_of(e, node, i);
        if (done >> instance & 1)
            continue;
        done |= (uint64_t)1 << instance;
        if (finds)
            cattn_print(&e->text, "mov.b32 %%early%d, %%w%d;\n", first + instance,
                        cattn_evaluate_node(e, index, i));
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
            int32_t most = max32(cattn_instance_of(e, &nodes[index], e->elements - 1),
                                 cattn_instance_of(e, &nodes[index], e->elements - 3));
            is_taken[index] = used + most < e->early_registers;
            used += is_taken[index] ? hand_over(e, index, used, finds) : 0;
        }
    }
}

static void write_score(Expansion *e, int32_t i) {
    cattn_print(&e->text, "mov.b32 %%value%d, %%w%d;\n", i,
                cattn_evaluate_node(e, e->program->result, i));
}

static void write_score_and_slope(Expansion *e, int32_t i) {
    write_score(e, i);
    if (has_slope(e->program))
        cattn_print(&e->text, "mul.rn.f32 %%gradient%d, %%gradient%d, %%w%d;\n", i, i,
                    cattn_evaluate_node(e, e->program->slope, i));
}

static void write_mask(Expansion *e, int32_t i) {
    cattn_print(&e->text, "selp.b32 %%value%d, %%value%d, %%hidden0, %%t%d;\n", i, i,
                cattn_evaluate_node(e, e->program->result, i));
}

static void write_mask_bits(Expansion *e) {
    for (int32_t word = 0; word < 8; word++)
        cattn_print(&e->text, "mov.b32 %%bits%d, 0;\n", word);
    for (int32_t i = 0; i < e->elements; i++) {
        int32_t column = i / 4 * 8 + i % 2, word = column / 32 * 2 + i / 2 % 2;
        cattn_print(&e->text, "@%%t%d or.b32 %%bits%d, %%bits%d, %u;\n",
                    cattn_evaluate_node(e, e->program->result, i), word, word, 1U << column % 32);
    }
}

/* A hidden pair has a weight of 0, but its factor may be NaN. */
static void write_term(Expansion *e, const GradientTerm *term, int32_t i) {
    if (i == 0)
        cattn_print(&e->text, "mov.b32 %%tensor0, %d; mov.b32 %%sharing0, %d;\n", term->tensor,
                    cattn_sharing_of(e, &e->program->nodes[term->element]));
    if (is_float_constant(&e->program->nodes[term->factor], 1)) {
        cattn_print(&e->text, "mul.f32 %%value%d, %%value%d, %%dp_minus_delta%d;\n", i, i, i);
        return;
    }
    cattn_print(&e->text,
                "mul.rn.f32 %%operand0, %%dp_minus_delta%d, %%w%d;\n"
                "setp.neu.f32 %%flag0, %%value%d, 0f00000000;\n"
                "@%%flag0 mul.rn.f32 %%value%d, %%value%d, %%operand0;\n",
                i, cattn_evaluate_node(e, term->factor, i), i, i, i);
}

static void write_element(Expansion *e, const GradientTerm *term, int32_t i) {
    cattn_print(&e->text, "mov.b32 %%element%d, %%w%d;\n", i,
                cattn_evaluate_node(e, term->element, i));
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
