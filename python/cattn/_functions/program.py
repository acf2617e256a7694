"""A function as the library takes it: typed operations, each of which names earlier ones."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from cattn._errors import dtype_name, spell, type_name
from cattn._fields import CAPTURED

Opcode = IntEnum(
    "Opcode",
    """SCORE BATCH HEAD QUERY KEY FLOAT INT BOOL READ SIZE TO_FLOAT TO_INT WHERE ADD SUB MUL MIN MAX
    NEG ABS LESS LESS_EQUAL EQUAL NOT_EQUAL AND OR XOR NOT FLOOR_DIV MOD SHIFT_LEFT SHIFT_RIGHT DIV
    POW FLOOR SQRT EXP EXP2 LOG LOG2 TANH SIN COS""",
)
"""cattn_opcode, in its order."""

BOOL, INT, FLOAT = range(3)
"""The types. Operands of two types are promoted to the later."""

_TYPES_OF_NUMBERS = {bool: BOOL, int: INT, float: FLOAT}
_LARGEST_FLOAT = 3.4028234663852886e38

Words = tuple[int, ...]
"""For each operation: its opcode, its constant or its tensor, its operands' count, and those."""


class Unsupported(Exception):
    """Its text continues the function's name. Array libraries would swallow a TypeError."""


class Value:
    """The result of an operation. While a captured `tensor` lacks some of its `indices`, which are
    then None, it stands for that part of the tensor, and has no operation yet."""

    __slots__ = ("indices", "kind", "operation", "program", "tensor")

    def __init__(self, program: "Program", type: int, operation: int) -> None:
        self.program: Any = program
        self.kind, self.operation = type, operation
        self.tensor: Any = None
        self.indices: Sequence[object] = ()


@functools.cache
def type_of_dtype(dtype: object) -> int:
    name = dtype_name(getattr(dtype, "name", dtype))
    for word, found in (("float", FLOAT), ("int", INT), ("bool", BOOL)):
        if word in name:
            return found
    raise Unsupported(f"uses the dtype {name}; it must be a float, an integer or bool")


@functools.cache
def _type_of_captured(dtype: object) -> int:
    """Rounded, the large numbers that float64 is chosen for could no longer be told apart."""
    found = type_of_dtype(dtype)
    if found == FLOAT and getattr(dtype, "itemsize", 0) > 4:
        raise Unsupported(
            f"captures a tensor in {dtype_name(dtype)}; a function computes in float32, so convert "
            "it, after subtracting an origin from large numbers such as timestamps"
        )
    return found


def _bits_of(number: float) -> int:
    """A finite number stays finite, since only -inf hides a key."""
    if _LARGEST_FLOAT < abs(number) < float("inf"):
        number = _LARGEST_FLOAT if number > 0 else -_LARGEST_FLOAT
    bits: int = struct.unpack("i", struct.pack("f", number))[0]
    return bits


