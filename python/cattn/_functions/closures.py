"""Lets a function index the NumPy arrays that it captures.

NumPy has no hook for `array[traced]`. So a copy of the function runs, whose variables hold views of
a subclass that has one.
"""

import copy
import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cattn._functions.tracing import Traced, call, is_of_a_library


class Indexable(np.ndarray[Any, Any]):
    source: object  # the caller's array; only a view of all of it has this

    def __getitem__(self, index: Any) -> Any:
        if any(isinstance(x, Traced) for x in (index if isinstance(index, tuple) else [index])):
            return call("getitem", (self, index), {})
        return super().__getitem__(index)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


class _Copier:
    """It follows functions, the globals that they name, and containers. Of any other object it
    takes only the attributes that are arrays."""

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}

    def copy(self, x: Any) -> Any:
        if id(x) in self.copies:
            return self.copies[id(x)]
        if isinstance(x, np.ndarray):
            self.copies[id(x)] = x.view(Indexable)
            self.copies[id(x)].source = x
            return self.copies[id(x)]
        if isinstance(x, FunctionType) and not is_of_a_library(x.__globals__):
            return self._function(x)
        if isinstance(x, MethodType):
            return MethodType(self.copy(x.__func__), self.copy(x.__self__))
        if isinstance(x, functools.partial):
            return functools.partial(self.copy(x.func), *self.copy(x.args), **self.copy(x.keywords))
        if type(x) in (tuple, list):
            return type(x)(map(self.copy, x))
        if type(x) is dict:
            return {key: self.copy(value) for key, value in x.items()}
        if hasattr(x, "__dict__") and not isinstance(x, (type, ModuleType, np.ufunc)):
            return self._object(x)
        return x

    def _function(self, x: FunctionType) -> FunctionType:
        names, cells = dict(x.__globals__), tuple(CellType() for _ in x.__closure__ or ())
        twin = self.copies[id(x)] = FunctionType(x.__code__, names, x.__name__, None, cells)
        names |= {name: self.copy(names[name]) for name in names.keys() & _names_in(x.__code__)}
        for cell, given in zip(cells, x.__closure__ or (), strict=True):
            if given != CellType():  # which is empty
                cell.cell_contents = self.copy(given.cell_contents)
        twin.__defaults__, twin.__kwdefaults__ = map(self.copy, (x.__defaults__, x.__kwdefaults__))
        return twin

    def _object(self, x: Any) -> Any:
        arrays = {name: self.copy(y) for name, y in vars(x).items() if isinstance(y, np.ndarray)}
        twin = self.copies[id(x)] = copy.copy(x) if arrays else x
        vars(twin).update(arrays)
        return twin


def with_indexable_arrays(function: Any) -> Any:
    return _Copier().copy(function)
