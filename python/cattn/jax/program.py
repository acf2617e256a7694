"""From a problem whose arrays have only shapes to the attributes of XLA's call of the library.

The extension reads the record as it reads any other, with made-up addresses. The attributes say
where the real ones go. python/extension/xla.c reads them.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cattn import _native
from cattn._fields import Problem
from cattn._folding import Shape
from cattn._records import Shaped
from cattn.arrays.numpy import LIBRARY

_SPACING = 2**54  # between made-up addresses; no tensor spans as many bytes
_ALIGNMENT = 16  # of XLA's buffers, and the most that a plan depends on


class Pass(enum.IntEnum):
    """Compiled programs hold these numbers."""

    FORWARD = 0
    BACKWARD = 1
    APPEND = 2
    QUANTIZE = 3
    QUANTIZE_ROTATED = 4


class View(NamedTuple):
    """A field's array in one of the call's buffers. Strides are in bytes."""

    buffer: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    steps: Shape = ()  # the strides of the axes along which the call is repeated


def view_of(buffer: int, x: Shaped, shape: Shape | None = None, repeats: int = 0) -> View:
    """Of a row-major array whose first `repeats` axes are those of repetition, and whose others
    broadcast to `shape`."""
    dtype = np.dtype(x.dtype)  # type: ignore[call-overload]
    shape = x.shape[repeats:] if shape is None else shape
    strides = [dtype.itemsize * math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    for axis, wanted in enumerate((0,) * repeats + shape):
        if x.shape[axis] == 1 != wanted:
            strides[axis] = 0
    return View(buffer, dtype, shape, tuple(strides[repeats:]), tuple(strides[:repeats]))


class _Unreadable:
    """Lends the extension an address with no memory behind it, and lets nobody read from that."""

    def __init__(self, view: View, address: int) -> None:
        self.shape, self.ndim, self.dtype = view.shape, len(view.shape), view.dtype
        interface = {
            "version": 3,
            "data": (address, True),
            "shape": view.shape,
            "strides": view.strides,
            "typestr": f"|V{view.dtype.itemsize}",
        }
        array = np.asarray(SimpleNamespace(__array_interface__=interface))
        self.__array_struct__ = array.view(view.dtype).__array_struct__


def as_record(
    options: Problem, views: Mapping[str, View], offsets: Shape | None = None, first: int = 1
) -> Problem:
    """Buffer n lies at (first + n) * _SPACING, and each view at its offset from there."""
    return options | {
        name: _Unreadable(view, (first + view.buffer) * _SPACING + offset)
        for (name, view), offset in zip(views.items(), offsets or (0,) * len(views), strict=True)
    }


def plan(
    which: Pass, options: Problem, views: Mapping[str, View], device: int
) -> tuple[str, int, int, int]:
    """Raises whatever error the shapes decide."""
    return _native.describe_for_xla(LIBRARY, as_record(options, views), which, device)[1]


def _alignments(views: Mapping[str, View], repeats: Shape) -> set[Shape]:
    """Each way in which a repetition finds the views aligned."""
    found = {(0,) * len(views)}
    for axis, count in enumerate(repeats):
        steps = [view.steps[axis] for view in views.values()]
        found = {
            tuple((at + n * step) % _ALIGNMENT for at, step in zip(offsets, steps, strict=True))
            for offsets in found
            for n in range(min(count, _ALIGNMENT))
        }
    return found


def workspace_bytes(
    which: Pass, options: Problem, views: Mapping[str, View], repeats: Shape, device: int
) -> int:
    records = (as_record(options, views, offsets) for offsets in _alignments(views, repeats))
    return max(_native.describe_for_xla(LIBRARY, x, which, device)[1][1] for x in records)


def _pointers(word: int, view: View, offset: int, repeats: Shape) -> Iterator[Shape]:
    yield word, view.buffer, offset, 1, 1, 0
    for axis, step in enumerate(view.steps):
        if step:
            yield word, -1, 0, math.prod(repeats[axis + 1 :]), repeats[axis], step


def attributes(
    which: Pass, options: Problem, views: Mapping[str, View], repeats: Shape, device: int
) -> dict[str, bytes]:
    """The pointers are the words of the descriptors that change when all the arrays move."""
    records = (as_record(options, views, first=first) for first in (1, 2))
    words, moved = (
        np.frombuffer(_native.describe_for_xla(LIBRARY, x, which, device)[0], np.int64).copy()
        for x in records
    )
    steps, by_buffer = [int(which), math.prod(repeats)], {x.buffer: x for x in views.values()}
    for word in np.flatnonzero(words != moved).tolist():
        n, offset = divmod(int(words[word]), _SPACING)
        steps += itertools.chain(*_pointers(word, by_buffer[n - 1], offset, repeats))
        words[word] = 0
    return {"descriptors": words.tobytes(), "steps": np.array(steps, np.int64).tobytes()}
