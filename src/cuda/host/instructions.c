#include "cuda/host/instructions.h"

#include "cuda/abi/functions.h"
#include "cuda/host/kernels.h"

#include <stdio.h>
#include <string.h>

_Static_assert(MOST_CAPTURED == CATTN_MAX_CAPTURED && MOST_AXES == CATTN_MAX_RANK, "as in cattn.h");

/* In a pattern, $a, $b and $c are the operands and $d is the result. One that begins with @ names a
 * routine of kernels/score/routines.cu. Each rounding is stated, so that ptxas fuses nothing, and
 * every kernel finds the same score. */
static const char *const on_floats[OPCODES] = {
    [CATTN_OP_TO_INT] = "cvt.rzi.s32.f32 $d, $a;",
    [CATTN_OP_WHERE] = "selp.b32 $d, $b, $c, $a;",
    [CATTN_OP_ADD] = "add.rn.f32 $d, $a, $b;",
    [CATTN_OP_SUB] = "sub.rn.f32 $d, $a, $b;",
    [CATTN_OP_MUL] = "mul.rn.f32 $d, $a, $b;",
    [CATTN_OP_MIN] = "min.NaN.f32 $d, $a, $b;",
    [CATTN_OP_MAX] = "max.NaN.f32 $d, $a, $b;",
    [CATTN_OP_NEG] = "neg.f32 $d, $a;",
    [CATTN_OP_ABS] = "abs.f32 $d, $a;",
    [CATTN_OP_LESS] = "setp.lt.f32 $d, $a, $b;",
    [CATTN_OP_LESS_EQUAL] = "setp.le.f32 $d, $a, $b;",
    [CATTN_OP_EQUAL] = "setp.eq.f32 $d, $a, $b;",
    [CATTN_OP_NOT_EQUAL] = "setp.neu.f32 $d, $a, $b;",
    [CATTN_OP_DIV] = "div.full.f32 $d, $a, $b;",
    [CATTN_OP_POW] = "@pow",
    [CATTN_OP_FLOOR] = "cvt.rmi.f32.f32 $d, $a;",
    [CATTN_OP_SQRT] = "sqrt.approx.f32 $d, $a;",
    [CATTN_OP_EXP] = "mul.rn.f32 $d, $a, 0f3FB8AA3B; ex2.approx.ftz.f32 $d, $d;",
    [CATTN_OP_EXP2] = "ex2.approx.ftz.f32 $d, $a;",
    [CATTN_OP_LOG] = "lg2.approx.f32 $d, $a; mul.rn.f32 $d, $d, 0f3F317218;",
    [CATTN_OP_LOG2] = "lg2.approx.f32 $d, $a;",
    [CATTN_OP_TANH] = "@tanh",
    [CATTN_OP_SIN] = "@sin",
    [CATTN_OP_COS] = "@cos"};

static const char *const on_floats_precisely[OPCODES] = {
    [CATTN_OP_DIV] = "@precise_div",   [CATTN_OP_POW] = "@precise_pow",
    [CATTN_OP_SQRT] = "@precise_sqrt", [CATTN_OP_EXP] = "@precise_exp",
    [CATTN_OP_EXP2] = "@precise_exp2", [CATTN_OP_LOG] = "@precise_log",
    [CATTN_OP_LOG2] = "@precise_log2", [CATTN_OP_SIN] = "@precise_sin",
    [CATTN_OP_COS] = "@precise_cos"};

/* Without a sign, the lesser of a and a + b is the sum just where that counts from the end. */
static const char wrap_and_clamp[] =
    "add.s32 $d, $a, $b; min.u32 $d, $d, $a; "
    "sub.s32 %operand0, $b, 1; min.s32 $d, $d, %operand0; max.s32 $d, $d, 0;";

static const char *const on_ints[OPCODES] = {[CATTN_OP_TO_FLOAT] = "cvt.rn.f32.s32 $d, $a;",
                                             [CATTN_OP_WHERE] = "selp.b32 $d, $b, $c, $a;",
                                             [CATTN_OP_ADD] = "add.s32 $d, $a, $b;",
                                             [CATTN_OP_SUB] = "sub.s32 $d, $a, $b;",
                                             [CATTN_OP_MUL] = "mul.lo.s32 $d, $a, $b;",
                                             [CATTN_OP_MIN] = "min.s32 $d, $a, $b;",
                                             [CATTN_OP_MAX] = "max.s32 $d, $a, $b;",
                                             [CATTN_OP_NEG] = "neg.s32 $d, $a;",
                                             [CATTN_OP_ABS] = "abs.s32 $d, $a;",
                                             [CATTN_OP_LESS] = "setp.lt.s32 $d, $a, $b;",
                                             [CATTN_OP_LESS_EQUAL] = "setp.le.s32 $d, $a, $b;",
                                             [CATTN_OP_EQUAL] = "setp.eq.s32 $d, $a, $b;",
                                             [CATTN_OP_NOT_EQUAL] = "setp.ne.s32 $d, $a, $b;",
                                             [CATTN_OP_AND] = "and.b32 $d, $a, $b;",
                                             [CATTN_OP_OR] = "or.b32 $d, $a, $b;",
                                             [CATTN_OP_XOR] = "xor.b32 $d, $a, $b;",
                                             [CATTN_OP_NOT] = "not.b32 $d, $a;",
                                             [CATTN_OP_FLOOR_DIV] = "@floor_div",
                                             [CATTN_OP_MOD] = "@mod",
                                             [CATTN_OP_SHIFT_LEFT] = "shl.b32 $d, $a, $b;",
                                             [CATTN_OP_SHIFT_RIGHT] = "shr.s32 $d, $a, $b;",
                                             [OP_INDEX] = wrap_and_clamp};

