"""Checks and times attention over a KV cache, and holds each figure against its target."""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..results import DEFAULT_FOLDER, Entry, save
from ..worker import Worker, describe_machine, run_serving_race
from .report import Outcome, Serving
from .suites import SUITES, Race


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    add = parser.add_argument
    add("--device", choices=SUITES, help="default: the GPU if PyTorch finds one")
    add("--suite", nargs="+", choices=SUITES["cuda"], help="default: all that the device has")
    add("--case", nargs="+", default=[""], metavar="TEXT", help="only names that hold one of these")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for one case; default: 60")
    add("--out", type=Path, default=DEFAULT_FOLDER, metavar="DIR", help="default: bench/results")
    return parser


def _choose(options: argparse.Namespace, device: str) -> list[tuple[str, Race]]:
    suites, names = SUITES[device], options.suite or SUITES[device]
    if missing := [name for name in names if name not in suites]:
        raise ValueError(f"--suite {missing[0]}: {device} has only {', '.join(suites)}")
    races = [(name, race) for name in names for race in suites[name]]
    chosen = [(name, race) for name, race in races if any(x in race.name for x in options.case)]
    if not chosen:
        example = races[0][1].name
        raise ValueError(f"--case {' '.join(options.case)} matches nothing; a name is {example}")
    return chosen


def measure(worker: Worker, race: Race, device: str, timeout: float) -> dict[str, Entry]:
    """If a contender brings the worker down, the others race again without it."""
    entries: dict[str, Entry] = {}
    while left := {name: x for name, x in race.contenders.items() if name not in entries}:
        try:
            rest = replace(race, contenders=left)
            entries |= worker.call(run_serving_race, rest, device, timeout=timeout)
        except ChildProcessError as error:
            blamed = [worker.announced] if worker.announced else left
            entries |= {name: Entry("crashed", str(error)) for name in blamed}
    return {name: entries[name] for name in race.contenders}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 < options.timeout <= 86400:
        parser.error(f"--timeout {options.timeout:g}: it must be above 0, and at most a day")
    with closing(Worker()) as worker:
        try:
            options.out.mkdir(parents=True, exist_ok=True)
            device, machine = worker.call(describe_machine, options.device)
            chosen = _choose(options, device)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        serving, stem = Serving(machine), options.out / f"{device}-serving"
        began = time.perf_counter()
        for suite, race in chosen:
            outcome = Outcome(suite, race, measure(worker, race, device, options.timeout))
            print(f"[{time.perf_counter() - began:5.1f} s] {outcome.progress_line()}", flush=True)
            serving.outcomes.append(outcome)
            save(serving, stem.with_suffix(".json"))
            stem.with_suffix(".md").write_text(serving.report())
    print(f"\n{serving.summary_table()}\n\nResults are in {stem}.*", flush=True)
    for failure in serving.failures():
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if serving.failures() else 0


if __name__ == "__main__":
    sys.exit(main())
