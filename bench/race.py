"""One case: every contender is checked, and those that are right take turns on the clock."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from .call import Call
from .cases import Case
from .check import Reference, make_inputs
from .contenders import CONTENDERS
from .results import Entry
from .timing import METHODS, Timer, measure_call

# The accuracy rule is cattn's own promise. A peer only has to be computing the same thing.
PEER_ALLOWANCE = 4.0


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
            entry.status, entry.note = "refused", " ".join(" ".join(brief).split())


def judge(entry: Entry, name: str, reference: Reference, out: Tensor) -> None:
    error = max(reference.error(out), entry.error or 0)
    entry.error = error if math.isfinite(error) else None
    if not error <= (1 if name == "cattn" else PEER_ALLOWANCE):
        entry.status = "wrong"
        entry.note = f"{error:.3g} times the allowed error ({entry.note or name})"


def race(case: Case, peers: Sequence[str], method_name: str, device: str) -> dict[str, Entry]:
    method = METHODS[method_name]
    inputs = make_inputs(case, device)
    reference = Reference(case, inputs)
    entries = {name: Entry() for name in ("cattn", *peers)}
    calls: dict[str, Call] = {}
    timers: dict[str, Timer] = {}

    for name, entry in entries.items():
        with _noting_refusal(entry):
            call = calls[name] = CONTENDERS[name](case, inputs)
            entry.note, entry.flop = call.note, call.own_flop or case.flop
            if method.rounds:
                out = call.run()
            else:
                out, seconds, entry.extra_bytes = measure_call(call.run)
                entry.seconds.append(seconds)
            if not call.own_flop:
                judge(entry, name, reference, call.view(out))
            if entry.status == "ok" and method.rounds:
                timers[name] = method.timer(call.run)

    for _ in range(method.rounds):
        for name, timer in timers.items():
            entries[name].seconds.append(timer.turn())

    # A kernel can be right once and do nothing when replayed, which would look very fast.
    if "cattn" in timers:
        judge(entries["cattn"], "cattn", reference, calls["cattn"].view(timers["cattn"].output()))
    return entries
