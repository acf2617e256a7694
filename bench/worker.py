"""A process that does the measuring, so that a case that crashes or hangs costs only itself.

After a kernel's fault, CUDA fails every later call of that process.
"""

import multiprocessing
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pkgutil import resolve_name
from typing import Any

_to_command: Connection | None = None  # set in a worker


def announce(contender: str) -> None:
    """Tells the command whom to blame if this process fails from now on."""
    if _to_command:
        _to_command.send(contender)


def _resolve(function: str) -> Any:
    """Functions go by "module:name", so that only the process that measures imports PyTorch."""
    return resolve_name(f"{__package__}.{function}")


def _serve(connection: Connection, environment: Mapping[str, str]) -> None:
    global _to_command
    os.environ.update(environment)
    _to_command = connection
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((_resolve(function)(*arguments), None))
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

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Raises ChildProcessError if the function raises, crashes or is out of time."""
        process, connection = self._running = self._running or self._start()
        deadline = time.monotonic() + timeout if timeout else None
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


class InProcess(Worker):
    """Measures in this process, as profilers and debuggers need."""

    def set_environment(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)

    def call(self, function: str, *arguments: Any, timeout: float | None = None) -> Any:
        return _resolve(function)(*arguments)
