"""The ways to time a call. In each, the contenders take turns and the median turn counts."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.cuda import Event

from .call import Call

REST_SECONDS = 0.02
CALLS_IN_GRAPH = 4
SUSTAINED_SECONDS = 1.2
CALLS_IN_HOST_TURN = 100  # far fewer than fill the driver's launch queue
CPU_TURN_SECONDS = 0.02


class Timer:
    """Times one contender, a turn at a time."""

    replays = False  # the turns do not go through `run`

    def __init__(self, call: Call) -> None:
        self.call, self.run = call, call.run

    def turn(self) -> float:
        """The seconds that one run takes."""
        raise NotImplementedError

    def output(self) -> Any:
        """A fresh result, got in the way that the turns get theirs."""
        return self.run()


def _mark() -> Event:
    event = Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record()
    return event


def _seconds_between(start: Event, end: Event) -> float:
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


class Burst(Timer):
    """A CUDA graph of a few calls, after a rest that keeps the GPU clear of its power limit."""

    replays = True

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.graph = torch.cuda.CUDAGraph()
        # Collecting an earlier race's graph or a peer's module would invalidate the capture.
        gc.disable()
        try:
            with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
                for _ in range(CALLS_IN_GRAPH - 1):
                    self.run()
                self.last_output = self.run()
        finally:
            gc.enable()

    def turn(self) -> float:
        time.sleep(REST_SECONDS)
        self.graph.replay()  # while this one runs, the timed one is queued behind it
        start = _mark()
        self.graph.replay()
        return _seconds_between(start, _mark()) / CALLS_IN_GRAPH

    def output(self) -> Any:
        out = self.last_output
        for tensor in (out,) if isinstance(out, Tensor) else out:
            tensor.fill_(math.nan)
        self.graph.replay()
        return out


class Sustained(Burst):
    """The second half of an unbroken run of calls, when the GPU is at its power limit."""

    def turn(self) -> float:
        began = time.perf_counter()
        previous, counted = _mark(), []
        while (elapsed := time.perf_counter() - began) < SUSTAINED_SECONDS:
            self.graph.replay()
            latest = _mark()
            previous.synchronize()  # the host stays one replay ahead, so the GPU never waits
            previous = latest
            if elapsed >= SUSTAINED_SECONDS / 2:
                counted.append(latest)
        return _seconds_between(counted[0], counted[-1]) / (len(counted) - 1) / CALLS_IN_GRAPH


class Host(Timer):
    """The time until a call returns, with the GPU's work left on the stream."""

    def turn(self) -> float:
        run = self.run
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS_IN_HOST_TURN):
            run()
        return (time.perf_counter() - began) / CALLS_IN_HOST_TURN


def _when_idle() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


class Step(Timer):
    """One call by the wall clock, from an idle device until it is idle again."""

    def turn(self) -> float:
        began = _when_idle()
        self.run()
        return _when_idle() - began


class Reported(Timer):
    """What a run gives is its own time."""

    def turn(self) -> float:
        return float(self.run())


class Once(Timer):
    """One GPU call, with the peak of PyTorch's allocator beyond the inputs and the output."""

    def turn(self) -> float:
        self.last_output, seconds, peak_bytes = measure_call(self.run)
        self.call.counts["extra bytes"] = peak_bytes - self.last_output.nbytes
        return seconds

    def output(self) -> Any:
        return self.last_output


class Counted(Once):
    """The same, in a range with a number of its own, whose kernels Nsight Compute counts."""

    _numbers = count()

    def turn(self) -> float:
        self.call.counts["range"] = number = next(self._numbers)
        with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(f"call_{number}"):
            return super().turn()


def _wait_for_quiet() -> None:
    """Sleeps until the last contender's threads have stopped spinning, or for a second."""
    nap = 0.005
    for _ in range(round(1 / nap)):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


class Alternate(Timer):
    """CPU calls, one after another. The first wakes the threads, so it counts only if long."""

    def _calls_for(self, seconds: float) -> float:
        began, calls = time.perf_counter(), 0
        while True:
            self.run()
            calls += 1
            if (elapsed := time.perf_counter() - began) >= seconds:
                return elapsed / calls

    def turn(self) -> float:
        _wait_for_quiet()
        first = self._calls_for(0)
        return first if first >= CPU_TURN_SECONDS else self._calls_for(CPU_TURN_SECONDS)


@dataclass(frozen=True)
class Method:
    timer: type[Timer]
    rounds: int
    patience: float = math.inf  # the seconds after which a race settles for three rounds or more
    reverses: bool = False  # the order of the turns, in each round
    only_best_peer: bool = False  # is reported, so the others need only one turn

    def with_rounds(self, rounds: int) -> "Method":
        return replace(self, rounds=rounds, patience=math.inf) if rounds else self


METHODS = {
    "burst": Method(Burst, 5),
    "sustained": Method(Sustained, 1),
    "host": Method(Host, 21),
    "alternate": Method(Alternate, 5),
    "brief": Method(Alternate, 3),
    "step": Method(Step, 5),
    "model": Method(Step, 11, patience=8, reverses=True),
    "process": Method(Reported, 5),
    "once": Method(Once, 1),
    "counted": Method(Counted, 1),
    "gpu-search": Method(Burst, 3, only_best_peer=True),
    "cpu-search": Method(Alternate, 3),
}


def measure_call(run: Callable[[], Tensor]) -> tuple[Tensor, float, int]:
    """One GPU call: its output, its seconds, and its peak memory beyond what was held before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    start = _mark()
    out = run()
    seconds = _seconds_between(start, _mark())
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return out, seconds, peak - before
