"""What a function may call, under the names and parameters of PyTorch, in the library's opcodes."""

import math
from collections.abc import Callable

from cattn._functions.program import (
    BOOL,
    FLOAT,
    INT,
    Opcode,
    Program,
    Unsupported,
    Value,
    type_of_dtype,
)

Operation = Callable[..., Value]


def _primitive(opcode: int, least: int, gives: int | None = None) -> Operation:
    return lambda self, *operands: self.apply(opcode, least, *operands, gives=gives)


def _arithmetic(opcode: int, of_bools: int) -> Operation:
    def operation(self: Program, input: object, other: object) -> Value:
        is_logic = self.type_of(input) == BOOL == self.type_of(other)
        return self.apply(of_bools if is_logic else opcode, BOOL, input, other)

    return operation


def _bitwise(opcode: int, least: int = BOOL) -> Operation:
    def operation(self: Program, *operands: object) -> Value:
        result = self.apply(opcode, least, *operands)
        if result.kind == FLOAT:
            raise Unsupported("gives a float to &, |, ^, ~, << or >>; put comparisons in brackets")
        return result

    return operation


def _logical(opcode: int) -> Operation:
    return lambda self, *operands: self.apply(opcode, BOOL, *[self.cast(x, BOOL) for x in operands])


def _cast(type: int) -> Operation:
    return lambda self, input: self.cast(input, type)


def _names_a_dtype(x: object) -> bool:
    return isinstance(x, str) and not x.startswith(("cpu", "cuda", "meta"))


