"""One case: every contender is checked, and those that are right take turns on the clock."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from .call import Call
from .cases import Case
from .check import Reference, make_dout, make_inputs
from .contenders import CONTENDERS, backward_of
from .gradient_check import GradientReference
from .results import Entry
from .timing import METHODS, Timer, measure_call

# The accuracy rule is cattn's own promise. A peer only has to be computing the same thing.
PEER_ALLOWANCE = 4.0
SLOW_CALL_SECONDS = 1.0
FAR_BEHIND = 10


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
    if not error <= (1 if name == "cattn" else PEER_ALLOWANCE):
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
                entries[name].seconds.append(timer.turn())


class Problem:
    """A case's inputs, and the fp64 reference for its pass."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.inputs = case, make_inputs(case, device)
        self.reference: Reference | GradientReference
        if case.backward:
            self.dout = make_dout(case, device)
            self.reference = GradientReference(case, self.inputs, self.dout)
            for tensor in self.inputs:
                tensor.requires_grad_()
        else:
            self.reference = Reference(case, self.inputs)

    def prepare(self, name: str) -> Call:
        call = CONTENDERS[name](self.case, self.inputs)
        if self.case.backward and not call.own_flop:
            return backward_of(call, self.inputs, self.dout)
        return call


def race(case: Case, peers: Sequence[str], method_name: str, device: str) -> dict[str, Entry]:
    method = METHODS[method_name]
    problem = Problem(case, device)
    entries = {name: Entry() for name in ("cattn", *peers)}
    calls: dict[str, Call] = {}
    timers: dict[str, Timer] = {}

    for name, entry in entries.items():
        with noting_refusal(entry):
            call = calls[name] = problem.prepare(name)
            entry.note, entry.flop = call.note, call.own_flop or case.flop
            if method.rounds:
                out = call.run()
            else:
                out, seconds, peak_bytes = measure_call(call.run)
                entry.seconds, entry.extra_bytes = [seconds], peak_bytes - out.nbytes
            if not call.own_flop:
                record_error(entry, name, problem.reference.error(call.view(out)))
        # A failed capture is no refusal: it leaves PyTorch unfit for the next case.
        if entry.status == "ok" and method.rounds:
            timers[name] = method.timer(call.run)

    take_turns(timers, entries, method.rounds)

    # A kernel can be right once and do nothing when replayed, which would look very fast.
    if "cattn" in timers:
        ours, call, out = entries["cattn"], calls["cattn"], timers["cattn"].output()
        record_error(ours, "cattn", problem.reference.error(call.view(out)))
        if (
            ours.status == "ok"
            and case.deterministic
            and not all(map(torch.equal, out, call.run()))
        ):
            ours.status, ours.note = "wrong", f"two calls gave different bits ({ours.note})"
    return entries
