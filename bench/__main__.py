"""Checks cattn and its peers against fp64, races them, and writes a table, JSON and a plot."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import recorded, table
from .results import DEFAULT_FOLDER, Results, Row, Section, load, save
from .suites import SUITES, Suite

# PyTorch, cattn and matplotlib are imported where they are needed: redrawing needs only the last,
# and measuring only the first two.


def _parser() -> argparse.ArgumentParser:
    suites = [suite for suites in SUITES.values() for suite in suites]
    names = list(dict.fromkeys(suite.name for suite in suites))
    peers = sorted({peer for suite in suites for peer in (*suite.peers, *suite.slow_peers)})
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(SUITES), help="default: cuda if PyTorch finds a GPU")
    add("--suite", nargs="+", choices=names, help="default: all but sustained")
    add("--case", nargs="+", metavar="TEXT", help="only cases with one of these in their name")
    add("--peers", nargs="*", choices=peers, help="only these peers; with no name, none")
    add("--slow-peers", action="store_true", help="give the sparse suite its peers")
    add("--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: bench/results")
    add("--no-plot", action="store_true", help="leave the plot to a later --redraw")
    add("--redraw", type=Path, metavar="JSON", help="only draw the table and plot of a past run")
    return parser


def _choose(options: argparse.Namespace, device: str) -> list[tuple[Suite, Section]]:
    """The suites cut down to what was asked for, each with an empty section for its results."""
    suites = {suite.name: suite for suite in SUITES[device]}
    chosen = []
    for name in options.suite or [name for name, suite in suites.items() if suite.by_default]:
        if name not in suites:
            raise ValueError(f"--suite {name}: {device} has only {', '.join(suites)}")
        suite = suites[name]
        cases = [
            case for case in suite.cases if any(text in case.name for text in options.case or [""])
        ]
        peers = [*suite.peers, *(suite.slow_peers if options.slow_peers else ())]
        if options.peers is not None:
            peers = [peer for peer in peers if peer in options.peers]
        if cases:
            section = Section(name, suite.title, suite.method, list(suite.cases))
            chosen.append((replace(suite, cases=cases, peers=peers), section))
    if not chosen:
        example = next(iter(suites.values())).cases[0].name
        raise ValueError(f"--case {' '.join(options.case)} matches nothing; a name is {example}")
    return chosen


def _run(results: Results, chosen: list[tuple[Suite, Section]], path: Path) -> None:
    from .race import race

    began = time.perf_counter()
    for suite, section in chosen:
        results.sections.append(section)
        for case in suite.cases:
            entries = race(case, suite.peers, suite.method, results.device)
            row = Row(case, entries, suite.multiples.get(case.name))
            section.rows.append(row)
            save(results, path)
            line = table.progress_line(results.device, section, row)
            print(f"[{time.perf_counter() - began:5.1f} s] {line}", flush=True)


def _write_reports(results: Results, options: argparse.Namespace) -> None:
    stem = options.out / results.device
    stem.with_suffix(".md").write_text(table.report(results))
    print(f"\n{table.summary_table(results)}\n\nResults are in {stem}.*", flush=True)
    if options.no_plot:
        stem.with_suffix(".png").unlink(missing_ok=True)
    else:
        from .plot import draw

        draw(results, stem.with_suffix(".png"))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        if options.redraw:
            results, chosen = load(options.redraw), []
        else:
            from .machine import open_device

            device, machine = open_device(options.device)
            results, chosen = Results(device, machine, recorded.SOURCE), _choose(options, device)
    except ModuleNotFoundError as error:
        parser.error(f"{error}: see bench/README.md for what the benchmark needs")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    try:
        if chosen:
            _run(results, chosen, options.out / f"{results.device}.json")
    finally:
        _write_reports(results, options)
    for failure in results.failures():
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if results.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
