"""The CPU's memory bandwidth as a contender, which reads the same caches in the same moments."""

import ctypes
import math
import os
import platform
import shlex
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch

from .caches import Caches

STREAMS = (1, 2, 4, 8, 16)
LINE_BYTES = 64


@cache
def _build() -> Callable[..., int]:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O3", "-shared", "-fPIC", *["-march=native"] * (platform.machine() == "x86_64")]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/memory.so"
        source = str(Path(__file__).with_suffix(".c"))
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        sum_pieces = ctypes.CDLL(library).sum_pieces
    sum_pieces.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int]
    sum_pieces.restype = ctypes.c_uint64
    return sum_pieces


class Memory:
    """Sums every copy of the cache on all threads, in the number of streams that is fastest."""

    def __init__(self, caches: Caches) -> None:
        self.words = caches.rows.flatten().view(torch.int64)
        if self.words.nbytes % (max(STREAMS) * LINE_BYTES):
            raise ValueError("the cache is no whole number of lines for each stream")
        self.threads = torch.get_num_threads()
        self.pool = ThreadPoolExecutor(self.threads)
        runs = [partial(self._sum, streams) for streams in STREAMS]
        self.run = min(runs, key=lambda run: min(timeit.repeat(run, number=1, repeat=3)))

    def _sum(self, streams: int) -> int:
        arguments = self.words.data_ptr(), self.words.nbytes, ctypes.byref(ctypes.c_int()), streams
        others = [self.pool.submit(_build(), *arguments) for _ in range(self.threads - 1)]
        return _build()(*arguments) + sum(other.result() for other in others)

    def error(self, total: int) -> float:
        return math.inf if (total - int(self.words.sum())) % 2**64 else 0
