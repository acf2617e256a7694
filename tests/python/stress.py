"""Very many random problems, and very many launches at once. `make test-gpu-stress` runs it.

The CPU gets a few of each, to try the run itself: pytest tests/python/stress.py -m "not gpu".
"""

import contextlib
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from harness.accuracy import bits, check, check_both_passes, check_gradients, gathering
from harness.c_call import BackwardCall, Call
from harness.caches import BATCHES, LATENT, Served, Step, check_step
from harness.cases import KINDS, Case
from harness.fp8 import ServedInFp8
from harness.generated import (
    cases,
    composed_cases,
    for_generated_cases,
    masked_steps,
    modified_cases,
    steps,
)
from harness.modifiers import TOGETHER

SEED = int(os.environ.get("CATTN_STRESS_SEED", "0"))
DTYPES = [torch.bfloat16, torch.float16, torch.bfloat16, torch.float32]

# ---- Random problems ----


# The reference takes most of the time, so most problems are judged in one pass.
TURNS = [
    (cases, check),
    (cases, check_gradients),
    (modified_cases, check),
    (modified_cases, check_gradients),
    (steps, check_step),
    (masked_steps, check_step),
    (composed_cases, check_both_passes),
]


def check_problems(device, group, count):
    """It goes on after a wrong result, so that one run shows them all."""
    strategy, judge = TURNS[group % len(TURNS)]
    with gathering() as attempt:

        def try_one(problem):
            with attempt():
                judge(problem)

        dtype = DTYPES[group % len(DTYPES)]
        for_generated_cases(try_one, device, dtype, 1000 * (SEED + 1) + group, count, strategy)


@pytest.mark.gpu
@pytest.mark.patience(120)
@pytest.mark.parametrize("group", range(200))
def test_20000_random_problems(group):
    check_problems("cuda", group, 110)  # some come twice


@pytest.mark.parametrize("group", range(28))
def test_some_random_problems(group):
    check_problems("cpu", group, 20)


# ---- Launches at once ----

THREADS = 4
BURST = 2  # launches back to back, so that they overlap, before the last one's results are compared


class Repeated:
    """A call that must always give the bits that were first judged right. If it adds up in any
    order, it may be off by a rounding of the largest result."""

    def __init__(self, launch, wanted, is_exact=True):
        self.launch, self.wanted, self.is_exact = launch, [x.clone() for x in wanted], is_exact

    def differs(self, x, wanted):
        if self.is_exact:
            return (bits(x) != bits(wanted)).any()
        return ~((x - wanted).abs().max() <= 2**-6 * wanted.abs().max())

    def burst(self):
        """Whether any result differs, as a tensor, so that nothing waits for the GPU."""
        for _ in range(BURST):
            results = self.launch()
        differs = [self.differs(x, y) for x, y in zip(results, self.wanted, strict=True)]
        for result in results:
            result.fill_(torch.nan)
        return torch.stack(differs).any()


def repeated_c_call(case, call):
    """ctypes lets go of the GIL, so these launches meet inside the library."""
    call.case = case  # which owns the modifiers

    def launch():
        call.run()
        return list(call.outputs.values())

    return Repeated(launch, launch(), case.deterministic)


def prepare_calls(device, dtype):
    """On the current stream."""
    calls = []
    cases = [Case(device, dtype, **x, deterministic=True) for x in [*KINDS.values(), TOGETHER]]
    if device == "cuda":  # for the backward in one kernel
        cases.append(Case(device, dtype, 1, 2048, 2048, 8, 8, dim=128))
    for case in cases:
        tensors = case.tensors()
        forward, backward = Call(case, tensors[:3]), BackwardCall(case, tensors)
        check(case, tensors[:3], forward.results())
        check_gradients(case, tensors, backward.results())
        calls += [repeated_c_call(case, forward), repeated_c_call(case, backward)]
    decode, mixed = (Step(device, dtype, **BATCHES[x], poison=True) for x in ("decode", "mixed"))
    served = [Served(decode), Served(mixed)]
    if dtype != torch.float32:
        served += [Served(decode.but(**LATENT, heads=24, page=64)), ServedInFp8(mixed)]
    return calls + [Repeated(x.call, x.check()) for x in served]


def new_stream(device):
    return torch.cuda.Stream() if device == "cuda" else None


def on_stream(stream):
    return torch.cuda.stream(stream) if stream else contextlib.nullcontext()


@contextlib.contextmanager
def busy_neighbour(device, stream):
    """Matrix products, which take multiprocessors and shared memory from the calls."""
    x, stop = torch.ones((2048 if stream else 64,) * 2, device=device), threading.Event()

    def multiply():
        with on_stream(stream):
            while not stop.is_set():
                [x @ x for _ in range(8)][-1][0, 0].item()

    with ThreadPoolExecutor(1) as thread:
        neighbour = thread.submit(multiply)
        try:
            yield
        finally:
            stop.set()
        neighbour.result()


def memory_in_use(device):
    """Of the host and of the GPU, in bytes."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    if device == "cpu":
        return host, 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return host, total - free


def launch_at_once(device, launches):
    """Each thread has a stream and tensors of its own. A first run fills whatever caches grow."""
    *streams, neighbours = (new_stream(device) for _ in range(THREADS + 1))
    prepared = []
    for stream, dtype in zip(streams, DTYPES, strict=True):
        with on_stream(stream):
            prepared.append(prepare_calls(device, dtype))

    def work(stream, calls, bursts):
        with on_stream(stream):
            wrong = torch.zeros(len(calls), dtype=torch.int64, device=device)
            for burst in range(bursts):
                wrong[burst % len(calls)] += calls[burst % len(calls)].burst()
            return wrong.tolist()

    def run(bursts):
        with busy_neighbour(device, neighbours):
            wrong = list(threads.map(work, streams, prepared, [bursts] * THREADS))
        assert not any(map(any, wrong)), f"bursts with other bits, by thread and call: {wrong}"
        return memory_in_use(device)

    with ThreadPoolExecutor(THREADS) as threads:
        bursts = launches // (THREADS * BURST)
        before, after = run(max(bursts // 10, len(prepared[0]))), run(bursts)
    growth = [late - early for early, late in zip(before, after, strict=True)]
    assert max(growth) <= 2**24, f"the host's and the GPU's memory grew by {growth} bytes"


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.patience(300)
def test_100000_launches_at_once():
    launch_at_once("cuda", 100_000)


def test_some_launches_at_once():
    launch_at_once("cpu", 600)