class Operations(Program):
    """Each public member is one operation."""

    add = _arithmetic(Opcode.ADD, Opcode.OR)
    sub = _primitive(Opcode.SUB, INT)
    mul = _arithmetic(Opcode.MUL, Opcode.AND)
    true_divide = _primitive(Opcode.DIV, FLOAT)
    minimum = _arithmetic(Opcode.MIN, Opcode.AND)
    maximum = _arithmetic(Opcode.MAX, Opcode.OR)
    neg = _primitive(Opcode.NEG, INT)
    abs = _primitive(Opcode.ABS, INT)

    lt = _primitive(Opcode.LESS, INT, BOOL)
    le = _primitive(Opcode.LESS_EQUAL, INT, BOOL)
    eq = _primitive(Opcode.EQUAL, BOOL, BOOL)
    ne = _primitive(Opcode.NOT_EQUAL, BOOL, BOOL)

    bitwise_and = _bitwise(Opcode.AND)
    bitwise_or = _bitwise(Opcode.OR)
    bitwise_xor = _bitwise(Opcode.XOR)
    bitwise_not = _bitwise(Opcode.NOT)
    bitwise_left_shift = _bitwise(Opcode.SHIFT_LEFT, INT)
    bitwise_right_shift = _bitwise(Opcode.SHIFT_RIGHT, INT)
    logical_and = _logical(Opcode.AND)
    logical_or = _logical(Opcode.OR)
    logical_xor = _logical(Opcode.XOR)
    logical_not = _logical(Opcode.NOT)

    sqrt = _primitive(Opcode.SQRT, FLOAT)
    exp = _primitive(Opcode.EXP, FLOAT)
    exp2 = _primitive(Opcode.EXP2, FLOAT)
    log = _primitive(Opcode.LOG, FLOAT)
    log2 = _primitive(Opcode.LOG2, FLOAT)
    tanh = _primitive(Opcode.TANH, FLOAT)
    sin = _primitive(Opcode.SIN, FLOAT)
    cos = _primitive(Opcode.COS, FLOAT)

    # ---- Comparing and choosing ----

    def gt(self, input: object, other: object) -> Value:
        return self.lt(other, input)

    def ge(self, input: object, other: object) -> Value:
        return self.le(other, input)

    def isnan(self, input: object) -> Value:
        return self.ne(input, input)

    def isinf(self, input: object) -> Value:
        return self.eq(self.abs(input), math.inf)

    def isfinite(self, input: object) -> Value:
        return self.lt(self.abs(input), math.inf)

    def where(self, condition: object, input: object, other: object) -> Value:
        common = max(self.type_of(input), self.type_of(other))
        operands = self.cast(condition, BOOL), self.cast(input, common), self.cast(other, common)
        return self.emit(Opcode.WHERE, common, 0, *[x.operation for x in operands])

    def masked_fill(self, input: object, mask: object, value: object) -> Value:
        return self.where(mask, self.cast(value, self.type_of(input)), input)

    def clamp(self, input: object, min: object = None, max: object = None) -> Value:
        raised = self.positive(input) if min is None else self.maximum(input, min)
        return raised if max is None else self.minimum(raised, max)

    def sign(self, input: object) -> Value:
        return self.cast(self.sub(self.gt(input, 0), self.lt(input, 0)), self.type_of(input))

    # ---- Rounding and dividing ----

    def floor(self, input: object) -> Value:
        is_whole = self.type_of(input) != FLOAT
        return self.positive(input) if is_whole else self.apply(Opcode.FLOOR, FLOAT, input)

    def ceil(self, input: object) -> Value:
        return self.neg(self.floor(self.neg(input)))

    def trunc(self, input: object) -> Value:
        return self.mul(self.sign(input), self.floor(self.abs(input)))

    def round(self, input: object) -> Value:
        """Halves go to the even neighbour."""
        below = self.floor(input)
        rest, is_odd = self.sub(input, below), self.ne(self.remainder(below, 2), 0)
        return self.add(below, self.where(self.eq(rest, 0.5), is_odd, self.gt(rest, 0.5)))

    def floor_divide(self, input: object, other: object) -> Value:
        if FLOAT in (self.type_of(input), self.type_of(other)):
            return self.floor(self.true_divide(input, other))
        return self.apply(Opcode.FLOOR_DIV, INT, input, other)

    def remainder(self, input: object, other: object) -> Value:
        if FLOAT in (self.type_of(input), self.type_of(other)):
            return self.sub(input, self.mul(self.floor_divide(input, other), other))
        return self.apply(Opcode.MOD, INT, input, other)

    def div(self, input: object, other: object, rounding_mode: str | None = None) -> Value:
        if rounding_mode == "trunc":
            size = self.floor_divide(self.abs(input), self.abs(other))
            return self.where(self.ne(self.lt(input, 0), self.lt(other, 0)), self.neg(size), size)
        return (self.true_divide if rounding_mode is None else self.floor_divide)(input, other)

    def fmod(self, input: object, other: object) -> Value:
        return self.sub(input, self.mul(self.div(input, other, "trunc"), other))

    def reciprocal(self, input: object) -> Value:
        return self.true_divide(1, input)

    # ---- Powers and transcendental functions ----

    def square(self, input: object) -> Value:
        return self.mul(input, input)

    def _whole_power(self, base: Value, exponent: int) -> Value:
        if exponent <= 1:
            return base if exponent else self.cast(1, base.kind)
        even = self.square(self._whole_power(base, exponent // 2))
        return self.mul(even, base) if exponent % 2 else even

    def pow(self, input: object, exponent: object) -> Value:
        base, power = self.lift(input), self.lift(exponent)
        common = max(INT, self.type_of(base), self.type_of(power))
        if not isinstance(power, Value) and 0 <= power <= 64 and power == int(power):
            return self._whole_power(self.cast(base, common), int(power))
        if not isinstance(base, Value) and base == 2:
            return self.exp2(power) if common == FLOAT else self.bitwise_left_shift(1, power)
        result = self.apply(Opcode.POW, FLOAT, base, power)
        return result if common == FLOAT else self.cast(self.round(result), INT)

    def rsqrt(self, input: object) -> Value:
        return self.reciprocal(self.sqrt(input))

    def _near_zero(self, input: object, series: list[float], elsewhere: Value) -> Value:
        """Where a sum with 1 would lose the input, the terms of x, x² and so on."""
        x = self.clamp(input, -1 / 16, 1 / 16)
        total = self.mul(x, series[-1])
        for coefficient in series[-2::-1]:
            total = self.mul(x, self.add(total, coefficient))
        return self.where(self.eq(x, input), total, elsewhere)

    def expm1(self, input: object) -> Value:
        series = [1 / math.factorial(n) for n in range(1, 5)]
        return self._near_zero(input, series, self.sub(self.exp(input), 1))

    def log1p(self, input: object) -> Value:
        series = [-((-1) ** n) / n for n in range(1, 6)]
        return self._near_zero(input, series, self.log(self.add(input, 1.0)))

    def log10(self, input: object) -> Value:
        return self.mul(self.log2(input), math.log10(2))

    def tan(self, input: object) -> Value:
        return self.true_divide(self.sin(input), self.cos(input))

    def sinh(self, input: object) -> Value:
        return self.mul(self.sub(self.expm1(input), self.expm1(self.neg(input))), 0.5)

    def cosh(self, input: object) -> Value:
        return self.mul(self.add(self.exp(input), self.exp(self.neg(input))), 0.5)

    def sigmoid(self, input: object) -> Value:
        """An infinite exponential would make the derivative NaN."""
        return self.reciprocal(self.add(self.exp(self.minimum(self.neg(input), 80.0)), 1))

    def softplus(self, input: object, beta: float = 1.0, threshold: float = 20.0) -> Value:
        x = self.mul(input, beta)
        curved = self.true_divide(self.log1p(self.exp(self.minimum(x, threshold))), beta)
        return self.where(self.gt(x, threshold), input, curved)

    def log_sigmoid(self, input: object) -> Value:
        return self.neg(self.softplus(self.neg(input)))

    def relu(self, input: object, inplace: bool = False) -> Value:
        return self.maximum(0, input)  # at 0 the first operand gets the gradient

    def leaky_relu(
        self, input: object, negative_slope: float = 0.01, inplace: bool = False
    ) -> Value:
        return self.where(self.gt(input, 0), input, self.mul(input, negative_slope))

    def silu(self, input: object, inplace: bool = False) -> Value:
        return self.mul(input, self.sigmoid(input))

    # ---- Types, constants and captured tensors ----

    def positive(self, input: object) -> Value:
        return self.cast(input, self.type_of(input))

    def to(self, input: object, *given: object, dtype: object = None, **_device: object) -> Value:
        for x in given:
            if hasattr(x, "shape") and not isinstance(x, type):
                dtype = getattr(x, "dtype", None)
            elif isinstance(x, type) or hasattr(x, "itemsize") or _names_a_dtype(x):
                dtype = x
        return self.positive(input) if dtype is None else self.cast(input, type_of_dtype(dtype))

    def full_like(
        self, input: object, fill_value: object, dtype: object = None, **_device: object
    ) -> Value:
        return self.cast(fill_value, self.type_of(input) if dtype is None else type_of_dtype(dtype))

    def zeros_like(self, input: object, **options: object) -> Value:
        return self.full_like(input, 0, **options)

    def ones_like(self, input: object, **options: object) -> Value:
        return self.full_like(input, 1, **options)

    def new_full(self, input: object, size: object, fill_value: object, **options: object) -> Value:
        if size not in ((), []):
            raise Unsupported(f"makes a tensor of shape {size}; it must be ()")
        return self.full_like(input, fill_value, **options)

    def new_zeros(self, input: object, size: object, **options: object) -> Value:
        return self.new_full(input, size, 0, **options)

    def new_ones(self, input: object, size: object, **options: object) -> Value:
        return self.new_full(input, size, 1, **options)

    def embedding(self, input: object, weight: object, *rest: object, **named: object) -> Value:
        if any(x is not None and x is not False and x != 2 for x in (*rest, *named.values())):
            raise Unsupported("uses an embedding with options; index its weight")
        return self.index(weight, input)


_OTHER_NAMES = {
    "abs": "absolute fabs",
    "bitwise_and": "and iand",
    "bitwise_left_shift": "lshift left_shift",
    "bitwise_not": "invert",
    "bitwise_or": "or ior",
    "bitwise_right_shift": "rshift right_shift",
    "bitwise_xor": "xor ixor",
    "clamp": "clip clamp_min",
    "div": "divide",
    "eq": "equal",
    "floor_divide": "floordiv",
    "full_like": "new_tensor",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "positive": "pos clone contiguous",
    "pow": "power",
    "remainder": "mod",
    "round": "rint",
    "sigmoid": "special_expit",
    "sub": "subtract",
    "to": "astype type type_as",
    "true_divide": "truediv",
}


def _of_two(name: str, operation: Operation) -> Operation:
    """With one tensor, torch.min and torch.max are reductions."""

    def checked(self: Program, *operands: object) -> Value:
        if len(operands) != 2 or not hasattr(operands[1], "dtype"):
            raise Unsupported(f"uses {name} as a reduction, which is not supported")
        return operation(self, *operands)

    return checked


OPERATIONS: dict[str, Operation] = {
    name: operation for name, operation in vars(Operations).items() if not name.startswith("_")
}
"""By the name of a function or a method in PyTorch or NumPy, or of an operator."""

OPERATIONS |= {x: OPERATIONS[name] for name, others in _OTHER_NAMES.items() for x in others.split()}
OPERATIONS |= {
    "getitem": Operations.index,
    "clamp_max": lambda self, input, max: self.minimum(input, max),
    "min": _of_two("min", Operations.minimum),
    "max": _of_two("max", Operations.maximum),
    **dict.fromkeys(("float", "double", "half", "bfloat16"), _cast(FLOAT)),
    **dict.fromkeys(("int", "long"), _cast(INT)),
    "bool": _cast(BOOL),
}
