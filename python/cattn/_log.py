"""What `CATTN_LOG=1` prints: a line for each distinct problem that has run, with its kernel."""

import sys
from collections.abc import Callable
from typing import Any

from cattn import _native
from cattn._errors import dtype_name, label, spell
from cattn._fields import ARRAYS, KINDS, STATISTICS, TANGENTS, Problem
from cattn.arrays import Library

Pass = Callable[[Library[Any], Problem], object]
Planner = Callable[[Library[Any], Problem], tuple[str, int, int, int]]

# The other fields are results, or differ between calls of one problem.
_ORDER = list(KINDS)
_SHOWN = [
    name
    for name in _ORDER[: _ORDER.index("return_lse")]
    if not name.startswith("seed") and name != "sdpa_gqa"
] + ["out_dtype", "dbias", "dsinks", *STATISTICS, *TANGENTS]

_printed: set[str] = set()


def _describe(name: str, problem: Problem) -> str:
    x = problem[name]
    if KINDS[name] == "function":
        return f"{hash(x) % 2**32:08x}"
    if name not in ARRAYS:
        return dtype_name(x) if KINDS[name] == "dtype" else str(x)
    shape = list(x.shape)
    if "sdpa_gqa" in problem and KINDS[name] == "tokens":
        shape[1:3] = shape[2], shape[1]
    return dtype_name(x.dtype) + spell(shape).replace(" ", "")


def _logged(run: Pass, plan: Planner, direction: str) -> Pass:
    def logged(library: Library[Any], problem: Problem) -> object:
        results = run(library, problem)
        if isinstance(results, tuple) or hasattr(results, "shape"):  # or the call was declined
            given = [name for name in _SHOWN if problem.get(name, False) is not False]
            fields = " ".join(f"{label(x, problem)}={_describe(x, problem)}" for x in given)
            device = getattr(problem["q"], "device", "cpu")
            line = f"cattn: {direction} on {device} by {plan(library, problem)[0]}: {fields}\n"
            if line not in _printed:
                _printed.add(line)
                sys.stderr.write(line)
        return results

    return logged


def start() -> None:
    """Every layer and operator ends in these functions. Wrapping them here leaves no test in the
    way of a program that does not log."""
    for name, plan, direction in (
        ("forward", _native.plan_forward, "forward"),
        ("forward_if_plain", _native.plan_forward, "forward"),
        ("backward", _native.plan_backward, "backward"),
    ):
        setattr(_native, name, _logged(getattr(_native, name), plan, direction))
