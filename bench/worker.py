"""A process that does the measuring, so that a case that crashes or hangs costs only itself.

After a kernel's fault, CUDA fails every later call of that process.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from .cases import Case
from .results import Entry
from .serving.suites import Race

Result = TypeVar("Result")

_to_command: Connection | None = None  # set in a worker


def announce(contender: str) -> None:
    """Tells the command whom to blame if this process fails from now on."""
    if _to_command:
        _to_command.send(contender)


def _serve(connection: Connection, environment: Mapping[str, str]) -> None:
    global _to_command
    os.environ.update(environment)
    _to_command = connection
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((function(*arguments), None))
            except Exception as error:
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                connection.send((None, reason))


class Worker:
    """Calls functions in another process, which is replaced after any call that fails."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None
        self.announced = ""  # last, during the latest call
        self._environment: Mapping[str, str] = {}

    def set_environment(self, variables: Mapping[str, str]) -> None:
        """cattn reads its variables once, so a change needs a new process."""
        if variables != self._environment:
            self.close()
            self._environment = variables

    def _start(self) -> tuple[BaseProcess, Connection]:
        # The server has imported PyTorch but never used a device, so its forks start quickly.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._environment))
        process.start()
        theirs.close()
        return process, ours

    def call(
        self, function: Callable[..., Result], *arguments: Any, timeout: float | None = None
    ) -> Result:
        """Raises ChildProcessError if the function raises, crashes or is out of time."""
        process, connection = self._running = self._running or self._start()
        deadline = time.monotonic() + timeout if timeout else None
        result: Result
        self.announced = ""
        try:
            connection.send((function, arguments))
            while connection.poll(deadline and max(deadline - time.monotonic(), 0)):
                message = connection.recv()
                if isinstance(message, str):
                    self.announced = message
                    continue
                result, reason = message
                if reason is None:
                    return result
                break
            else:
                reason = f"no result after {timeout:g} s"
        except (EOFError, ConnectionError):
            process.join()
            reason = f"the process ended with status {process.exitcode}"
        self.close()
        raise ChildProcessError(reason)

    def close(self) -> None:
        if self._running:
            process, connection = self._running
            process.kill()
            process.join()
            connection.close()
            self._running = None


# What the command has its worker call. These import PyTorch there, and never in the command.


def describe_machine(asked: str | None) -> tuple[str, dict[str, str]]:
    from .machine import open_device

    return open_device(asked)


def compile_flex(case: Case, device: str) -> None:
    from .flex_peer import fill_cache

    fill_cache(case, device)


def run_case(case: Case, peers: Sequence[str], method: str, device: str) -> dict[str, Entry]:
    import torch

    from .machine import open_device

    open_device(device)
    if case.layers:
        from .training import race_training as race
    else:
        from .race import race

    entries = race(case, peers, method, device)
    if device == "cuda":
        torch.cuda.synchronize()  # a fault must show in its own case, not in the next
    return entries


def run_serving_race(race: Race, device: str) -> dict[str, Entry]:
    from .machine import open_device
    from .serving.race import run_race

    open_device(device)
    return run_race(race, device)
