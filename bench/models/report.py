"""What a run found, beside the targets."""

from dataclasses import dataclass, field
from statistics import median

from ..table import machine_list, markdown_table
from .race import CONTENDERS, Outcome


@dataclass
class Start:
    name: str
    target: float  # seconds
    seconds: list[float] = field(default_factory=list)  # in each process
    failure: str = ""


def _milliseconds(seconds: list[float]) -> str:
    return f"{median(seconds) * 1e3:.1f} ({min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f})"


def _verdict(failure: str, is_met: bool) -> str:
    return "FAILED" if failure else "met" if is_met else "missed"


def race_cells(outcome: Outcome) -> list[str]:
    case = outcome.case
    cells = [case.name, f"{case.batch} x {case.tokens}"]
    if not outcome.seconds:
        return [*cells, "-", "-", "-", "-", f"{case.target:g}", "FAILED"]
    return [
        *cells,
        ", ".join(f"{max(outcome.errors[name]):.1e}" for name in CONTENDERS),
        *(_milliseconds(outcome.seconds[name]) for name in CONTENDERS),
        f"{outcome.speedup():.3f}",
        f"{case.target:g}",
        _verdict(outcome.failure, outcome.speedup() >= case.target),
    ]


def start_cells(start: Start) -> list[str]:
    taken = _milliseconds(start.seconds) if start.seconds else "-"
    is_met = bool(start.seconds) and median(start.seconds) < start.target
    return [start.name, taken, f"{start.target * 1e3:g}", _verdict(start.failure, is_met)]


@dataclass
class Models:
    machine: dict[str, str]
    starts: list[Start] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)

    def failures(self) -> list[str]:
        named = [(x.name, x.failure) for x in self.starts]
        named += [(x.case.name, x.failure) for x in self.outcomes]
        return [f"{name}: {failure}" for name, failure in named if failure]

    def report(self) -> str:
        parts = ["# Models", machine_list(self.machine)]
        if self.outcomes:
            header = ["case", "batch", "errors", "cattn, ms", "sdpa, ms", "speed-up", "target", ""]
            parts.append(markdown_table(header, map(race_cells, self.outcomes)))
        if self.starts:
            header = ["in a new process", "ms", "target", ""]
            parts.append(markdown_table(header, map(start_cells, self.starts)))
        return "\n\n".join([*parts, *self.failures()]) + "\n"
