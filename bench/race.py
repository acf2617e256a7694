"""The race: every contender is checked, and those that are right take turns on the clock."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name

import torch

from .call import Call, end_race
from .contenders import CONTENDERS, WORKS
from .machine import open_device
from .problem import Problem
from .results import FAR_BEHIND, Entry
from .timing import METHODS, Method, Timer
from .worker import announce

# The accuracy rule is cattn's own promise. A peer only has to be computing the same thing.
PEER_ALLOWANCE = 4.0
SLOW_CALL_SECONDS = 1.0
OUT_OF_THE_RUNNING = 2  # times as slow as the fastest peer
FEWEST_ROUNDS = 3


@contextmanager
def _noting_refusal(entry: Entry) -> Iterator[None]:
    """Turns an exception into a refusal. PyTorch gives its reasons as warnings, so they go in."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except Exception as error:
            reasons = [f"{type(error).__name__}: {error}", *(str(each.message) for each in caught)]
            brief = (reason.split("(Triggered internally")[0][:200] for reason in reasons)
            entry.status = "missing" if isinstance(error, ImportError) else "refused"
            entry.note = " ".join(" ".join(brief).split())


def _judge(name: str, entry: Entry, error: float) -> None:
    """Notes an error, given as a share of what is allowed, and puts out a wrong contender."""
    error = max(error, entry.error or 0)
    entry.error = error if math.isfinite(error) else None
    if not error <= (PEER_ALLOWANCE if CONTENDERS[name].is_peer else 1):
        entry.status = "wrong"
        entry.note = f"{error:.3g} times the allowed error ({entry.note or name})"


def _prepare(name: str, problem: Problem, device: str) -> Call:
    contender = CONTENDERS[name]
    problem = contender.instead(problem)
    prepare = resolve_name(f"{__package__}.contenders.{WORKS.get(problem.work, contender.prepare)}")
    call: Call = prepare(name, problem, device)
    return call


def _has_lost(name: str, entries: dict[str, Entry], method: Method) -> bool:
    """Whether more turns for a peer could change nothing that is reported."""
    if not (CONTENDERS[name].is_peer and entries[name].seconds):
        return False
    best = min(entries[name].seconds)
    if method.only_best_peer:
        peers = (
            max(x.seconds) for peer, x in entries.items() if CONTENDERS[peer].is_peer and x.seconds
        )
        return best > OUT_OF_THE_RUNNING * min(peers)
    ours = max(entries["cattn"].seconds, default=math.inf)
    return best > max(SLOW_CALL_SECONDS, FAR_BEHIND * ours)


def take_turns(timers: dict[str, Timer], entries: dict[str, Entry], method: Method) -> None:
    began = time.perf_counter()
    for turn in range(method.rounds):
        if turn >= FEWEST_ROUNDS and time.perf_counter() - began > method.patience:
            break
        for name in [*timers][:: -1 if method.reverses and turn % 2 else 1]:
            if not _has_lost(name, entries, method):
                announce(name)
                entries[name].seconds.append(timers[name].turn() / timers[name].call.repetitions)


def _race(problem: Problem, names: Sequence[str], method: Method, device: str) -> dict[str, Entry]:
    entries = {name: Entry() for name in names}
    timers: dict[str, Timer] = {}
    for name, entry in entries.items():
        announce(name)
        if reason := CONTENDERS[name].refusal(problem):
            entry.status, entry.note = "refused", reason
            continue
        with _noting_refusal(entry):
            call = _prepare(name, problem, device)
            out = call.run()
            entry.note, entry.flop, entry.counts = call.note, call.flop, call.counts
        # A kernel's fault or a failed capture is no refusal: it leaves PyTorch unfit to go on.
        if device == "cuda":
            torch.cuda.synchronize()
        if entry.status == "ok":
            _judge(name, entry, call.error(out))
            del out
        if entry.status == "ok":
            timers[name] = method.timer(call)

    take_turns(timers, entries, method)

    # A kernel can be right once and do nothing when replayed, which would look very fast.
    for name, timer in timers.items():
        entry = entries[name]
        if CONTENDERS[name].is_ours or timer.replays:
            announce(name)
            _judge(name, entry, timer.call.error(out := timer.output()))
        must_repeat = name == "cattn" and problem.deterministic and entry.status == "ok"
        if must_repeat and not all(map(torch.equal, out, timer.call.run())):
            entry.status, entry.note = "wrong", f"two calls gave different bits ({entry.note})"
    return entries


def race(
    problem: Problem, names: Sequence[str], method: str, device: str, rounds: int = 0
) -> dict[str, Entry]:
    open_device(device)
    try:
        entries = _race(problem, names, METHODS[method].with_rounds(rounds), device)
    finally:
        end_race()
    if device == "cuda":
        torch.cuda.synchronize()  # a fault must show in its own race, and not in the next
    return entries


def compile_only(name: str, problem: Problem, device: str) -> Entry:
    """Makes the call that a race would, which leaves the peer's kernels in its cache on disk."""
    open_device(device)
    with _noting_refusal(entry := Entry()):
        _prepare(name, problem, device).run()
    end_race()
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # other processes share the GPU
    return entry
