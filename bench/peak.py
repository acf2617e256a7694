"""The CPU's peak rate as a contender, so that it is measured in the same moments as the others."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

import cattn

from .call import Call
from .cases import Case
from .inputs import Inputs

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


@cache
def _build(level: str) -> Callable[[int, int], float]:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O3", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", *_LOOPS[level][1]]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/peak.so"
        source = str(Path(__file__).with_suffix(".c"))
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        peak_run = ctypes.CDLL(library).peak_run
    peak_run.restype = ctypes.c_double
    return peak_run


def prepare_peak(case: Case, inputs: Inputs, threads: int = 0) -> Call:
    level = cattn.describe("cpu").architecture
    if case.dtype != "bf16":
        level = _BASES.get(level, level)
    if level not in _LOOPS:
        raise ValueError(f"there is no peak loop for {level}")
    peak_run, threads = _build(level), threads or torch.get_num_threads()

    def run() -> torch.Tensor:
        flop = peak_run(threads, threads * PIECES_PER_THREAD)
        if not flop:
            raise RuntimeError(f"could not start {threads} threads")
        return torch.tensor(flop, dtype=torch.float64)

    return Call(run, lambda flop: flop, _LOOPS[level][0], own_flop=float(run()))
