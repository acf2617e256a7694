"""`bench` is run from the repository, never installed."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2]))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Short turns, and two copies of a cold cache. The benchmark also sets the thread count."""
    from bench import inputs, timing

    monkeypatch.setattr(timing, "CPU_TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_wait_for_quiet", lambda: None)
    monkeypatch.setattr(inputs, "MOST_COPIES", 2)
    monkeypatch.setattr("bench.contenders.yardsticks.COLD_BYTES", 2**20)
    monkeypatch.setattr("bench.contenders.yardsticks.PIECES_PER_THREAD", 1)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def statuses():
    """Races for one round. Only a contender that is right may have been timed before its check."""
    from bench.race import race

    def statuses(problem, *names, method="alternate"):
        statuses.entries = race(problem, names or ["cattn"], method, "cpu", rounds=1)
        assert all(len(x.seconds) == 1 for x in statuses.entries.values() if x.status == "ok")
        return [entry.status for entry in statuses.entries.values()]

    return statuses
