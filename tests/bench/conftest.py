"""`bench` is run from the repository, never installed."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))


@pytest.fixture
def one_round(monkeypatch):
    from bench import timing

    monkeypatch.setitem(timing.METHODS, "alternate", timing.Method(timing.Alternate, 1))
    monkeypatch.setitem(timing.METHODS, "step", timing.Method(timing.Step, 1))
    monkeypatch.setattr(timing, "CPU_TURN_SECONDS", 0)