static const char choose_bool[] =
    "and.pred $d, $a, $b; not.pred %flag0, $a; and.pred %flag0, %flag0, $c; "
    "or.pred $d, $d, %flag0;";

static const char *const on_bools[OPCODES] = {
    [CATTN_OP_TO_FLOAT] = "selp.b32 $d, 0x3f800000, 0, $a;",
    [CATTN_OP_TO_INT] = "selp.b32 $d, 1, 0, $a;",
    [CATTN_OP_WHERE] = choose_bool,
    [CATTN_OP_EQUAL] = "xor.pred $d, $a, $b; not.pred $d, $d;",
    [CATTN_OP_NOT_EQUAL] = "xor.pred $d, $a, $b;",
    [CATTN_OP_AND] = "and.pred $d, $a, $b;",
    [CATTN_OP_OR] = "or.pred $d, $a, $b;",
    [CATTN_OP_XOR] = "xor.pred $d, $a, $b;",
    [CATTN_OP_NOT] = "not.pred $d, $a;"};

static const char *const loads[] = {
    [CATTN_F32] = "ld.global.nc.b32 $d, [%address0];",
    [CATTN_BF16] = "ld.global.nc.u16 $d, [%address0]; shl.b32 $d, $d, 16;",
    [CATTN_F16] = "ld.global.nc.b16 %half0, [%address0]; cvt.f32.f16 $d, %half0;",
    [CATTN_BOOL] = "ld.global.nc.u8 %operand0, [%address0]; setp.ne.s32 $d, %operand0, 0;",
    [CATTN_U8] = "ld.global.nc.u8 $d, [%address0];",
    [CATTN_I32] = "ld.global.nc.b32 $d, [%address0];",
    [CATTN_I64] = "ld.global.nc.b32 $d, [%address0];"};

static const Node *operand_of(const Instruction *in, int which) {
    return &in->program->nodes[in->node->operands[which]];
}

static void write_pattern(Text *text, const Instruction *in, const char *pattern) {
    for (const char *sign; (sign = strchr(pattern, '$')); pattern = sign + 2) {
        int which = sign[1] - 'a';
        const Node *node = which == 3 ? in->node : operand_of(in, which);
        cattn_write(text, pattern, (size_t)(sign - pattern));
        cattn_print(text, "%%%c%d", node->type == BOOL_TYPE ? 't' : 'w',
                    which == 3 ? in->result : in->operands[which]);
    }
    cattn_print(text, "%s\n", pattern);
}

/* nvcc ends a routine's body with its only `ret`. */
static void paste_routine(Text *text, const Instruction *in, const char *name) {
    char heading[64];
    (void)snprintf(heading, sizeof heading, "routine_%s(", name);
    const char *body = strchr(strstr(cattn_routines, heading), '{');
    write_pattern(text, in, "mov.b32 %operand0, $a;");
    if (in->node->operands[1] != NO_NODE)
        write_pattern(text, in, "mov.b32 %operand1, $b;");
    cattn_print(text, "// ROUTINE %s\n", name);
    cattn_write(text, body, (size_t)(strstr(body, "ret;") - body));
    write_pattern(text, in, "} // END ROUTINE\nmov.b32 $d, %operand0;");
}

/* Of a member of the node's CapturedView, in the kernel's second parameter. */
static size_t offset_of_view(const Instruction *in, size_t member) {
    size_t index = (size_t)in->function * MOST_CAPTURED + in->node->tensor;
    return offsetof(FunctionParams, captured) + index * sizeof(CapturedView) + member;
}

static void write_leaf(Text *text, const Instruction *in) {
    const Node *node = in->node;
    if (node->opcode == CATTN_OP_SIZE || node->opcode == OP_STRIDE) {
        size_t array = node->opcode == OP_STRIDE ? offsetof(CapturedView, stride)
                                                 : offsetof(CapturedView, shape);
        cattn_print(text, "ld.param.b32 %%w%d, [functions+%zu];\n", in->result,
                    offset_of_view(in, array + sizeof(int32_t) * (size_t)node->constant.i));
    } else if (node->type == BOOL_TYPE) {
        cattn_print(text, "setp.ne.s32 %%t%d, %d, 0;\n", in->result, node->constant.i);
    } else {
        cattn_print(text, "mov.b32 %%w%d, 0x%08x;\n", in->result, (uint32_t)node->constant.i);
    }
}

