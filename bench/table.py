"""Results as Markdown, and as a line of progress."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple

from .results import BEST_PEER, Results, Row, Section
from .summary import summarise

RATE_UNITS = {"cuda": ("TFLOP/s", 1e12), "cpu": ("GFLOP/s", 1e9)}
TIME_UNITS = {"host": ("microseconds", 1e-6), "step": ("milliseconds", 1e-3)}  # by method


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine_list(machine: dict[str, str]) -> str:
    return "\n".join(f"- {key}: {value}" for key, value in machine.items())


def _unit(device: str, section: Section) -> str:
    return TIME_UNITS.get(section.method, RATE_UNITS[device])[0]


def _speed(device: str, section: Section, row: Row, name: str) -> str:
    if name in row.entries and row.entries[name].status != "ok":
        return row.entries[name].status
    if section.method in TIME_UNITS:
        seconds = row.seconds(name)
        return f"{seconds / TIME_UNITS[section.method][1]:.1f}" if seconds else "-"
    return f"{rate / RATE_UNITS[device][1]:.0f}" if (rate := row.rate(name)) else "-"


def _cells(device: str, section: Section, row: Row) -> dict[str, str]:
    """A row of the table, by column."""
    ours, names = row.entries["cattn"], section.contenders()
    cells = {"case": row.case.name, "shape": row.case.describe()}
    cells |= {name: _speed(device, section, row, name) for name in names}
    for name in names[1:]:
        cells[f"cattn / {name}"] = f"{ratio:.2f}" if (ratio := row.ratio(name)) else "-"
    if section.method == "once":
        cells["bytes of inputs and output"] = f"{row.case.tensor_bytes:,}"
        cells["extra bytes"] = "-" if ours.extra_bytes is None else f"{ours.extra_bytes:,}"
    if section.method == "step":
        for name in names:
            peak = row.entries[name].peak_bytes if name in row.entries else None
            cells[f"{name}, peak MiB"] = f"{peak / 2**20:,.0f}" if peak else "-"
    cells["error"] = "-" if ours.error is None else f"{ours.error:.2f}"
    cells["kernel"] = ours.note if ours.note and ours.status == "ok" else "-"
    return cells


def progress_line(device: str, section: Section, row: Row) -> str:
    names = section.contenders()
    speeds = ", ".join(f"{name} {_speed(device, section, row, name)}" for name in names)
    line = f"{section.name} {row.case.name}: {speeds} {_unit(device, section)}"
    ours = row.entries["cattn"]
    return f"{line}; {ours.note}" if ours.note else line


def _notes(results: Results, section: Section) -> list[str]:
    """What a reader must know of the contenders, each thing said once."""
    notes = [
        f"- {name} in {row.case.dtype}: {entry.note}"
        if entry.status == "ok"
        else f"- {name}, {row.case.name}: {entry.status}: {entry.note}"
        for row in section.rows
        for name, entry in row.entries.items()
        if entry.note and (name != "cattn" or entry.status != "ok")
    ]
    if BEST_PEER in section.contenders():
        notes.append(
            f"- {BEST_PEER}: not run here. It is cuDNN's speed in this run times a multiple "
            f"recorded separately, for {results.multiples_source}."
        )
    return list(dict.fromkeys(notes))


def summary_table(results: Results) -> str:
    rows = [
        (section.name, *astuple(figure))
        for section in results.sections
        for figure in summarise(results, section)
    ]
    return markdown_table(["suite", "figure", "measured", "target", "verdict"], rows)


def report(results: Results) -> str:
    parts = [f"# {results.title}", machine_list(results.machine)]
    if failures := results.failures():
        parts += ["## Failures", "\n".join(f"- {failure}" for failure in failures)]
    parts += ["## Summary", summary_table(results)]
    for section in results.sections:
        if rows := [_cells(results.device, section, row) for row in section.rows]:
            against = "PyTorch's attention" if section.method == "step" else "fp64"
            parts += [
                f"## {section.title}",
                f"In {_unit(results.device, section)}; method: {section.method}. The error is "
                f"cattn's against {against}, as a share of what is allowed.",
                markdown_table(list(rows[0]), (list(row.values()) for row in rows)),
                "\n".join(_notes(results, section)),
            ]
    return "\n\n".join(filter(None, parts)) + "\n"
