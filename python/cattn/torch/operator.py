"""From a row of cattn.ops's table to an operator: its schema, its arguments and its kernels."""

import string
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from cattn._errors import label
from cattn._fields import ARRAYS, CAPTURED, KINDS, Problem, has_function, written
from cattn.torch import private

library = torch.library.Library("cattn", "FRAGMENT")  # type: ignore[no-untyped-call]

_TYPES: dict[str, tuple[str, object]] = {
    "flag": ("bool", False),
    "number": ("float?", None),
    "rate": ("float", 0.0),
    "bound": ("SymInt?", None),
    "size": ("SymInt?", None),
    "integer": ("SymInt", 0),
    "word": ("SymInt", 0),
    "block": ("int?", None),
    "dtype": ("ScalarType?", None),
    "format": ("str?", None),
    "queries": ("SymInt[]?", None),
    "function": ("int[]?", None),
}
"""For each kind of field that is no array, its type in a schema and the value that is off."""

_TENSOR = ("Tensor?", None)

Results = dict[str, Tensor]


class Kernels(NamedTuple):
    """Each gives at least the results that the problem asks for, by name."""

    real: Callable[[Problem], Results]
    fake: Callable[[Problem], Results]


def register(
    schema: str, real: Callable[..., object], fake: Callable[..., object]
) -> private.OpOverload:
    """Defines an operator, and gives it."""
    name = schema.partition("(")[0]
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    # Without fullgraph, the compiler may break its graph at an operator, and would trace into it.
    hidden = private.hidden_from_dynamo(real)
    for key in ("CPU", "CUDA"):
        library.impl(name, hidden, key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"cattn::{name}", fake, lib=library)
    packet, _, overload = name.partition(".")
    found: private.OpOverload = getattr(getattr(torch.ops.cattn, packet), overload or "default")
    return found


_touch = register("_touch(Tensor(a!) x, Tensor? after) -> ()", lambda *_: None, lambda *_: None)


def _like(x: Tensor, _after: Tensor | None) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride())


_touch_a_copy = register(
    "_touch_a_copy(Tensor x, Tensor? after) -> Tensor", lambda x, _: _like(x, _).copy_(x), _like
)
private.replace_copying_form(_touch, _touch_a_copy)


class Operator:
    """`arguments` names its fields in order. `x!` is required, `x*` is written, `name=field` has a
    name of its own in the schema, and those after `|` have defaults. `x[]` is one list of the
    fields x0, x1 and so on, since a schema has at most 64 arguments. A result that the call does
    not ask for has no elements."""

    def __init__(self, name: str, arguments: str, results: str, kernels: Kernels) -> None:
        words = [word for word in arguments.split() if word != "|"]
        self.name, self.kernels, self.results = name, kernels, results.split()
        self.fields: list[str] = []
        self._lists: list[slice] = []  # of the fields
        for word in words:
            field, start = word.rstrip("!*").rpartition("=")[2], len(self.fields)
            if field.endswith("[]"):
                self._lists.append(slice(start, start + len(CAPTURED)))
                self.fields += [f"{field[:-2]}{place}" for place in range(len(CAPTURED))]
            else:
                self.fields.append(field)
        self.with_functions: Operator | None = None  # it has at least this one's results
        self.overload = self._register(name, arguments, self.results)
        if "*" in arguments and hasattr(torch.library, "register_torch_dispatch"):
            twin = "_" + name.replace(".", "_")
            self._twin = self._register(twin, arguments.replace("*", ""), self.results or ["done"])
            torch.library.register_torch_dispatch(
                self.overload, private.FUNCTIONALIZATION, self._functionalize, lib=library
            )

    def __call__(self, problem: Problem) -> Results:
        if self.with_functions is not None and has_function(problem):
            return self.with_functions(problem)
        results = self.overload(*self.arguments(problem))
        values = [results] if len(self.results) == 1 else results or ()
        return dict(zip(self.results, values, strict=True))

    def arguments(self, problem: Problem) -> tuple[object, ...]:
        for name in problem:
            if name not in self.fields and name not in ("return_lse", "return_tangents"):
                raise NotImplementedError(
                    f"{label(name, problem)} is given; cattn::{self.name} has none"
                )
        return self.gathered(tuple([_argument(name, problem) for name in self.fields]))

    def gathered(self, values: tuple[object, ...]) -> tuple[object, ...]:
        """From a value for each field to the schema's arguments."""
        for part in self._lists[::-1]:
            if part.start < len(values):
                members = [x for x in values[part] if x is not None]
                values = (*values[: part.start], members, *values[part.stop :])
        return values

    def spread(self, values: tuple[object, ...]) -> tuple[object, ...]:
        """The reverse, since autograd and vmap look into no list. It may be done twice."""
        for part in self._lists:
            if part.start < len(values) and isinstance(
                members := values[part.start], (list, tuple)
            ):
                if len(members) > len(CAPTURED):
                    raise ValueError(f"a function captures more than {len(CAPTURED)} tensors")
                absent = [None] * (len(CAPTURED) - len(members))
                values = (*values[: part.start], *members, *absent, *values[part.start + 1 :])
        return values

    def problem(self, values: tuple[object, ...]) -> Problem:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        named = zip(self.fields, self.spread(values), strict=False)
        return {name: x for name, x in named if x is not None}

    def _register(self, name: str, arguments: str, results: list[str]) -> private.OpOverload:
        def listed(found: Results, beside: Tensor) -> object:
            values = [found[x] if x in found else beside.new_empty(0) for x in results]
            return values[0] if len(values) == 1 else tuple(values) or None

        def real(first: Tensor, *rest: object) -> object:
            return listed(self.kernels.real(self.problem((first, *rest))), first)

        def fake(first: Tensor, *rest: object) -> object:
            problem = self.problem((first, *rest))
            for target in written(problem) if "*" in arguments else ():
                private.pin_overlapping_inputs(problem[target])
            return listed(self.kernels.fake(problem), first)

        return register(_schema(name, arguments, results), real, fake)

    def _functionalize(
        self,
        mode: AbstractContextManager[object],
        _op: object,
        _types: object,
        values: tuple[object, ...],
        _named: object,
    ) -> object:
        """What a compiler makes of an operator that writes.

        Left to itself, Inductor would copy all but one of the written tensors that share a storage,
        and it rebuilds a written view at a wrong offset. So the work is done by a twin that
        declares no writes, and gets its views as any reader does. Each written tensor is marked as
        changed before that, so that the twin has that version to itself, and again after it, so
        that all later readers wait. The marks do nothing, and so do not care what view they get.
        """
        problem = self.problem(values)
        targets = [problem[name] for name in written(problem)]
        with mode:
            for x in targets:
                _touch(x, None)
            results = self._twin(*values)
            for x in targets:
                _touch(x, results[0] if isinstance(results, tuple) else results)
        return results if self.results else None


