"""Each suite's headline figures, stated against their targets."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import geometric_mean

from . import traffic
from .contenders import CONTENDERS, RANKS
from .problem import DTYPE_BYTES, Problem
from .results import BEST_PEER, TIMES, UNITS, Results, Row, Section, Target

NEAR_THE_FLOOR = 1.15  # times its time
MATCHING = 0.98  # times a peer's speed, which allows for the noise
LINKS = (450, 50)  # GB/s each way, between the ranks of a ring


@dataclass(frozen=True)
class Figure:
    what: str
    measured: str
    target: str = ""
    verdict: str = ""


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _figure(what: str, value: float | None, target: Target, doubt: str = "") -> Figure:
    """With a doubt about the measurement, a target is not judged."""

    def text(x: float) -> str:
        return f"{number(x)} {target.measure}" if target.measure in UNITS else f"{x:.3f}x"

    bound, is_time = target.bound, target.measure in TIMES
    wanted = [f"at {'most' if is_time else 'least'} {text(bound)}"] if bound else []
    figure = Figure(what, "-", ", ".join(wanted + [f"aim {target.aim}"] * bool(target.aim)))
    if value is None:
        return replace(figure, verdict="not measured")
    verdict = (
        "" if not bound else "met" if (value <= bound if is_time else value >= bound) else "MISSED"
    )
    return replace(figure, measured=text(value), verdict=doubt or verdict)


def _absent_peers(section: Section) -> str:
    """A peer that is not there may have been the best one."""
    absent = (
        name
        for row in section.rows
        for name in section.suite.contenders_in(row.case)
        if CONTENDERS[name].is_peer and not CONTENDERS[name].refusal(row.problem)
        if name not in row.entries or row.entries[name].status in ("missing", "skipped")
    )
    return " and ".join(f"without {name}" for name in dict.fromkeys(absent))


def _across(what: str, values: dict[str, float], target: Target, doubt: str) -> Figure:
    if target.across == "mean":
        return _figure(f"{what}, geometric mean", geometric_mean(values.values()), target, doubt)
    case = min(values, key=values.__getitem__)
    return _figure(f"{what}, worst case ({case})", values[case], target, doubt)


def _of_target(section: Section, target: Target) -> Iterator[Figure]:
    is_unit = target.measure in UNITS
    what = target.of if is_unit else f"{target.of} / {target.measure}"
    doubt = _absent_peers(section) if target.measure == BEST_PEER else ""
    values = {
        row.case: row.measure(target.of, target.measure)
        if is_unit
        else section.ratio(row, target.measure, target.of)
        for row in section.rows
        if re.match(target.cases, row.case)
    }
    if target.across == "each":
        yield from (_figure(f"{case}: {what}", x, target, doubt) for case, x in values.items())
    elif measured := {case: value for case, value in values.items() if value}:
        planned = sum(bool(re.match(target.cases, case)) for case in section.suite.problems)
        if len(measured) < planned:
            doubt = f"only {len(measured)} of {planned} cases"
        what += f" in {target.cases.replace('|', ' or ')}" if target.cases else ""
        yield _across(what, measured, target, doubt)
    elif values:
        yield _figure(what, None, target)


def matches_at_the_floor(section: Section, row: Row) -> bool:
    """Nobody can be much faster than such a peer, so matching it is a pass."""
    theirs, ratio = row.seconds(row.best_peer() or ""), section.ratio(row, BEST_PEER)
    return bool(
        theirs and ratio and ratio >= MATCHING and theirs <= NEAR_THE_FLOOR * (row.floor or 0)
    )


def share_of_floor(row: Row) -> float:
    """cattn's speed as a share of the floor's, or 0 if it has no result."""
    return (row.floor or 0) / (row.seconds("cattn") or math.inf)


def _search(results: Results, section: Section) -> Iterator[Figure]:
    rows, planned = section.rows, len(section.suite.problems)
    failed = sum(not row.seconds("cattn") for row in rows)
    doubts = [f"only {len(rows)} of {planned} problems"] * (len(rows) < planned)
    doubts += [f"cattn failed in {failed}"] * bool(failed) + [_absent_peers(section)]
    raced = {row.case: ratio for row in rows if (ratio := section.ratio(row, BEST_PEER))}
    passed = {row.case for row in rows if matches_at_the_floor(section, row)}
    what, doubt = f"cattn / {BEST_PEER}", "; ".join(filter(None, doubts))
    if counted := {case: ratio for case, ratio in raced.items() if case not in passed}:
        yield _across(
            f"{what} in {len(counted)} problems", counted, Target("", across="mean"), doubt
        )
    if raced:
        yield _across(what, raced, Target("", across="worst"), doubt)
    yield Figure("problems where cattn matches a peer that is near the floor", f"{len(passed)}")
    yield Figure("problems that no peer takes", f"{len(rows) - len(raced) - failed}")
    if shares := {row.case: share for row in rows if (share := share_of_floor(row))}:
        yield _across("cattn / floor", shares, Target("", across="mean"), "")
        yield _across("cattn / floor", shares, Target("", across="worst"), "")
    for name in section.contenders():
        statuses = Counter[str](row.entries[name].status for row in rows if name in row.entries)
        statuses["the best peer"] = sum(row.best_peer() == name for row in rows)
        yield Figure(name, ", ".join(f"{status} {n}" for status, n in statuses.items() if n))


def _growth(results: Results, section: Section) -> Iterator[Figure]:
    """Linear memory costs no more for each added token at the longest lengths than just before.

    Differences leave out any constant part, which would otherwise hide a quadratic one.
    """
    longest = [*section.suite.problems][-3:]
    rows = (row for row in section.rows if row.case in longest and row.seconds("cattn"))
    extra = {row.problem.keys: row.entries["cattn"].counts["extra bytes"] for row in rows}
    what, target = "extra bytes for each added token, at the three longest lengths", "does not grow"
    if len(extra) < len(longest):
        yield Figure(what, "-", target, f"only {len(extra)} of {len(longest)} cases")
        return
    before, last = ((extra[b] - extra[a]) / (b - a) for a, b in pairwise(extra))
    # The byte of slack is for sizes that are rounded up to whole tiles.
    verdict = "met" if last <= max(before, 0) + 1 else "MISSED"
    yield Figure(what, f"{before:.3g}, then {last:.3g}", target, verdict)


def _scaling(results: Results, section: Section) -> Iterator[Figure]:
    cores = int(results.machine["cores"])
    target = Target("", 0.8 if section.suite.direction == "forward" else None)
    for row in section.rows:
        if gain := section.ratio(row, "one-thread"):
            yield _figure(f"{row.case}: each of {cores} cores / one alone", gain / cores, target)


def shortest_hidden_shard(problem: Problem, flop_per_second: float, bytes_per_second: float) -> int:
    """The n from which a causal step, of n² / 2 pairs, lasts as long as its transfers.

    At most K and V of n tokens come in a step, and in the backward dK and dV too.
    """
    tensors = 4 if problem.backward else 2
    bytes_per_token = tensors * problem.kv_heads * problem.dim * DTYPE_BYTES[problem.dtype]
    flop_per_pair = problem.flop / problem.pairs
    return math.ceil(2 * bytes_per_token / flop_per_pair * flop_per_second / bytes_per_second)


def _ring(results: Results, section: Section) -> Iterator[Figure]:
    for row in section.rows:
        names = "cattn", "fewer-heads", *(f"rank-{rank}" for rank in range(RANKS))
        rates = [row.measure(name, "TFLOP/s") or 0 for name in names]
        single, slowest = max(rates[:2]), min(rates[2:])
        target = Target("", 0.9 if row.problem.keys == 131072 else None)
        share = slowest / single if all(rates) else None
        yield _figure("the slowest rank / the faster single call", share, target)
        for link in LINKS if share else ():
            tokens = shortest_hidden_shard(row.problem, slowest * 1e12, link * 1e9)
            yield Figure(f"the shard that hides its transfers at {link} GB/s", f"{tokens:,}")


def _traffic(results: Results, section: Section) -> Iterator[Figure]:
    """Writes that are still in L2 when a kernel ends are not counted."""
    rows, cache = traffic.counted_rows(section.rows, "cattn"), int(results.machine["L2 bytes"])
    if rows:
        counted = [traffic.moved(row, "cattn") / row.problem.bytes for row in rows]
        hidden = (
            cache * row.entries["cattn"].counts["kernels"] / row.problem.bytes for row in rows
        )
        bound = max(map(sum, zip(counted, hidden, strict=True)))
        verdict = "met" if bound <= 1.5 else "MISSED"
        if len(rows) < len(section.suite.problems):
            verdict = f"only {len(rows)} of {len(section.suite.problems)} cases"
        yield Figure("bytes moved / the minimum, worst case", f"{max(counted):.2f}x")
        yield Figure("the same if L2 is full of writes", f"{bound:.2f}x", "at most 1.5x", verdict)


_MORE: dict[str, Callable[[Results, Section], Iterator[Figure]]] = {
    "search": _search,
    "long": _growth,
    "server": _scaling,
    "ring": _ring,
    "traffic": _traffic,
}


def _beside_past(section: Section, past: Results) -> Iterator[Figure]:
    """Each contender's speed beside its own in another run. A peer's shows the drift."""
    before = {x.problem: x for old in past.sections if old.name == section.name for x in old.rows}
    for name in section.contenders():
        ratios = {
            row.case: then / now
            for row in section.rows
            if (now := row.seconds(name)) and (old := before.get(row.problem))
            if (then := old.seconds(name))
        }
        if ratios:
            what = f"{name} / {name} in the past run, in {len(ratios)} cases"
            yield _across(what, ratios, Target("", across="mean"), "")
        if ratios and name == "cattn":
            yield _across(what, ratios, Target("", across="worst"), "")


def summarise(results: Results, section: Section, past: Results | None = None) -> list[Figure]:
    figures = [figure for target in section.suite.targets for figure in _of_target(section, target)]
    if section.suite.name in _MORE:
        figures += _MORE[section.suite.name](results, section)
    return figures + ([*_beside_past(section, past)] if past else [])
