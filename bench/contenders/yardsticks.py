"""A CPU's peak rate and its memory's bandwidth, as contenders that take turns with the others."""

import ctypes
import math
import os
import platform
import shlex
import subprocess
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch

import cattn

from ..call import Call
from ..inputs import COLD_BYTES
from ..problem import Problem

# By cattn's name for the level: what the loop runs, and the flags that select it.
_LOOPS = {
    "portable": ("128-bit multiply and add", []),
    "avx2": ("AVX2 FMA", ["-mavx2", "-mfma"]),
    "avx512": ("AVX-512 FMA", ["-mavx512f", "-mfma"]),
    "avx512-bf16": ("vdpbf16ps", ["-mavx512f", "-mavx512bf16"]),
    "neon": ("NEON FMA", []),
}
# Levels that add only bf16 instructions, and the level at which they run the other dtypes.
_BASES = {"avx512-bf16": "avx512", "amx": "avx512", "neon-bf16": "neon"}
PIECES_PER_THREAD = 1000  # about 40 ms, so that starting the threads hardly lowers the peak
STREAMS = (1, 2, 4, 8, 16)


@cache
def _library(name: str, *flags: str) -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-shared", "-fPIC", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name(f"{name}.c")
        subprocess.run([*compiler, *flags, source, "-o", f"{folder}/{name}.so"], check=True)
        return ctypes.CDLL(f"{folder}/{name}.so")


def prepare_peak(name: str, problem: Problem, device: str) -> Call:
    level = cattn.describe("cpu").architecture
    if problem.dtype != "bf16":
        level = _BASES.get(level, level)
    if level not in _LOOPS:
        raise NotImplementedError(f"there is no peak loop for {level}")
    instruction, flags = _LOOPS[level]
    peak_run = _library("peak", "-ffp-contract=fast", *flags).peak_run
    peak_run.restype = ctypes.c_double
    threads = 1 if name == "one-thread-peak" else torch.get_num_threads()
    run = partial(peak_run, threads, threads * PIECES_PER_THREAD)
    # It counts no FLOP if it could not start its threads.
    return Call(run, lambda flop: 0 if flop else math.inf, run(), instruction)


def prepare_memory(name: str, problem: Problem, device: str) -> Call:
    """Sums as many bytes as a cache's copies have, in the number of streams that is fastest."""
    sum_pieces = _library(
        "memory", *["-march=native"] * (platform.machine() == "x86_64")
    ).sum_pieces
    sum_pieces.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int]
    sum_pieces.restype = ctypes.c_uint64
    copies, threads = -(-COLD_BYTES // problem.cache_bytes), torch.get_num_threads()
    # Each stream takes whole lines of 64 bytes.
    words = torch.arange(copies * problem.cache_bytes // (64 * max(STREAMS)) * 8 * max(STREAMS))
    pool = ThreadPoolExecutor(threads)

    def total(streams: int) -> int:
        arguments = words.data_ptr(), words.nbytes, ctypes.byref(ctypes.c_int()), streams
        others = [pool.submit(sum_pieces, *arguments) for _ in range(threads - 1)]
        return int(sum_pieces(*arguments) + sum(other.result() for other in others))

    runs = [partial(total, streams) for streams in STREAMS]
    fastest = min(runs, key=lambda run: min(timeit.repeat(run, number=1, repeat=3)))
    return Call(fastest, lambda got: 0 if got == words.sum() else math.inf, repetitions=copies)