/* ptxas makes one instruction of this product and sum, but three of a mad.wide. */
static void write_load(Text *text, const Instruction *in) {
    int32_t dtype = in->program->captured[in->node->tensor].dtype;
    cattn_print(text,
                "ld.param.b64 %%address0, [functions+%zu]; mul.wide.s32 %%address1, %%w%d, %d; "
                "add.s64 %%address0, %%address0, %%address1;\n",
                offset_of_view(in, offsetof(CapturedView, data)), in->operands[0],
                (int)captured_element_bytes(dtype));
    write_pattern(text, in, loads[dtype]);
}

/* With a below 0, a / b rounded down is ~(~a / b). ptxas turns the division into a product. */
static void divide_by_constant(Text *text, const Instruction *in, uint32_t divisor) {
    bool wants_quotient = in->node->opcode == CATTN_OP_FLOOR_DIV;
    if (divisor & (divisor - 1)) {
        write_pattern(text, in,
                      "shr.s32 %operand0, $a, 31; xor.b32 $d, $a, %operand0; "
                      "div.u32 $d, $d, $b; xor.b32 $d, $d, %operand0;");
        if (!wants_quotient)
            write_pattern(text, in, "mul.lo.s32 $d, $d, $b; sub.s32 $d, $a, $d;");
    } else {
        cattn_print(text, "%s %%w%d, %%w%d, %u;\n", wants_quotient ? "shr.s32" : "and.b32",
                    in->result, in->operands[0],
                    wants_quotient ? (uint32_t)__builtin_ctz(divisor) : divisor - 1);
    }
}

/* Returns whether there is a shorter way for this constant b. */
static bool write_division(Text *text, const Instruction *in) {
    const Node *b = operand_of(in, 1);
    if (b->opcode == CATTN_OP_INT && b->constant.i > 0) {
        divide_by_constant(text, in, (uint32_t)b->constant.i);
        return true;
    }
    if (b->opcode != CATTN_OP_FLOAT || in->is_precise || !isnormal(1 / b->constant.f))
        return false;
    cattn_print(text, "mul.rn.f32 %%w%d, %%w%d, 0f%08X;\n", in->result, in->operands[0],
                bits_of_float(1 / b->constant.f));
    return true;
}

/* Bounds on an int, as far as a few steps back tell. They spare most clamped indices their wrap. */
typedef struct Limits {
    int64_t least, most;
} Limits;

// NOLINTNEXTLINE(misc-no-recursion): `depth` bounds it
static Limits limits_of(const Node *nodes, int32_t index, int depth) {
    const Node *node = &nodes[index];
    const Limits any = {INT32_MIN, INT32_MAX};
    if (node->opcode == CATTN_OP_INT)
        return (Limits){node->constant.i, node->constant.i};
    if (node->type != INT_TYPE || node->operands[1] == NO_NODE || depth == 0)
        return any;
    Limits a = limits_of(nodes, node->operands[0], depth - 1);
    Limits b = limits_of(nodes, node->operands[1], depth - 1);
    Limits sum = {a.least + b.least, a.most + b.most};
    switch (node->opcode) {
    case CATTN_OP_MIN:
        return (Limits){min64(a.least, b.least), min64(a.most, b.most)};
    case CATTN_OP_MAX:
        return (Limits){max64(a.least, b.least), max64(a.most, b.most)};
    case CATTN_OP_ADD:
        return sum.least < any.least || sum.most > any.most ? any : sum;
    default:
        return any;
    }
}

/* A key is below 0 only where it is hidden. */
static bool is_never_negative(const Instruction *in) {
    int32_t opcode = operand_of(in, 0)->opcode;
    return opcode == CATTN_OP_BATCH || opcode == CATTN_OP_HEAD || opcode == CATTN_OP_KEY ||
           limits_of(in->program->nodes, in->node->operands[0], 4).least >= 0;
}

static const char *pattern_of(const Instruction *in) {
    int32_t opcode = in->node->opcode;
    if (in->is_small)
        return "@small_tanh";
    if (opcode == OP_INDEX && is_never_negative(in))
        return "sub.s32 $d, $b, 1; min.u32 $d, $d, $a;";
    int32_t type = opcode == CATTN_OP_WHERE ? in->node->type : operand_of(in, 0)->type;
    if (type != FLOAT_TYPE)
        return (type == INT_TYPE ? on_ints : on_bools)[opcode];
    return in->is_precise && on_floats_precisely[opcode] ? on_floats_precisely[opcode]
                                                         : on_floats[opcode];
}

void cattn_write_instruction(Text *text, const Instruction *in) {
    int32_t opcode = in->node->opcode;
    bool divides = opcode == CATTN_OP_DIV || opcode == CATTN_OP_FLOOR_DIV || opcode == CATTN_OP_MOD;
    if (in->node->operands[0] == NO_NODE) {
        write_leaf(text, in);
    } else if (opcode == OP_LOAD) {
        write_load(text, in);
    } else if (!divides || !write_division(text, in)) {
        const char *pattern = pattern_of(in);
        if (pattern[0] == '@')
            paste_routine(text, in, pattern + 1);
        else
            write_pattern(text, in, pattern);
    }
}
