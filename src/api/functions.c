#include "api/functions.h"

#include "api/captured.h"
#include "api/sized.h"
#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

/* The types that an operation takes, as the bits of a set. */
enum {
    FLOATS = 1 << FLOAT_TYPE,
    INTS = 1 << INT_TYPE,
    BOOLS = 1 << BOOL_TYPE,
    ANY = FLOATS | INTS | BOOLS
};

#define TAKES(opcode, types) [opcode] = {#opcode, types}
static const struct Signature {
    const char *name;
    uint32_t types;
} signatures[LAST_PUBLIC_OPCODE + 1] = {
    TAKES(CATTN_OP_READ, INTS),
    TAKES(CATTN_OP_TO_FLOAT, INTS | BOOLS),
    TAKES(CATTN_OP_TO_INT, FLOATS | BOOLS),
    TAKES(CATTN_OP_WHERE, ANY),
    TAKES(CATTN_OP_ADD, FLOATS | INTS),
    TAKES(CATTN_OP_SUB, FLOATS | INTS),
    TAKES(CATTN_OP_MUL, FLOATS | INTS),
    TAKES(CATTN_OP_MIN, FLOATS | INTS),
    TAKES(CATTN_OP_MAX, FLOATS | INTS),
    TAKES(CATTN_OP_NEG, FLOATS | INTS),
    TAKES(CATTN_OP_ABS, FLOATS | INTS),
    TAKES(CATTN_OP_LESS, FLOATS | INTS),
    TAKES(CATTN_OP_LESS_EQUAL, FLOATS | INTS),
    TAKES(CATTN_OP_EQUAL, ANY),
    TAKES(CATTN_OP_NOT_EQUAL, ANY),
    TAKES(CATTN_OP_AND, INTS | BOOLS),
    TAKES(CATTN_OP_OR, INTS | BOOLS),
    TAKES(CATTN_OP_XOR, INTS | BOOLS),
    TAKES(CATTN_OP_NOT, INTS | BOOLS),
    TAKES(CATTN_OP_FLOOR_DIV, INTS),
    TAKES(CATTN_OP_MOD, INTS),
    TAKES(CATTN_OP_SHIFT_LEFT, INTS),
    TAKES(CATTN_OP_SHIFT_RIGHT, INTS),
    TAKES(CATTN_OP_DIV, FLOATS),
    TAKES(CATTN_OP_POW, FLOATS),
    TAKES(CATTN_OP_FLOOR, FLOATS),
    TAKES(CATTN_OP_SQRT, FLOATS),
    TAKES(CATTN_OP_EXP, FLOATS),
    TAKES(CATTN_OP_EXP2, FLOATS),
    TAKES(CATTN_OP_LOG, FLOATS),
    TAKES(CATTN_OP_LOG2, FLOATS),
    TAKES(CATTN_OP_TANH, FLOATS),
    TAKES(CATTN_OP_SIN, FLOATS),
    TAKES(CATTN_OP_COS, FLOATS),
};

static const char *const type_names[ANY + 1] = {[FLOATS] = "a float",
                                                [INTS] = "an int",
                                                [BOOLS] = "a bool",
                                                [FLOATS | INTS] = "a float or an int",
                                                [FLOATS | BOOLS] = "a float or a bool",
                                                [INTS | BOOLS] = "an int or a bool"};

/* A function whose operations are being checked in turn. */
typedef struct Checker {
    const char *name;
    Type result;
    const cattn_operation *operations;
    const Program *program;
    Type types[CATTN_MAX_OPERATIONS];
    int32_t size; /* so far, as CATTN_MAX_OPERATIONS counts it */
} Checker;

static cattn_status check_operand(const Checker *c, int32_t i, int32_t k, uint32_t types) {
    const char *opcode = signatures[c->operations[i].opcode].name;
    int32_t operand = c->operations[i].operands[k];
    if (operand < 0 || operand >= i)
        return FAIL(CATTN_INVALID,
                    "{%s}->operations[%d] is %s with operands[%d] = %d; that must be the index of "
                    "an earlier operation",
                    c->name, i, opcode, k, operand);
    if (!(types >> c->types[operand] & 1))
        return FAIL(CATTN_INVALID,
                    "{%s}->operations[%d] is %s, and its operands[%d] is %s; that must be %s",
                    c->name, i, opcode, k, type_names[1 << c->types[operand]], type_names[types]);
    return CATTN_OK;
}

