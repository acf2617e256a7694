"""What the races found, and that as Markdown, with each figure against its target."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from ..results import Entry
from ..table import machine_list, markdown_table
from .suites import Race, Target

UNITS = {"microseconds": "{:.1f}", "GB/s": "{:.1f}", "TFLOP/s": "{:.4g}"}


@dataclass
class Outcome:
    suite: str
    race: Race
    entries: dict[str, Entry]

    def measure(self, name: str, measure: str) -> float | None:
        """In one of UNITS, or as a multiple of the speed of the contender that `measure` names."""
        entry = self.entries[name]
        if entry.status != "ok":
            return None
        seconds = median(entry.seconds)
        if measure not in UNITS:
            theirs = self.measure(measure, "microseconds")
            return theirs and theirs / (seconds * 1e6)
        return {
            "microseconds": seconds * 1e6,
            "GB/s": self.race.contenders[name].keys.bytes / seconds / 1e9,
            "TFLOP/s": entry.flop / seconds / 1e12,
        }[measure]

    def judge(self, target: Target) -> list[str]:
        """The figure, what was measured, the target and the verdict."""
        value, is_unit = self.measure(target.of, target.measure), target.measure in UNITS
        what = f"{self.race.name}: {target.of}{', ' if is_unit else ' / '}{target.measure}"
        form = UNITS.get(target.measure, "{:.3f}x")
        wanted = [f"at least {form.format(target.least)}"] if target.least else []
        wanted += [f"aim {target.aim}"] if target.aim else []
        if value is None:
            return [what, "-", ", ".join(wanted), "not measured"]
        verdict = "" if not target.least else "met" if value >= target.least else "MISSED"
        return [what, form.format(value), ", ".join(wanted), verdict]

    def rows(self) -> Iterator[list[str]]:
        for name, entry in self.entries.items():
            values = ((self.measure(name, unit), form) for unit, form in UNITS.items())
            figures = [form.format(value) if value else entry.status for value, form in values]
            error = "-" if entry.error is None else f"{entry.error:.2f}"
            yield [self.suite, self.race.name, name, *figures, error, entry.note]

    def progress_line(self) -> str:
        cells = (f"{name} {time} ({rate})" for _, _, name, time, rate, *_ in self.rows())
        return f"{self.suite} {self.race.name}: {', '.join(cells)} microseconds (GB/s)"


@dataclass
class Serving:
    machine: dict[str, str]
    outcomes: list[Outcome] = field(default_factory=list)

    def failures(self) -> list[str]:
        return [
            f"{outcome.suite} {outcome.race.name}, {name}: {entry.status}: {entry.note}"
            for outcome in self.outcomes
            for name, entry in outcome.entries.items()
            if entry.status != "ok" and outcome.race.contenders[name].is_ours
        ]

    def summary_table(self) -> str:
        figures = ([x.suite, *x.judge(target)] for x in self.outcomes for target in x.race.targets)
        return markdown_table(["suite", "figure", "measured", "target", "verdict"], figures)

    def report(self) -> str:
        parts = [f"# cattn over a KV cache on {self.machine['device']}", machine_list(self.machine)]
        if failures := self.failures():
            parts += ["## Failures", "\n".join(f"- {failure}" for failure in failures)]
        rows = (row for outcome in self.outcomes for row in outcome.rows())
        parts += [
            "## Summary",
            "A ratio is of speeds.",
            self.summary_table(),
            "## Calls",
            "GB/s counts the cache once. The error is against fp64, as a share of what is allowed.",
            markdown_table(["suite", "case", "contender", *UNITS, "error", "note"], rows),
        ]
        return "\n\n".join(parts) + "\n"
