"""What a run found, and its JSON form. Tables, summaries and plots are drawn from this alone."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Literal

from .cases import Case

BEST_PEER = "best peer"
# The ways to call cattn.
OURS = ("cattn", "ordinary", "unprepared", "plain", "quantizing", "one-thread")
FAR_BEHIND = 10  # times as slow as cattn
DEFAULT_FOLDER = Path(__file__).parent / "results"


@dataclass
class Entry:
    """One contender in one case."""

    status: Literal["ok", "wrong", "refused", "crashed", "skipped"] = "ok"
    note: str = ""  # the kernel or the precision; or why it has no result
    flop: float = 0  # in one call
    error: float | None = None  # against fp64, as a share of what the accuracy rule allows
    seconds: list[float] = field(default_factory=list)  # for one call, in each round
    extra_bytes: int | None = None  # peak memory beyond inputs and outputs
    peak_bytes: int | None = None  # of a training step, with the weights and the optimizer


@dataclass
class Row:
    case: Case
    entries: dict[str, Entry]
    multiple: float | None = None  # best peer / cuDNN, recorded separately

    def seconds(self, name: str) -> float | None:
        """The median time of a call, or None for a contender that was absent or is out."""
        entry = self.entries.get(name)
        if entry is None or entry.status != "ok" or not entry.seconds:
            return None
        return median(entry.seconds)

    def rate(self, name: str) -> float | None:
        """FLOP per second."""
        if name == BEST_PEER:
            cudnn = self.rate("cudnn")
            return cudnn * self.multiple if cudnn and self.multiple else None
        seconds = self.seconds(name)
        return self.entries[name].flop / seconds if seconds else None

    def ratio(self, name: str, of: str = "cattn") -> float | None:
        """One contender's speed as a multiple of another's."""
        ours, theirs = self.rate(of), self.rate(name)
        return ours / theirs if ours and theirs else None


@dataclass
class Section:
    """The rows of one suite."""

    name: str
    title: str
    method: str
    planned: list[Case]  # the whole suite, of which `rows` may be a part
    rows: list[Row] = field(default_factory=list)
    cores: int | None = None  # the physical ones that a CPU's threads run on

    def contenders(self) -> list[str]:
        names = list(dict.fromkeys(name for row in self.rows for name in row.entries))
        if any(row.rate(BEST_PEER) for row in self.rows):
            names.insert(1, BEST_PEER)
        return names


@dataclass
class Results:
    device: str
    machine: dict[str, str]
    multiples_source: str
    sections: list[Section] = field(default_factory=list)
    direction: str = "forward"  # or "backward"

    @property
    def name(self) -> str:
        """That of the files which hold these results."""
        return self.device if self.direction == "forward" else f"{self.device}-{self.direction}"

    @property
    def title(self) -> str:
        return f"cattn's {self.direction} pass on {self.machine['device']}"

    def failures(self) -> list[str]:
        """The cases that cattn got wrong, refused or crashed on, however it was called."""
        return [
            f"{section.name} {row.case.name}{'' if name == 'cattn' else f', {name}'}: "
            f"{entry.status}: {entry.note}"
            for section in self.sections
            for row in section.rows
            for name, entry in row.entries.items()
            if name in OURS and entry.status != "ok"
        ]


def save(record: Any, path: Path) -> None:
    """Writes a dataclass as JSON, in one step, so that a crash leaves the last version whole."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(record), indent=1) + "\n")
    partial.replace(path)


@contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Gives a file's JSON, and blames the file if that turns out to have another form."""
    try:
        yield json.loads(path.read_text())
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not the JSON that this command writes: {error!r}") from error


def case_from(data: dict[str, Any]) -> Case:
    return Case(**{**data, "documents": tuple(data["documents"])})


def load(path: Path) -> Results:
    def row_from(row: dict[str, Any]) -> Row:
        entries = {name: Entry(**entry) for name, entry in row["entries"].items()}
        return Row(case_from(row["case"]), entries, row["multiple"])

    with reading(path) as data:
        for section in data["sections"]:
            section["planned"] = [case_from(case) for case in section["planned"]]
            section["rows"] = [row_from(row) for row in section["rows"]]
        return Results(**{**data, "sections": [Section(**section) for section in data["sections"]]})
