"""What a run is to measure and what it found, as JSON too. Reports are drawn from this alone."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import median
from typing import Any, Literal

from .contenders import CONTENDERS
from .problem import Problem

BEST_PEER = "best peer"
FAR_BEHIND = 10  # times as slow as cattn
RATES = {"TFLOP/s": 1e12, "GFLOP/s": 1e9}
TIMES = {"us": 1e-6, "ms": 1e-3}
UNITS = (*RATES, *TIMES, "GB/s")


@dataclass(frozen=True)
class Target:
    """A figure of the summary: `of`'s result in a unit, or its speed beside another contender's."""

    measure: str
    bound: float | None = None  # the least, or of a time the most
    cases: str = ""  # a regular expression for the start of their names
    across: Literal["each", "mean", "worst"] = "each"
    of: str = "cattn"
    aim: str = ""


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    problems: Mapping[str, Problem]  # by the name of the case
    others: Sequence[str] = ()  # the contenders beside cattn
    targets: Sequence[Target] = ()
    method: str = "burst"  # a key of timing.METHODS
    unit: str = "TFLOP/s"  # with a time, speeds are compared by time and not by counted work
    direction: str = "forward"
    group: str = "default"  # a second name, which selects several suites
    slow_peers: Sequence[str] = ()  # slow to start, so they run only on request
    # The cases that a contender enters, if not all, as a regular expression.
    only: Mapping[str, str] = field(default_factory=dict)
    # What is set for the process that measures, and how the name of cattn's kernel must then start.
    environment: Mapping[str, str] = field(default_factory=dict)
    kernels: str = ""

    def contenders_in(self, case: str) -> list[str]:
        return ["cattn", *(x for x in self.others if re.search(self.only.get(x, ""), case))]


@dataclass(frozen=True)
class Ceilings:
    """What a device does in a second, at most."""

    flop: Mapping[str, float]  # by dtype
    bytes: float

    def floor(self, problem: Problem) -> float:
        rate = self.flop["fp8" if problem.fp8_queries else problem.dtype]
        return max(problem.flop / rate, problem.bytes / self.bytes)

    def describe(self) -> str:
        rates = (f"{rate / 1e12:.4g} TFLOP/s in {dtype}" for dtype, rate in self.flop.items())
        return f"{', '.join(rates)}; {self.bytes / 1e9:.4g} GB/s"


@dataclass
class Entry:
    """One contender in one case."""

    status: Literal["ok", "wrong", "refused", "missing", "crashed", "skipped"] = "ok"
    note: str = ""  # the kernel or the precision; or why it has no result
    flop: float = 0  # in one call
    error: float | None = None  # as a share of what the accuracy rule allows
    seconds: list[float] = field(default_factory=list)  # for one call, in each round
    counts: dict[str, int] = field(default_factory=dict)  # what else was measured, such as memory


@dataclass
class Row:
    case: str
    problem: Problem
    entries: dict[str, Entry]
    floor: float | None = None  # the seconds that its arithmetic or its bytes take on this machine

    def best_peer(self) -> str | None:
        timed = {x: t for x in self.entries if CONTENDERS[x].is_peer and (t := self.seconds(x))}
        return min(timed, key=timed.__getitem__, default=None)

    def seconds(self, name: str) -> float | None:
        """The median time of a call, or None for a contender that was absent or is out."""
        entry = self.entries.get(name)
        return median(entry.seconds) if entry and entry.status == "ok" and entry.seconds else None

    def measure(self, name: str, unit: str) -> float | None:
        name = (self.best_peer() or "") if name == BEST_PEER else name
        if not (seconds := self.seconds(name)):
            return None
        if unit == "GB/s":
            return CONTENDERS[name].instead(self.problem).cache_bytes / seconds / 1e9
        if unit in TIMES:
            return seconds / TIMES[unit]
        return self.entries[name].flop / seconds / RATES[unit]


@dataclass
class Section:
    suite: Suite  # the whole of it, of which `rows` may be a part
    rows: list[Row] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.suite.name + (", backward" if self.suite.direction == "backward" else "")

    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.entries))

    def ratio(self, row: Row, name: str, of: str = "cattn") -> float | None:
        """One contender's speed as a multiple of another's."""
        ours, theirs = (row.measure(each, self.suite.unit) for each in (of, name))
        if not (ours and theirs):
            return None
        return theirs / ours if self.suite.unit in TIMES else ours / theirs


@dataclass
class Results:
    name: str  # of its files
    machine: dict[str, str]
    sections: list[Section] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"cattn on {self.machine['device']}"

    def failures(self) -> list[str]:
        """The cases that cattn got wrong, refused or crashed on, however it was called."""
        return [
            f"{section.name} {row.case}, {name}: {entry.status}: {entry.note}"
            for section in self.sections
            for row in section.rows
            for name, entry in row.entries.items()
            if CONTENDERS[name].is_ours and entry.status != "ok"
        ]


def save(results: Results, path: Path) -> None:
    """Writes in one step, so that a crash leaves the last version whole."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, default=_as_json) + "\n")
    partial.replace(path)


def _as_json(record: Any) -> dict[str, Any]:
    """Unlike `asdict` this copies no lengths, which matters when a run saves after each case."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _problem_from(data: Mapping[str, Any]) -> Problem:
    named: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items()}
    return Problem(**named)


def _section_from(data: dict[str, Any]) -> Section:
    suite = data["suite"]
    suite["problems"] = {case: _problem_from(x) for case, x in suite["problems"].items()}
    suite["targets"] = [Target(**target) for target in suite["targets"]]
    for row in data["rows"]:
        row["problem"] = _problem_from(row["problem"])
        row["entries"] = {name: Entry(**entry) for name, entry in row["entries"].items()}
    return Section(Suite(**suite), [Row(**row) for row in data["rows"]])


def load(path: Path) -> Results:
    try:
        data = json.loads(path.read_text())
        return Results(data["name"], data["machine"], [*map(_section_from, data["sections"])])
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not the JSON that this command writes: {error!r}") from error
