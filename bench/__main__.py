"""Checks cattn and its peers against fp64, races them, and writes a table, JSON and a plot."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from . import report, traffic
from .contenders import CONTENDERS
from .problem import Problem
from .results import Results, Section, Suite, load, save
from .run import Job, Run
from .search import KINDS, search_suite
from .suites import SUITES
from .worker import InProcess, Worker

# PyTorch, cattn and matplotlib are imported where they are needed: redrawing needs only the last,
# and measuring only the first two.


def _number(kind: type[float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least:g} to {most:g}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    suites = [suite for suites in SUITES.values() for suite in suites]
    names = sorted({name for suite in suites for name in (suite.name, suite.group) if name})
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument_group("what to race").add_argument
    add("--device", choices=SUITES, help="default: cuda if PyTorch finds a GPU")
    add(
        "--pass", nargs="+", choices=("forward", "backward"), dest="passes", help="default: forward"
    )
    add("--suite", nargs="+", choices=names, metavar="NAME", help=f"of: {', '.join(names)}")
    add("--search", nargs="*", choices=KINDS, help="search for slow paths; default: in both kinds")
    add("--seed", type=int, default=0, help="of the search; default: 0")
    add("--count", type=_number(int, 1, 9999), default=200, help="its problems; default: 200")
    add("--case", nargs="+", default=[""], metavar="TEXT", help="only names that hold one of these")
    add("--set", nargs="+", default=[], metavar="FIELD=VALUE", help="change this in every problem")
    add("--peers", nargs="*", choices=[*CONTENDERS][1:], metavar="NAME", help="only these, or none")
    add("--slow-peers", action="store_true", help="also those that are slow to start")
    add = parser.add_argument_group("how").add_argument
    seconds = _number(float, 0)
    add("--rounds", type=_number(int, 1), default=0, help="default: the method's own")
    add(
        "--timeout",
        type=_number(float, 0.01, 86400),
        help="of a case; default: 300, in a search 60",
    )
    add("--time-limit", type=seconds, default=math.inf, help="begin no case after so many seconds")
    add(
        "--skip-slow", type=seconds, default=math.inf, help="skip far-behind peers slower than this"
    )
    add("--warm-up", action="store_true", help="only compile the peers' kernels")
    add("--in-process", action="store_true", help="use no second process, as profilers need")
    add = parser.add_argument_group("the report").add_argument
    add(
        "--out", type=Path, default=Path(__file__).parent / "results", help="default: bench/results"
    )
    add("--no-plot", action="store_true", help="leave the plot to a later --redraw")
    add("--against", type=Path, metavar="JSON", help="also compare cattn with itself in a past run")
    add("--redraw", type=Path, metavar="JSON", help="only draw the table and plot of a past run")
    return parser


def _setting(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    example = asdict(Problem(1, 1, 1, 1, 1, 1))
    if name not in example:
        raise ValueError(f"--set {name}: the fields are {', '.join(example)}")
    kind = type(example[name])
    with suppress(ValueError, TypeError):
        parsed = value if kind is str else json.loads(value)
        if kind is tuple or kind(parsed) == parsed:
            return name, kind(parsed)
    raise ValueError(f"--set {name}: {value!r} is no {kind.__name__} in JSON")


def _changed(suite: Suite, settings: Sequence[str]) -> Suite:
    """The targets hold for the suite's own problems, so they lose their bounds."""
    changes: dict[str, Any] = dict(map(_setting, settings))
    problems = {case: replace(problem, **changes) for case, problem in suite.problems.items()}
    targets = [replace(target, bound=None) for target in suite.targets]
    title = f"{suite.title}, but with {', '.join(settings)}"
    return replace(suite, title=title, problems=problems, targets=targets)


def _suites(options: argparse.Namespace, device: str) -> tuple[str, list[Suite]]:
    """With the name of their files."""
    if options.search is not None:
        if options.suite or options.passes:
            raise ValueError("--search draws its own problems, so it takes no --suite or --pass")
        kinds = tuple(kind for kind in KINDS if kind in (options.search or KINDS))
        name = "-".join([device, "search", *options.search, str(options.seed)])
        return name, [search_suite(options.seed, kinds, options.count, device)]
    passes, names = options.passes or ["forward"], options.suite or ["default"]
    offered = [suite for suite in SUITES[device] if suite.direction in passes]
    for name in names:
        if not any(name in (suite.name, suite.group) for suite in offered):
            known = ", ".join(dict.fromkeys(suite.name for suite in offered))
            raise ValueError(f"--suite {name}: {' and '.join(passes)} on {device} has only {known}")
    name = "-".join([device, *(options.suite or []), *(passes if passes != ["forward"] else [])])
    return name, [suite for suite in offered if {suite.name, suite.group} & {*names}]


def _jobs(options: argparse.Namespace, suites: Sequence[Suite]) -> list[Job]:
    jobs = []
    for suite in suites:
        suite = _changed(suite, options.set) if options.set else suite
        if options.slow_peers:
            suite = replace(suite, others=[*suite.others, *suite.slow_peers])
        section, asked = Section(suite), CONTENDERS if options.peers is None else options.peers
        for case in suite.problems:
            if any(text in case for text in options.case):
                names = [x for x in suite.contenders_in(case) if x == "cattn" or x in asked]
                jobs.append(Job(section, case, names))
    if not jobs:
        example = next(iter(suites[0].problems))
        raise ValueError(f"--case {' '.join(options.case)} matches nothing; a name is {example}")
    return jobs


def _report(results: Results, past: Results | None, options: argparse.Namespace) -> None:
    stem = options.out / results.name
    stem.with_suffix(".md").write_text(report.report(results, past))
    print(f"\n{report.digest(results, past)}\n\nResults are in {stem}.*", flush=True)
    stem.with_suffix(".png").unlink(missing_ok=True)  # or it would pass for this run's
    if not options.no_plot:
        from .plot import draw

        draw(results, stem.with_suffix(".png"))


def _measure(
    options: argparse.Namespace, arguments: Sequence[str], past: Results | None
) -> Results:
    with closing(InProcess() if options.in_process else Worker()) as worker:
        device, machine = worker.call("machine:open_device", options.device)
        name, suites = _suites(options, device)
        jobs, path = _jobs(options, suites), options.out / f"{name}.json"
        sections = {id(job.section): job.section for job in jobs}
        results = Results(name, dict(machine), [*sections.values()])
        if any(suite.method == "counted" for suite in suites) and not options.in_process:
            if len(suites) > 1:
                raise ValueError("--suite traffic runs under a profiler, so name it alone")
            results = traffic.count(arguments, path)
            save(results, path)
            _report(results, past, options)
            return results
        timeout = options.timeout or (300 if options.search is None else 60)
        run = Run(device, timeout, options.time_limit, options.skip_slow, options.rounds)
        if options.warm_up or (len(jobs) > 1 and not options.in_process):
            run.warm_up(jobs)
        if options.warm_up:
            sys.exit(1 if any(job.absent for job in jobs) else 0)
        try:
            run.measure(worker, jobs, results, path)
        finally:
            _report(results, past, options)
    return results


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        past = load(options.against) if options.against else None
        if options.redraw:
            _report(results := load(options.redraw), past, options)
        else:
            results = _measure(options, arguments, past)
    except ChildProcessError as error:
        parser.error(f"{error}: see bench/README.md for what the benchmark needs")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for failure in results.failures():
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if results.failures() else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
