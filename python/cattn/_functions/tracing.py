"""Runs a function on stand-ins for its arguments, which record what it does with them.

Every call traces anew. That takes microseconds, and no change to a closure can go unnoticed.
"""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, cast

from cattn._functions.operations import OPERATIONS, Operations
from cattn._functions.program import BOOL, FLOAT, INT, Opcode, Unsupported, Value, Words

Function = Callable[..., Any]

_INDICES = (Opcode.BATCH, Opcode.HEAD, Opcode.QUERY, Opcode.KEY)
_LIBRARIES = ("cattn", "torch", "numpy")


class Trace(NamedTuple):
    words: Words
    captured: Sequence[Any]


class _Program(Operations):
    """With what a function may ask of its arguments: their dtypes, by type, and their device."""

    def __init__(self, dtypes: Sequence[object], device: object) -> None:
        super().__init__(Traced)
        self.dtypes, self.device = dtypes, device


def _find_program(operands: Iterable[object]) -> _Program | None:
    for x in operands:
        if isinstance(x, Traced):
            return cast(_Program, x.program)
        if isinstance(x, (tuple, list)) and (found := _find_program(x)):
            return found
    return None


def call(name: str, arguments: Sequence[object], named: Mapping[str, object]) -> Value:
    """An operation on operands of which some are traced."""
    program = _find_program((*arguments, *named.values()))
    bare = name[2:-2] if name.startswith("__") else name
    if bare not in OPERATIONS or "out" in named:
        raise Unsupported(f"uses {name}{' with out' * ('out' in named)}, which is not supported")
    try:
        return OPERATIONS[bare](program, *arguments, **named)
    except TypeError:
        raise Unsupported(f"uses {name} with arguments that are not supported") from None


def _refusing(what: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **_named: object) -> NoReturn:
        raise Unsupported(f"{what}; {instead}")

    return refuse


class Traced(Value):
    """It acts like a tensor or an array without axes."""

    __slots__ = ()
    shape, ndim = (), 0

    @property
    def dtype(self) -> object:
        return self.program.dtypes[self.kind]

    @property
    def device(self) -> object:
        return self.program.device

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>"

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":
            return lambda condition, other: self.program.where(condition, self, other)
        if name not in OPERATIONS:
            raise Unsupported(f"uses {name}, which is not supported")
        return lambda *others, **named: call(name, (self, *others), named)

    @classmethod
    def __torch_function__(
        cls,
        function: Function,
        _types: object,
        arguments: Sequence[object] = (),
        named: Mapping[str, object] | None = None,
    ) -> Value:
        if getattr(function, "__qualname__", "") == "TensorBase.where":
            arguments = (arguments[1], arguments[0], *arguments[2:])
        return call(function.__name__, arguments, named or {})

    def __array_ufunc__(self, ufunc: Function, method: str, *inputs: object, **named: Any) -> Value:
        return call(ufunc.__name__ + f".{method}" * (method != "__call__"), inputs, named)

    def __array_function__(
        self, function: Function, _types: object, arguments: Sequence[object], named: dict[str, Any]
    ) -> Value:
        named = {name.removeprefix("a_"): x for name, x in named.items()}  # for numpy.clip
        return call(function.__name__, arguments, named)

    def __round__(self, *digits: object) -> Value:
        return call("round", (self, *digits), {})

    def __divmod__(self, other: object) -> tuple[Value, Value]:
        return self.program.floor_divide(self, other), self.program.remainder(self, other)

    __bool__ = _refusing(
        "has Python control flow on a traced value (if, while, and, or, not, min, max, in, or a "
        "chained comparison)",
        "use where, &, |, ~, minimum or maximum",
    )
    __int__ = __float__ = __index__ = _refusing(
        "makes a Python number of a traced value (int, float, range, math, or a list's index)",
        "use the array library's functions, and index a tensor",
    )
    __array__ = _refusing(
        "makes a NumPy array of a traced value, or indexes one that cattn cannot reach",
        "q must be a NumPy array too, and the function must have the array as a variable",
    )
    __iter__ = __len__ = _refusing(
        "iterates over a traced value, or makes a tensor of one", "compute with it as it is"
    )
    __matmul__ = __rmatmul__ = _refusing("uses @, which is not supported", "write out the sum")


def _add_operators(names: str, is_reflected: bool = False) -> None:
    def method(operation: Callable[..., Value]) -> Callable[..., Value]:
        if is_reflected:
            return lambda self, other: operation(self.program, other, self)
        return lambda self, *other: operation(self.program, self, *other)

    for name in names.split():
        setattr(Traced, f"__{'r' * is_reflected}{name}__", method(OPERATIONS[name]))


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_add_operators(f"{_BINARY} lt le gt ge eq ne neg pos abs invert getitem")
_add_operators(_BINARY, is_reflected=True)


def is_of_a_library(module_globals: Mapping[str, Any]) -> bool:
    return module_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def _users_line(error: Exception) -> str:
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_of_a_library(frame.f_globals)
    ]
    return "".join(traceback.StackSummary.extract(frames[-1:]).format())


def _result_of(name: str, function: Function, program: _Program) -> Value:
    is_score = name == "score_mod"
    score = [program.emit(Opcode.SCORE, FLOAT)] if is_score else []
    try:
        result = function(*score, *[program.emit(opcode, INT) for opcode in _INDICES])
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # the function has begun
            raise
        parameters = "score, " * is_score + "batch, head, query, key"
        raise TypeError(f"{name} must take ({parameters}), but {error}") from None
    if result is None or (program.type_of(result) == BOOL) == is_score:
        wanted = "a number (a rule of visibility goes in mask_mod)" if is_score else "a bool"
        raise TypeError(f"{name} returns {result!r}; it must return {wanted}")
    return program.cast(result, FLOAT if is_score else BOOL)


def trace(name: str, function: Function, dtypes: Sequence[object], device: object) -> Trace:
    """Of a "score_mod" or a "mask_mod". `dtypes` are the library's bool, int32 and float32."""
    program = _Program(dtypes, device)
    try:
        return Trace(program.words(_result_of(name, function, program)), program.captured)
    except Unsupported as error:
        raise NotImplementedError(f"{name} {error}\n{_users_line(error)}".strip()) from None
