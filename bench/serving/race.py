"""One race: every contender is checked, and those that are right take turns on the clock."""

from functools import cache, partial
from typing import Any

import torch

from ..race import noting_refusal, record_error
from ..results import Entry
from ..timing import METHODS, Timer
from ..worker import announce
from .caches import Caches
from .calls import Attention
from .memory import Memory
from .suites import Race

METHOD_NAMES = {"cuda": "burst", "cpu": "alternate"}


def run_race(race: Race, device: str) -> dict[str, Entry]:
    method = METHODS[METHOD_NAMES[device]]
    caches_of = cache(partial(Caches, device=device, least_bytes=race.rotation_bytes))
    entries = {name: Entry(flop=contender.flop) for name, contender in race.contenders.items()}
    calls: dict[str, Attention | Memory] = {}
    timers: dict[str, Timer] = {}

    for name, contender in race.contenders.items():
        announce(name)
        entry, caches = entries[name], caches_of(contender.keys)
        with noting_refusal(entry):
            call = Memory(caches) if contender.by == "memory" else Attention(contender, caches)
            calls[name] = call
            out: Any = call.run()
            record_error(entry, "cattn" if contender.is_ours else name, call.error(out))
        # A kernel's fault or a failed capture is no refusal: it leaves PyTorch unfit to go on.
        if device == "cuda":
            torch.cuda.synchronize()
        if entry.status == "ok":
            timers[name] = method.timer(calls[name].run)

    for _ in range(method.rounds):
        for name, timer in timers.items():
            announce(name)
            copies = caches_of(race.contenders[name].keys).copies
            entries[name].seconds.append(timer.turn() / copies)

    # A kernel can be right once and do nothing when replayed, which would look very fast.
    for name, timer in timers.items():
        if race.contenders[name].is_ours:
            announce(name)
            record_error(entries[name], "cattn", calls[name].error(timer.output()))
    return entries
