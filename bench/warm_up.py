"""Compiles FlexAttention for many cases at once, so that a later run finds it in the cache."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from .cases import Case
from .worker import Worker, compile_flex


def warm_up(cases: Sequence[Case], device: str, timeout: float) -> bool:
    """Gives each case a process of its own. Returns whether all of them compiled."""
    began = time.perf_counter()

    def compiles(case: Case) -> bool:
        failure = ""
        with closing(Worker()) as worker:
            try:
                worker.call(compile_flex, case, device, timeout=timeout)
            except ChildProcessError as error:
                failure = f"FAILED: {error}"
        what = f"flex {case.name}, {'backward' if case.backward else 'forward'}"
        print(f"[{time.perf_counter() - began:5.1f} s] {what}: {failure or 'compiled'}", flush=True)
        return not failure

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(compiles, cases))
    return all(outcomes)
