"""The most arithmetic and the most bytes that a device does in a second, which set the floor."""

from collections.abc import Callable
from typing import Any

import torch

from .call import Call
from .contenders.yardsticks import prepare_memory, prepare_peak
from .machine import open_device
from .problem import Problem
from .results import Ceilings
from .timing import Alternate, Burst, Timer


def _best(timer: type[Timer], run: Callable[[], Any], work: float) -> float:
    timed = timer(Call(run, lambda _: 0))
    return work / min(timed.turn() for _ in range(3))


def _matmul_rate(timer: type[Timer], size: int, device: str) -> float:
    """On zeros, which draw the least power, so that nothing else can be faster."""
    x = torch.zeros(size, size, dtype=torch.bfloat16, device=device)
    x @ x.T  # a capture needs this warm-up
    return _best(timer, lambda: x @ x.T, 2 * size**3)


def _of_gpu() -> Ceilings:
    source, target = torch.ones(2, 2**28, device="cuda")
    source.sum()
    read = _best(Burst, source.sum, source.nbytes)
    copied = _best(Burst, lambda: target.copy_(source), 2 * source.nbytes)
    rate = _matmul_rate(Burst, 8192, "cuda")
    # An fp32 product takes three TF32 products, each at half the 16-bit rate.
    return Ceilings(
        {"bf16": rate, "fp16": rate, "fp32": rate / 6, "fp8": 2 * rate}, max(read, copied)
    )


def _of_cpu() -> Ceilings:
    def peak(dtype: str) -> float:
        try:
            call = prepare_peak("peak", Problem(1, 1, 1, 1, 1, 1, dtype=dtype), "cpu")
        except NotImplementedError:  # the matrix units have no loop, but PyTorch's matmul uses them
            return _matmul_rate(Alternate, 2048, "cpu")
        return _best(Alternate, call.run, call.flop)

    cache = Problem(1, 1, 2**16, 8, 8, 128)
    memory, bf16, fp32 = prepare_memory("memory", cache, "cpu"), peak("bf16"), peak("fp32")
    bandwidth = _best(Alternate, memory.run, cache.cache_bytes * memory.repetitions)
    return Ceilings({"bf16": bf16, "fp16": fp32, "fp32": fp32, "fp8": bf16}, bandwidth)


def measure_ceilings(device: str) -> Ceilings:
    open_device(device)
    return _of_gpu() if device == "cuda" else _of_cpu()