class Program:
    """Operands are `Value`s, numbers, or tensors with one element."""

    def __init__(self, new_value: Callable[["Program", int, int], Value]) -> None:
        self.new_value = new_value
        self.operations: dict[Words, int] = {}  # with their places
        self.captured: list[Any] = []

    def emit(self, opcode: int, type: int, word: int = 0, *operands: int) -> Value:
        operation = (opcode, word, len(operands), *operands)
        place = self.operations.setdefault(operation, len(self.operations))
        return self.new_value(self, type, place)

    def words(self, result: Value) -> Words:
        """The library takes the last operation for the result."""
        needed = list(self.operations)[: result.operation + 1]
        return tuple(map(int, itertools.chain.from_iterable(needed)))

    def lift(self, x: Any) -> Value | float:
        """Makes an operand a number, or a value that has an operation."""
        if isinstance(x, Value):
            if x.program is not self:
                raise Unsupported("uses a value that was kept from another call")
            return x if x.tensor is None else self._only_element(x)
        if type(x) in _TYPES_OF_NUMBERS:
            return x  # type: ignore[no-any-return]
        kind = type(x).__name__
        if kind == "SymInt":  # a compiler's size, which the layer makes a tensor
            return self.emit(Opcode.READ, INT, self._capture(x))
        if kind == "SymBool":
            return bool(x)
        if isinstance(x, (int, float)) or kind == "SymFloat":
            return int(x) if isinstance(x, int) else float(x)
        if type(x).__module__ == "numpy" and kind != "ndarray":
            return self.lift(x.item())
        return self.lift(self.index(x, ()))

    def _only_element(self, part: Value) -> Value:
        shape = part.tensor.shape
        if any(i is None and size != 1 for i, size in zip(part.indices, shape, strict=True)):
            raise Unsupported(
                f"computes with a tensor of shape {spell(shape)} that lacks an index; it must have "
                "one for each axis"
            )
        return self.index(part, (0,) * sum(i is None for i in part.indices))

    def type_of(self, x: object) -> int:
        if isinstance(x, Value):
            return x.kind
        return (
            _TYPES_OF_NUMBERS[type(x)]
            if type(x) in _TYPES_OF_NUMBERS
            else self.type_of(self.lift(x))
        )

    def _constant(self, number: float, type: int) -> Value:
        if type == FLOAT:
            return self.emit(Opcode.FLOAT, type, _bits_of(number))
        if type == BOOL:
            return self.emit(Opcode.BOOL, type, bool(number))
        if not -(2**31) <= number < 2**31:
            raise Unsupported(f"uses the integer {number}; it must fit in 32 bits")
        return self.emit(Opcode.INT, type, int(number))

    def cast(self, given: object, type: int) -> Value:
        x = self.lift(given)
        if not isinstance(x, Value):
            return self._constant(x, type)
        if x.kind == type:
            return x
        if type == BOOL:
            zero = self._constant(0, x.kind)
            return self.emit(Opcode.NOT_EQUAL, type, 0, x.operation, zero.operation)
        return self.emit(Opcode.TO_FLOAT if type == FLOAT else Opcode.TO_INT, type, 0, x.operation)

    def apply(self, opcode: int, least: int, *operands: object, gives: int | None = None) -> Value:
        """On operands that are promoted to one type, which is at least `least`."""
        common = max(least, *map(self.type_of, operands))
        places = [self.cast(x, common).operation for x in operands]
        return self.emit(opcode, common if gives is None else gives, 0, *places)

    def _capture(self, tensor: object) -> int:
        for place, known in enumerate(self.captured):
            if known is tensor:
                return place
        if len(self.captured) == len(CAPTURED):
            raise Unsupported(
                f"captures more than {len(CAPTURED)} tensors, where each view such as x[0] counts; "
                "stack them, or index with a traced value such as head * 0 + n"
            )
        self.captured.append(tensor)
        return len(self.captured) - 1

    def _index_of(self, given: object) -> Value | None:
        if type(given) is slice and given.start is given.stop is given.step is None:
            return None
        if given is None or isinstance(given, (slice, list)) or self.type_of(given) != INT:
            raise Unsupported("has an index that is no integer, `:` or `...`")
        return self.cast(given, INT)

    def index(self, x: Any, given: object) -> Value:
        """x[given], for a captured tensor or a part of one."""
        if isinstance(x, Value):
            tensor, indices = x.tensor, list(x.indices)
        elif hasattr(x, "ndim") and hasattr(x, "dtype"):
            tensor, indices = x, [None] * x.ndim
        else:
            raise Unsupported(f"computes with a {type_name(x)}; it must be a number or a tensor")
        free = [axis for axis, index in enumerate(indices) if index is None]
        chosen = list(given) if isinstance(given, tuple) else [given]
        for place, index in enumerate(chosen):
            if index is ...:
                chosen[place : place + 1] = [slice(None)] * (len(free) + 1 - len(chosen))
                break
        if tensor is None or len(chosen) > len(free):
            raise Unsupported(f"gives too many indices: {len(chosen)} for {len(free)} axes")
        for axis, index in zip(free, chosen, strict=False):
            indices[axis] = self._index_of(index)
        places = [index.operation for index in indices if isinstance(index, Value)]
        type = _type_of_captured(tensor.dtype)
        if len(places) == len(indices):
            return self.emit(Opcode.READ, type, self._capture(tensor), *places)
        part = self.new_value(self, type, -1)
        part.tensor, part.indices = tensor, indices
        return part
