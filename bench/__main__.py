"""Checks cattn and its peers against fp64, races them, and writes a table, JSON and a plot."""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from . import recorded, table
from .cases import Case
from .results import DEFAULT_FOLDER, FAR_BEHIND, OURS, Entry, Results, Row, Section, load, save
from .suites import DEVICES, DIRECTIONS, SUITES, Suite
from .warm_up import warm_up
from .worker import Worker, describe_machine, run_case

# PyTorch, cattn and matplotlib are imported where they are needed: redrawing needs only the last,
# and measuring only the first two.

Chosen = list[tuple[Suite, Section]]


def _parser() -> argparse.ArgumentParser:
    suites = [suite for suites in SUITES.values() for suite in suites]
    names = list(dict.fromkeys(suite.name for suite in suites))
    peers = sorted({peer for suite in suites for peer in (*suite.peers, *suite.slow_peers)})
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=DEVICES, help="default: cuda if PyTorch finds a GPU")
    add("--pass", nargs="+", choices=DIRECTIONS, dest="directions", help="default: forward")
    add("--suite", nargs="+", choices=names, help="default: see bench/README.md")
    add("--case", nargs="+", metavar="TEXT", help="only cases with one of these in their name")
    add("--peers", nargs="*", choices=peers, help="only these peers; with no name, none")
    add("--slow-peers", action="store_true", help="give the sparse suite its peers")
    add(
        "--skip-slow",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="leave out a peer that is far behind, where one call would take longer than this",
    )
    add("--warm-up", action="store_true", help="only compile this run's FlexAttention, in parallel")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for a case; default: 300")
    add("--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: bench/results")
    add("--no-plot", action="store_true", help="leave the plot to a later --redraw")
    add("--redraw", type=Path, metavar="JSON", help="only draw the table and plot of a past run")
    parser.set_defaults(directions=["forward"])
    return parser


def _choose(options: argparse.Namespace, device: str, direction: str) -> Chosen:
    """The suites cut down to what was asked for, each with an empty section for its results."""
    suites = {suite.name: suite for suite in SUITES[device, direction]}
    chosen = []
    for name in options.suite or [name for name, suite in suites.items() if suite.by_default]:
        if name not in suites:
            where = f"the {direction} pass on {device}"
            raise ValueError(f"--suite {name}: {where} has only {', '.join(suites)}")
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


def _too_slow(section: Section, case: Case, peer: str, limit: float) -> Entry | None:
    """Judged by the peer's latest case of this dtype."""
    alike = [row for row in section.rows if row.case.dtype == case.dtype and row.ratio(peer)]
    if peer in OURS or not alike:
        return None
    ratio, seconds = alike[-1].ratio(peer) or 0, case.flop / (alike[-1].rate(peer) or math.inf)
    if ratio < FAR_BEHIND or seconds <= limit:
        return None
    return Entry("skipped", f"it was {ratio:.0f} times as slow as cattn in {alike[-1].case.name}")


def _measure(
    worker: Worker, suite: Suite, case: Case, device: str, timeout: float, absent: dict[str, Entry]
) -> dict[str, Entry]:
    """If a peer brings the worker down, it joins the absent ones and the case is run again."""
    while True:
        peers = [peer for peer in suite.peers_in(case) if peer not in absent]
        try:
            entries = worker.call(run_case, case, peers, suite.method, device, timeout=timeout)
        except ChildProcessError as error:
            if worker.announced not in peers:
                return {"cattn": Entry("crashed", str(error))} | absent
            absent[worker.announced] = Entry("crashed", str(error))
        else:
            ours = entries["cattn"]
            if ours.status == "ok" and not ours.note.startswith(suite.kernels):
                ours.status, ours.note = "refused", f"{ours.note} is no {suite.kernels}* kernel"
            return entries | absent


def _run(worker: Worker, results: Results, chosen: Chosen, options: argparse.Namespace) -> None:
    began = time.perf_counter()
    for suite, section in chosen:
        results.sections.append(section)
        section.cores = int(results.machine["cores"]) if results.device == "cpu" else None
        worker.set_environment(suite.environment)
        for case in suite.cases:
            skipped = {
                peer: entry
                for peer in suite.peers_in(case)
                if (entry := _too_slow(section, case, peer, options.skip_slow))
            }
            entries = _measure(worker, suite, case, results.device, options.timeout, skipped)
            row = Row(case, entries, suite.multiples.get(case.name))
            section.rows.append(row)
            save(results, options.out / f"{results.name}.json")
            line = table.progress_line(results.device, section, row)
            print(f"[{time.perf_counter() - began:5.1f} s] {line}", flush=True)


def _write_reports(results: Results, options: argparse.Namespace) -> None:
    stem = options.out / results.name
    stem.with_suffix(".md").write_text(table.report(results))
    print(f"\n{table.summary_table(results)}\n\nResults are in {stem}.*", flush=True)
    if options.no_plot:
        stem.with_suffix(".png").unlink(missing_ok=True)
    else:
        from .plot import draw

        draw(results, stem.with_suffix(".png"))


def _warm_up(options: argparse.Namespace) -> bool:
    # Asking the machine which device it has would need cattn, which may not be built yet.
    device = options.device or "cuda"
    cases = [
        case
        for direction in options.directions
        for suite, _ in _choose(options, device, direction)
        for case in suite.cases
        if "flex" in suite.peers_in(case)
    ]
    return warm_up(cases, device, options.timeout)


def _plan_runs(worker: Worker, options: argparse.Namespace) -> list[tuple[Results, Chosen]]:
    """For each pass, the results so far and what is still to be measured."""
    options.out.mkdir(parents=True, exist_ok=True)
    if options.redraw:
        return [(load(options.redraw), [])]
    device, machine = worker.call(describe_machine, options.device)
    return [
        (Results(device, machine, recorded.SOURCE, [], each), _choose(options, device, each))
        for each in options.directions
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 < options.timeout <= 86400:
        parser.error(f"--timeout {options.timeout:g}: it must be above 0, and at most a day")
    if not options.skip_slow >= 0:
        parser.error(f"--skip-slow {options.skip_slow:g}: it must not be negative")
    with closing(Worker()) as worker:
        try:
            if options.warm_up:
                return 0 if _warm_up(options) else 1
            runs = _plan_runs(worker, options)
        except ChildProcessError as error:
            parser.error(f"{error}: see bench/README.md for what the benchmark needs")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        for results, chosen in runs:
            try:
                _run(worker, results, chosen, options)
            finally:
                _write_reports(results, options)
    failures = [f"{results.name} {line}" for results, _ in runs for line in results.failures()]
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
