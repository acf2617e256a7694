"""Results as Markdown, and as a line of progress."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple

from .contenders import CONTENDERS
from .results import BEST_PEER, Results, Row, Section
from .summary import matches_at_the_floor, number, share_of_floor, summarise

WORST_SHOWN = 20  # of each of a search's lists, on the terminal


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine_list(machine: dict[str, str]) -> str:
    return "\n".join(f"- {key}: {value}" for key, value in machine.items())


def _result(row: Row, name: str, unit: str) -> str:
    if name not in row.entries:
        return "-"
    return number(value) if (value := row.measure(name, unit)) else row.entries[name].status


def _cells(section: Section, row: Row) -> dict[str, str]:
    """A row of the table, by column."""
    suite, ours, names = section.suite, row.entries["cattn"], section.contenders()
    cells = {"case": row.case, "problem": row.problem.describe()}
    for name in [BEST_PEER] if row.floor else names[1:]:
        cells[f"cattn / {name}"] = f"{x:.2f}" if (x := section.ratio(row, name)) else "-"
    if row.floor:
        cells[f"cattn / {BEST_PEER}"] += " (at the floor)" * matches_at_the_floor(section, row)
        cells |= {"cattn / floor": f"{share_of_floor(row):.2f}", "floor": number(row.floor * 1e6)}
    cells |= {name: _result(row, name, suite.unit) for name in names}
    if suite.group == "serving":
        units = (unit for unit in ("GB/s", "TFLOP/s") if unit != suite.unit)
        cells |= {f"cattn, {unit}": _result(row, "cattn", unit) for unit in units}
    for name, entry in row.entries.items():
        counts = {what: x for what, x in entry.counts.items() if not what.startswith("tile")}
        cells |= {f"{name}, {what}": f"{count:,}" for what, count in counts.items()}
    cells["error"] = "-" if ours.error is None else f"{ours.error:.2f}"
    cells["kernel"] = ours.note if ours.note and ours.status == "ok" else "-"
    return cells


def _table(section: Section, rows: Sequence[Row]) -> str:
    cells = [_cells(section, row) for row in rows]
    columns = [*dict.fromkeys(column for row in cells for column in row)]
    return markdown_table(columns, ([row.get(column, "-") for column in columns] for row in cells))


def _tables(section: Section, most: int | None = None) -> list[str]:
    """A search has the worst first: beside the best peer, and beside the floor where none runs."""
    if section.suite.name != "search":
        return [_table(section, section.rows)]
    alone = [row for row in section.rows if row.seconds("cattn") and not row.best_peer()]
    raced = [row for row in section.rows if not row.seconds("cattn") or row.best_peer()]
    raced.sort(key=lambda row: section.ratio(row, BEST_PEER) or 0)
    lists = {"Beside the best peer": raced, "With no peer": sorted(alone, key=share_of_floor)}
    return [f"{title}:\n\n{_table(section, rows[:most])}" for title, rows in lists.items() if rows]


def progress_line(section: Section, row: Row) -> str:
    results = ", ".join(f"{name} {_result(row, name, section.suite.unit)}" for name in row.entries)
    line = f"{section.name} {row.case}: {results} ({section.suite.unit})"
    return "; ".join(filter(None, [line, row.entries["cattn"].note]))


def _notes(section: Section) -> str:
    """What a reader must know of the other contenders, each thing said once."""
    cases = defaultdict(list)
    for row in section.rows:
        for name, entry in row.entries.items():
            if entry.note and not CONTENDERS[name].is_ours:
                status = "" if entry.status == "ok" else f"{entry.status}: "
                cases[f"{name}: {status}{entry.note}"].append(row.case)
    return "\n".join(
        f"- {note} ({'every case' if len(where) == len(section.rows) else ', '.join(where)})"
        for note, where in sorted(cases.items())
    )


def _summary_table(results: Results, past: Results | None) -> str:
    rows = [
        (section.name, *astuple(figure))
        for section in results.sections
        for figure in summarise(results, section, past)
    ]
    return markdown_table(["suite", "figure", "measured", "target", "verdict"], rows)


def digest(results: Results, past: Results | None = None) -> str:
    """What the terminal shows at the end."""
    searches = (section for section in results.sections if section.suite.name == "search")
    worst = [table for section in searches for table in _tables(section, WORST_SHOWN)]
    return "\n\n".join([*worst, _summary_table(results, past)])


def report(results: Results, past: Results | None = None) -> str:
    parts = [f"# {results.title}", machine_list(results.machine)]
    if failures := results.failures():
        parts += ["## Failures", "\n".join(f"- {failure}" for failure in failures)]
    parts += ["## Summary", "A ratio is of speeds.", _summary_table(results, past)]
    for section in (section for section in results.sections if section.rows):
        suite = section.suite
        parts += [
            f"## {section.name}: {suite.title}",
            f"In {suite.unit}; method: {suite.method}. The error is cattn's, as a share of what is "
            "allowed.",
            *_tables(section),
            _notes(section),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"
