"""Keeps a GPU kernel that faults or hangs from taking the remaining tests with it.

Either one ruins the process's CUDA context. So the results so far are printed, and the run goes on
from the next test in a new process, which ends in failure whatever else happens. A worker of
pytest-xdist need only exit: its test then counts as failed, and another worker takes its place.
"""

import json
import os
import sys
import threading

import pytest
import torch

from harness import SWEEP

HANG_SECONDS = 30 * SWEEP
MOST_RESTARTS = 4
STATE = "CATTN_TEST_FAULTS"


def context_is_lost():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


class FaultGuard:
    def __init__(self, config):
        self.config = config
        self.faults = json.loads(os.environ.pop(STATE, "[]"))  # of [test, what happened]

    def pytest_collection_finish(self, session):
        if self.faults:
            names = [item.nodeid for item in session.items]
            del session.items[: names.index(self.faults[-1][0]) + 1]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        if not item.get_closest_marker("gpu"):
            return (yield)
        patience = item.get_closest_marker("patience")
        seconds = patience.args[0] if patience else HANG_SECONDS
        watchdog = threading.Timer(seconds, self.restart, (item, "hung"))
        watchdog.start()
        try:
            result = yield
            if context_is_lost():
                self.restart(item, "faulted")
            return result
        finally:
            watchdog.cancel()

    def restart(self, item, what):
        self.faults.append([item.nodeid, what])
        self.config.pluginmanager.get_plugin("capturemanager").suspend_global_capture(in_=True)
        if hasattr(self.config, "workerinput"):
            print(f"\nFAILED {item.nodeid} - the GPU {what}", file=sys.stderr, flush=True)
            os._exit(pytest.ExitCode.TESTS_FAILED)
        reporter = self.config.pluginmanager.get_plugin("terminalreporter")
        reporter.line("")
        reporter.summary_errors()
        reporter.summary_failures()
        reporter.short_test_summary()
        reporter.summary_stats()
        self.pytest_terminal_summary(reporter)
        giving_up = len(self.faults) > MOST_RESTARTS
        reporter.line("giving up on the rest" if giving_up else "going on in a new process")
        reporter.flush()
        if giving_up:
            os._exit(pytest.ExitCode.TESTS_FAILED)
        os.chdir(self.config.invocation_params.dir)
        os.environ[STATE] = json.dumps(self.faults)
        command = [sys.executable, "-m", "pytest", *map(str, self.config.invocation_params.args)]
        os.execv(sys.executable, command)

    def pytest_terminal_summary(self, terminalreporter):
        for test, what in self.faults:
            terminalreporter.line(f"FAILED {test} - the GPU {what}", red=True)

    def pytest_sessionfinish(self, session):
        if self.faults:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