/* A read or a size. */
static cattn_status check_use_of_tensor(Checker *c, int32_t i) {
    const cattn_operation *operation = &c->operations[i];
    if (operation->tensor < 0 || operation->tensor >= c->program->captured_count)
        return FAIL(CATTN_INVALID,
                    "{%s}->operations[%d].tensor is %d; the function captures %d tensors", c->name,
                    i, operation->tensor, c->program->captured_count);
    const cattn_captured *tensor = &c->program->captured[operation->tensor];
    if (operation->opcode == CATTN_OP_SIZE) {
        c->types[i] = INT_TYPE;
        if (operation->integer < 0 || operation->integer >= tensor->rank)
            return FAIL(CATTN_INVALID,
                        "{%s}->operations[%d] asks for the size of axis %d; its tensor has %d axes",
                        c->name, i, operation->integer, tensor->rank);
        return CATTN_OK;
    }
    if (!count_elements(tensor))
        return FAIL(CATTN_INVALID, "{%s} reads captured tensor %d, which has no elements", c->name,
                    operation->tensor);
    for (int32_t k = 0; k < tensor->rank; k++)
        TRY(check_operand(c, i, k, INTS));
    c->types[i] = type_of_dtype(tensor->dtype);
    c->size += max32(tensor->rank - 1, 0);
    return CATTN_OK;
}

static cattn_status check_operation(Checker *c, int32_t i) {
    const cattn_operation *operation = &c->operations[i];
    int32_t opcode = operation->opcode;
    if (opcode < CATTN_OP_SCORE || opcode > LAST_PUBLIC_OPCODE)
        return FAIL(CATTN_INVALID, "{%s}->operations[%d].opcode is %d; it must be a cattn_opcode",
                    c->name, i, opcode);
    if (opcode == CATTN_OP_SCORE && c->result == BOOL_TYPE)
        return FAIL(CATTN_INVALID,
                    "{%s}->operations[%d] is CATTN_OP_SCORE; a mask function has no score", c->name,
                    i);
    if (opcode == CATTN_OP_READ || opcode == CATTN_OP_SIZE)
        return check_use_of_tensor(c, i);
    int32_t first = opcode == CATTN_OP_WHERE;
    if (first)
        TRY(check_operand(c, i, 0, BOOLS));
    Type shared = INT_TYPE;
    for (int32_t k = first; k < arity_of(opcode); k++) {
        TRY(check_operand(c, i, k, k == first ? signatures[opcode].types : 1U << shared));
        shared = c->types[operation->operands[k]];
    }
    c->types[i] = result_type(opcode, shared);
    return CATTN_OK;
}

static cattn_status check_operations(Checker *c, int64_t count) {
    if (count < 1 || count > CATTN_MAX_OPERATIONS)
        return FAIL(CATTN_INVALID, "{%s} has %" PRId64 " operations; it must have from 1 to %d",
                    c->name, count, CATTN_MAX_OPERATIONS);
    if (!c->operations)
        return FAIL(CATTN_INVALID, "{%s}->operations is NULL; it must point to an array", c->name);
    c->size = (int32_t)count;
    for (int32_t i = 0; i < count; i++)
        TRY(check_operation(c, i));
    if (c->size > CATTN_MAX_OPERATIONS)
        return FAIL(CATTN_INVALID,
                    "{%s} has %d operations, with one for each index of a read; it must have at "
                    "most %d",
                    c->name, c->size, CATTN_MAX_OPERATIONS);
    if (c->types[count - 1] != c->result)
        return FAIL(CATTN_INVALID, "{%s} gives %s; it must give %s", c->name,
                    type_names[1 << c->types[count - 1]], type_names[1 << c->result]);
    return CATTN_OK;
}

static cattn_status make_program(const Problem *p, bool is_mask, const Program **made) {
    const char *name = is_mask ? "mask_mod" : "score_mod";
    cattn_function function;
    TRY(cattn_read_sized(name, is_mask ? p->given.mask_mod : p->given.score_mod, &function,
                         sizeof function));
    Program *program = malloc(sizeof *program);
    *made = program;
    if (!program)
        return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate %zu bytes for {%s}", sizeof *program,
                    name);
    memset(program, 0, offsetof(Program, nodes));
    TRY(cattn_check_captured(name, &function, program));
    Checker checker = {name, is_mask ? BOOL_TYPE : FLOAT_TYPE, function.operations, program, {0},
                       0};
    TRY(check_operations(&checker, function.operation_count));
    if (!is_mask && p->given.dcaptured)
        TRY(cattn_check_dcaptured(p->given.dcaptured, program));
    cattn_lower_function(&function, !is_mask && (is_backward(p) || p->tangents), program);
    return CATTN_OK;
}

cattn_status cattn_make_programs(Problem *p) {
    if (p->given.score_mod)
        TRY(make_program(p, false, &p->score_mod));
    return p->given.mask_mod ? make_program(p, true, &p->mask_mod) : CATTN_OK;
}

void cattn_free_programs(Problem *p) {
    free((void *)p->score_mod);
    free((void *)p->mask_mod);
    p->score_mod = p->mask_mod = NULL;
}