OPERATORS: dict[str, Operator] = {}


def define(
    name: str, arguments: str, results: str, kernels: Kernels, serves: str = ""
) -> private.OpOverload:
    """Adds an `Operator` to `OPERATORS`, and gives PyTorch's overload. It takes those calls of the
    operators that it `serves` which have a score or mask function."""
    OPERATORS[name] = Operator(name, arguments, results, kernels)
    for served in serves.split():
        OPERATORS[served].with_functions = OPERATORS[name]
    return OPERATORS[name].overload


def _schema(name: str, arguments: str, results: list[str]) -> str:
    declared, aliases, has_default = [], iter(string.ascii_lowercase), False
    for word in arguments.split():
        if word == "|":
            has_default = True
            continue
        own, _, field = word.rstrip("!*").rpartition("=")
        if field.endswith("[]"):
            kind, off = _TYPES.get(KINDS[f"{field[:-2]}0"], _TENSOR)
            declared.append(f"{kind.removesuffix('?')}[] {field[:-2]}")
            continue
        kind, off = _TYPES.get(KINDS[field], _TENSOR)
        if "*" in word:
            kind = f"Tensor({next(aliases)}!)?"
        if "!" in word:
            kind = kind.removesuffix("?")
        declared.append(f"{kind} {own or field}" + f"={off}" * has_default)
    returned = ", ".join(f"Tensor {result}" for result in results)
    return f"{name}({', '.join(declared)}) -> ({returned})"


def _argument(name: str, problem: Problem) -> object:
    """The dispatcher would convert some types that are wrong, so those are refused here."""
    if name not in problem:
        return _TYPES.get(KINDS[name], _TENSOR)[1]
    x, kind = problem[name], KINDS[name]
    if name in ARRAYS:
        return x
    if kind == "flag":
        return bool(x)
    if kind == "dtype":
        if not isinstance(x, torch.dtype):
            raise TypeError(f"{name} is {x!r}; it must be float32, bfloat16 or float16")
        return x
    if isinstance(x, (bool, Tensor)):
        wanted = "a number" if kind in ("number", "rate") else "an integer"
        given = "a tensor" if isinstance(x, Tensor) else x
        raise TypeError(f"{label(name, problem)} is {given}; it must be {wanted} or None")
    return x
