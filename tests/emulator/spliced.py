"""Translates into C the PTX that the host put in the place of a kernel's markers.

It follows the PTX ISA's account of each instruction, and knows only those that the host writes.
Approximate ones are given libm's results. A register of any type is held as its bits.
"""

import re

PRELUDE = r"""
#include "gpu/instructions.h"
#include <math.h>
#include <string.h>
#define TYPE(name, type, bits) \
    static type name(uint64_t x) { return (union { bits b; type t; }){.b = x}.t; } \
    static uint64_t of_##name(type x) { return (union { type t; bits b; }){.t = x}.b; }
TYPE(f32, float, uint32_t) TYPE(f64, double, uint64_t) TYPE(s32, int32_t, uint32_t)
TYPE(u32, uint32_t, uint32_t) TYPE(b32, uint32_t, uint32_t) TYPE(b64, uint64_t, uint64_t)
TYPE(b16, uint16_t, uint16_t) TYPE(u16, uint16_t, uint16_t) TYPE(u8, uint8_t, uint8_t)
TYPE(s64, int64_t, uint64_t) TYPE(pred, bool, uint8_t)
static float f16(uint64_t x) { return gpu_widen(GPU_f16, x); }
static float ftz(float x) { return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x; }
static int32_t to_int(double x) { return isnan(x) ? 0 : fmin(fmax(x, INT32_MIN), INT32_MAX); }
static bool any_lane(bool own) {
    uint64_t all[32], any = 0;
    gpu_gather(~0U, "vote.sync", own, all);
    for (int lane = 0; lane < 32; lane++) any |= all[lane];
    return any;
}
static uint32_t from_lane(uint32_t own, uint32_t lane) {
    uint64_t all[32];
    gpu_gather(~0U, "shfl.sync", own, all);
    return all[lane % 32];
}
void markers(const char *name, GpuRegisters *own, const char *functions) {
    uint64_t address[2], flag[1];
    uint32_t operand[2];
    uint16_t half[1];
"""
SHARED = re.compile(
    "batch|head|row|column|factor|hidden|input|value|gradient|dp_minus_delta|element|read|tensor"
    "|lane|bits|early|sharing|features|has_slope|has_limbs|terms"
)

# An instruction without its type, or with it where that matters.
MEANINGS = {
    "mov": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "mul.lo": "{0} * {1}",
    "div.full": "{0} / {1}",
    "div.u32": "{0} / {1}",
    "fma.f32": "fmaf({0}, {1}, {2})",
    "fma.f64": "fma({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "abs.s32": "{0} < 0 ? -{0} : {0}",
    "min": "fmin({0}, {1})",
    "max": "fmax({0}, {1})",
    "min.NaN": "isnan({0}) || isnan({1}) ? NAN : fmin({0}, {1})",
    "max.NaN": "isnan({0}) || isnan({1}) ? NAN : fmax({0}, {1})",
    "copysign": "copysign({1}, {0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not.b32": "~{0}",
    "not.pred": "!{0}",
    "shl.b32": "{1} < 32 ? {0} << {1} : 0",
    "shr.s32": "{0} >> (u32({1}) < 32 ? {1} : 31)",
    "selp": "{2} ? {0} : {1}",
    "sqrt.approx": "sqrtf({0})",
    "lg2.approx": "log2f({0})",
    "sin.approx": "sinf({0})",
    "cos.approx": "cosf({0})",
    "ex2.approx.ftz": "ftz(exp2f({0}))",
    "rcp.approx.ftz": "ftz(1 / ftz({0}))",
    "vote.sync.any": "any_lane({0})",
    "shfl.sync.idx": "from_lane({0}, {1})",
    "setp.eq": "{0} == {1}",
    "setp.ne.s32": "{0} != {1}",
    "setp.neu": "{0} != {1}",
    "setp.lt": "{0} < {1}",
    "setp.le": "{0} <= {1}",
    "setp.gt": "{0} > {1}",
    "setp.gtu": "!({0} <= {1})",
}
ROUNDINGS = {"": "", "rmi": "floor", "rni": "rint", "rzi": "to_int"}


def bits_of(operand):
    if found := re.fullmatch(r"%(\w+?)(\d+)", operand):
        name, index = found.groups()
        return f"{'own->' if SHARED.fullmatch(name) else ''}{name}[{index}]"
    if found := re.fullmatch(r"{(%\w+),(%\w+)}", operand):
        return "(u32({}) | (uint64_t){} << 32)".format(*map(bits_of, found.groups()))
    return re.sub("^0[fd]", "0x", operand) + "LL"


def value_of(words, operands):
    """The bits of an instruction's result."""
    *names, kind = words
    if names[0] == "ld":
        place = operands[0].strip("[]")
        address = place if names[1] == "param" else bits_of(place)
        return f"*(const uint{kind[1:]}_t *)({address})"
    bits = [bits_of(operand) for operand in operands]
    if names == ["mul", "wide"]:
        return f"(int64_t)s32({bits[0]}) * s32({bits[1]})"
    if names[0] == "cvt":
        return f"of_{names[-1]}({ROUNDINGS[''.join(names[1:-1])]}({kind}({bits[0]})))"
    values = [f"{kind}({x})" for x in bits]
    if names == ["selp"]:
        values[2] = bits[2]
    meaning = MEANINGS.get(".".join(words)) or MEANINGS[".".join(names)]
    return f"of_{'pred' if names[0] == 'setp' else kind}({meaning.format(*values)})"


def translate_statement(statement, marker):
    if found := re.fullmatch(r"\.reg \.\w+ %(\w+)<(\d+)>", statement):
        return "uint64_t {}[{}];".format(*found.groups())
    if statement.startswith(".reg"):
        return f"uint64_t {statement.split()[-1]}[1];"
    if found := re.fullmatch(r"@(\S+) (.*)", statement):
        return f"if ({bits_of(found[1])}) {translate_statement(found[2], marker)}"
    opcode, rest = statement.split(None, 1)
    if opcode == "bra":
        return f"goto {marker}_{rest};"
    result, *operands = re.findall(r"{.*}|[^, ]+", rest)
    words = [word for word in opcode.split(".") if word != "rn"]
    return f"{bits_of(result)} = {value_of(words, operands)};"


def translate_marker(marker, code):
    code = re.sub(r"(?<!pred )\bchosen", "%chosen0", re.sub("//.*", "", code))
    for piece in re.findall(r"[{}]|\w+:|[^\s;][^;]*;", code):
        if piece.endswith(";"):
            yield translate_statement(piece[:-1], marker)
        else:
            yield f"{marker}_{piece};" if piece.endswith(":") else piece


def translate(ptx):
    """A kernel's markers of one name are all alike."""
    lines = [PRELUDE]
    for marker, code in dict(re.findall(r"// BEGIN (\w+)\n(.*?)// END MARKER", ptx, re.S)).items():
        lines += [f'if (!strcmp(name, "{marker}")) {{', *translate_marker(marker, code), "}"]
    return "\n".join([*lines, "}"])
