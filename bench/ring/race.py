"""One pass: the ranks and single calls are checked, and then take turns on the clock."""

import math
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import cattn

from ..cases import Case
from ..race import Problem, record_error
from ..results import Entry
from ..timing import METHODS, Run
from .ranks import Ranks

METHOD_NAMES = {"cuda": "burst", "cpu": "alternate"}


@dataclass
class Outcome:
    case: Case
    ranks: list[Entry]  # their error is that of all their results together
    singles: dict[str, Entry]

    def entries(self) -> dict[str, Entry]:
        return {f"rank {rank}": entry for rank, entry in enumerate(self.ranks)} | self.singles

    def rates(self) -> tuple[float, float] | None:
        """The FLOP/s of the slowest rank and of the fastest single call, if all were right."""
        if any(entry.status != "ok" for entry in self.entries().values()):
            return None
        return min(map(rate, self.ranks)), max(map(rate, self.singles.values()))


def rate(entry: Entry) -> float:
    return entry.flop / median(entry.seconds)


def _share_of_heads(case: Case, ranks: int) -> Case:
    """As near to one rank's work as whole groups come. A long call meets a GPU's power limit."""
    kv_heads = math.ceil(case.kv_heads / ranks)
    return replace(case, kv_heads=kv_heads, heads=kv_heads * (case.heads // case.kv_heads))


def race(case: Case, ranks: int, device: str, spare: int, rounds: int | None = None) -> Outcome:
    method, whole = METHODS[METHOD_NAMES[device]], Problem(case, device)
    problems = {"single call": whole}
    if (smaller := _share_of_heads(case, ranks)) != case:
        problems[f"single call on {smaller.heads} heads"] = Problem(smaller, device)
    calls = {name: problem.prepare("cattn") for name, problem in problems.items()}
    ring = Ranks(ranks, whole.inputs, whole.dout if case.backward else None)
    outcome = Outcome(
        case,
        [Entry(flop=case.flop / ranks) for _ in range(ranks)],
        {name: Entry(note=calls[name].note, flop=x.case.flop) for name, x in problems.items()},
    )

    def run_rank(rank: int) -> Any:
        cattn.set_spare_multiprocessors(spare)
        try:
            return ring.run(rank)
        finally:
            cattn.set_spare_multiprocessors(0)

    def check(runs: list[Run]) -> None:
        joined: Any = ring.join([run() for run in runs[:ranks]])
        error = whole.reference.error(joined)
        for entry in outcome.ranks:
            record_error(entry, "cattn", error)
        for name, run in zip(calls, runs[ranks:], strict=True):
            record_error(outcome.singles[name], "cattn", problems[name].error(calls[name], run()))

    runs: list[Run] = [partial(run_rank, rank) for rank in range(ranks)]
    runs += [call.run for call in calls.values()]
    check(runs)
    entries = outcome.entries().values()
    if all(entry.status == "ok" for entry in entries):
        timers = [method.timer(run) for run in runs]
        for _ in range(rounds or method.rounds):
            for entry, timer in zip(entries, timers, strict=True):
                entry.seconds.append(timer.turn())
        # A kernel can be right once and do nothing when replayed, which would look very fast.
        check([timer.output for timer in timers])
    return outcome
