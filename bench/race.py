"""One case: every contender is checked, and those that are right take turns on the clock."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from .call import Call, backward_of, on_one_thread
from .cases import Case
from .check import Reference
from .contenders import CONTENDERS
from .fp8 import as_quantized
from .gradient_check import GradientReference
from .inputs import make_dout, make_inputs
from .results import FAR_BEHIND, OURS, Entry
from .timing import METHODS, Method, Timer, measure_call
from .worker import announce

# The accuracy rule is cattn's own promise. A peer only has to be computing the same thing.
PEER_ALLOWANCE = 4.0
SLOW_CALL_SECONDS = 1.0
TIGHT_CAP = 2.0
ONE_THREADS_HEADS = 2  # a head takes as long among few as among many


@contextmanager
def noting_refusal(entry: Entry) -> Iterator[None]:
    """Turns an exception into a refusal. PyTorch gives its reasons as warnings, so they go in."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except Exception as error:
            reasons = [f"{type(error).__name__}: {error}", *(str(each.message) for each in caught)]
            brief = (reason.split("(Triggered internally")[0][:200] for reason in reasons)
            entry.status, entry.note = "refused", " ".join(" ".join(brief).split())


def record_error(entry: Entry, name: str, error: float) -> None:
    """Notes an error, given as a share of what is allowed, and puts out a wrong contender."""
    error = max(error, entry.error or 0)
    entry.error = error if math.isfinite(error) else None
    if not error <= (1 if name in OURS else PEER_ALLOWANCE):
        entry.status = "wrong"
        entry.note = f"{error:.3g} times the allowed error ({entry.note or name})"


def _far_behind(entry: Entry, ours: Entry) -> bool:
    """Whether further turns would take long and could not change who wins."""
    if not (entry.seconds and ours.seconds):
        return False
    return min(entry.seconds) > max(SLOW_CALL_SECONDS, FAR_BEHIND * max(ours.seconds))


def take_turns(timers: dict[str, Timer], entries: dict[str, Entry], rounds: int) -> None:
    for _ in range(rounds):
        for name, timer in timers.items():
            if not _far_behind(entries[name], entries["cattn"]):
                announce(name)
                entries[name].seconds.append(timer.turn())


class Problem:
    """A case's inputs, and the fp64 reference for its pass."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.inputs = case, make_inputs(case, device)
        self.reference: Reference | GradientReference
        if case.backward:
            self.dout = make_dout(case, device)
            self.reference = GradientReference(case, self.inputs, self.dout)
        else:
            meant = as_quantized(case, self.inputs) if case.fp8 else self.inputs
            self.reference = Reference(case, meant)

    def prepare(self, name: str) -> Call:
        call = CONTENDERS[name](self.case, self.inputs)
        if self.case.backward and not call.own_flop:
            call = backward_of(call, self.inputs, self.dout)
        return on_one_thread(call) if name == "one-thread" else call

    def error(self, call: Call, out: Any) -> float:
        return self.reference.error(call.view(out))


Pose = Callable[[Case], Problem]


def _enter(name: str, entry: Entry, case: Case, method: Method, pose: Pose) -> Call:
    """Prepares a contender's call, makes it once, and checks it."""

    def check_on(other: Case) -> None:
        call = pose(other).prepare(name)
        record_error(entry, name, pose(other).error(call, call.run()))

    call = pose(case).prepare(name)
    entry.note, entry.flop = call.note, call.own_flop or case.flop
    if method.rounds:
        out = call.run()
    else:
        out, seconds, peak_bytes = measure_call(call.run)
        entry.seconds, entry.extra_bytes = [seconds], peak_bytes - out.nbytes
    if call.own_flop:
        return call

    if case.dropout and name not in OURS:
        # Which weights a peer drops is its own secret.
        entry.note = ", ".join(filter(None, [call.note, "checked with dropout off"]))
        check_on(replace(case, dropout=0.0))
    else:
        record_error(entry, name, pose(case).error(call, out))
    if case.softcap > TIGHT_CAP and name in OURS and entry.status == "ok":
        # A wide cap moves normal scores by less than a 16-bit rounding does.
        check_on(replace(case, softcap=TIGHT_CAP))
    return call


def _case_of(name: str, case: Case) -> Case:
    if name == "one-thread":
        return replace(case, heads=ONE_THREADS_HEADS, kv_heads=ONE_THREADS_HEADS)
    return case.plain if name == "plain" else case


def race(case: Case, peers: Sequence[str], method_name: str, device: str) -> dict[str, Entry]:
    method = METHODS[method_name]
    pose = cache(partial(Problem, device=device))
    entries = {name: Entry() for name in ("cattn", *peers)}
    problems: dict[str, Problem] = {}
    calls: dict[str, Call] = {}
    timers: dict[str, Timer] = {}

    for name, entry in entries.items():
        announce(name)
        problems[name] = pose(_case_of(name, case))
        with noting_refusal(entry):
            calls[name] = _enter(name, entry, problems[name].case, method, pose)
        # A kernel's fault or a failed capture is no refusal: it leaves PyTorch unfit to go on.
        if device == "cuda":
            torch.cuda.synchronize()
        if entry.status == "ok" and method.rounds:
            timers[name] = method.timer(calls[name].run)

    take_turns(timers, entries, method.rounds)

    # A kernel can be right once and do nothing when replayed, which would look very fast.
    for name in (name for name in timers if name in OURS):
        announce(name)
        entry, call, out = entries[name], calls[name], timers[name].output()
        record_error(entry, name, problems[name].error(call, out))
        must_repeat = name == "cattn" and case.deterministic and entry.status == "ok"
        if must_repeat and not all(map(torch.equal, out, call.run())):
            entry.status, entry.note = "wrong", f"two calls gave different bits ({entry.note})"
    return entries
