"""A run: compiles the peers' kernels, takes each problem to the race, and saves as it goes."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from . import report
from .contenders import CONTENDERS
from .problem import Problem
from .results import FAR_BEHIND, Entry, Results, Row, Section, Suite, save
from .worker import Worker

MOST_CRASHES = 8  # of one peer, after which it is left out, since each costs a new process
MOST_COMPILERS = 16  # each holds a problem's tensors on the GPU


@dataclass
class Job:
    """One problem of a section, and who is to race on it."""

    section: Section
    case: str
    contenders: list[str]
    absent: dict[str, Entry] = field(default_factory=dict)  # those already known to be out

    @property
    def problem(self) -> Problem:
        return self.section.suite.problems[self.case]


@dataclass
class Run:
    device: str
    timeout: float  # for one problem
    time_limit: float = math.inf  # after which no problem is begun
    skip_slow: float = math.inf
    rounds: int = 0
    began: float = field(default_factory=time.perf_counter)
    crashes: Counter[str] = field(default_factory=Counter)

    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def _say(self, line: str) -> None:
        print(f"[{self.elapsed():5.1f} s] {line}", flush=True)

    def _compile(self, queue: Iterator[tuple[Job, str]], missing: dict[str, Entry]) -> None:
        with closing(Worker()) as worker:
            for job, name in queue:
                if self.elapsed() > self.time_limit / 2:
                    return
                if name in missing:
                    continue
                arguments = name, job.problem, self.device
                try:
                    entry = worker.call("race:compile_only", *arguments, timeout=self.timeout)
                except ChildProcessError as error:
                    entry = job.absent[name] = Entry("crashed", str(error))
                # A refusal may be for want of memory beside the others, so the race tries again.
                if entry.status == "missing":
                    missing[name] = entry
                outcome = "compiled" if entry.status == "ok" else f"{entry.status}: {entry.note}"
                self._say(f"{job.section.name} {job.case}, {name}: {outcome}")

    def warm_up(self, jobs: Sequence[Job]) -> None:
        """Fills the caches on disk of the peers that compile, in several processes at once."""
        wanted = [
            (job, name)
            for job in jobs
            for name in job.contenders
            if CONTENDERS[name].compiles and not CONTENDERS[name].refusal(job.problem)
        ]
        queue, missing = iter(wanted), dict[str, Entry]()
        processes = min(len(wanted), os.cpu_count() or 1, MOST_COMPILERS)
        with ThreadPoolExecutor(max(processes, 1)) as pool:
            list(pool.map(lambda _: self._compile(queue, missing), range(processes)))

    def _too_slow(self, job: Job, peer: str) -> Entry | None:
        """Judged by the peer's latest case of this dtype."""
        for row in reversed(job.section.rows):
            if row.problem.dtype == job.problem.dtype and (ratio := job.section.ratio(row, peer)):
                seconds = (row.seconds(peer) or 0) * job.problem.flop / row.problem.flop
                if ratio < FAR_BEHIND or seconds <= self.skip_slow:
                    break
                return Entry("skipped", f"it was {ratio:.0f} times as slow as cattn in {row.case}")
        return None

    def _race(self, worker: Worker, job: Job) -> dict[str, Entry]:
        """A contender that brings the worker down is left out, and the others race again.

        A peer that did not hang first gets a second try, since its absence may flatter cattn.
        """
        suite, entries = job.section.suite, dict(job.absent)
        for name in job.contenders:
            if CONTENDERS[name].is_peer and self.crashes[name] >= MOST_CRASHES:
                entries[name] = Entry("skipped", f"it crashed {MOST_CRASHES} times in this run")
            elif CONTENDERS[name].is_peer and (skipped := self._too_slow(job, name)):
                entries[name] = skipped
        untried = {name for name in job.contenders if CONTENDERS[name].is_peer}
        while left := [name for name in job.contenders if name not in entries]:
            arguments = job.problem, left, suite.method, self.device, self.rounds
            deadline = self.elapsed() + self.timeout
            try:
                entries |= worker.call("race:race", *arguments, timeout=self.timeout)
            except ChildProcessError as error:
                if worker.announced in untried and self.elapsed() < deadline:
                    untried.remove(worker.announced)
                    continue
                # Without cattn there is nothing to compare.
                blamed = left if worker.announced in ("", "cattn") else [worker.announced]
                entries |= {name: Entry("skipped", "cattn crashed") for name in blamed}
                entries[blamed[0]] = Entry("crashed", str(error))
                self.crashes[blamed[0]] += 1
        _require_kernels(entries["cattn"], suite)
        return {name: entries[name] for name in job.contenders}

    def measure(self, worker: Worker, jobs: Sequence[Job], results: Results, path: Path) -> None:
        ceilings = None
        if any(job.section.suite.name == "search" for job in jobs):
            ceilings = worker.call("floor:measure_ceilings", self.device, timeout=self.timeout)
            results.machine["ceilings"] = ceilings.describe()
        for job in jobs:
            if self.elapsed() > self.time_limit:
                self._say("the time limit is reached")
                return
            worker.set_environment(job.section.suite.environment)
            row = Row(job.case, job.problem, self._race(worker, job))
            row.floor = ceilings and ceilings.floor(job.problem)
            job.section.rows.append(row)
            save(results, path)
            self._say(report.progress_line(job.section, row))


def _require_kernels(ours: Entry, suite: Suite) -> None:
    if ours.status == "ok" and not ours.note.startswith(suite.kernels):
        ours.status, ours.note = "refused", f"{ours.note} is no {suite.kernels}* kernel"
