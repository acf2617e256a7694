"""Watching the calls that reach the extension."""

from types import SimpleNamespace

import cattn
from cattn.torch.direct import NEEDS_AUTOGRAD


def watch(monkeypatch, *functions, note=lambda problem: problem):
    """A list that gains a note of the problem of each call of those functions."""
    seen = []

    def replace(name):
        function = getattr(cattn._native, name)

        def watched(library, problem):
            results = function(library, problem)
            if results is not None and results is not NEEDS_AUTOGRAD:  # or it has declined
                seen.append(note(problem))
            return results

        monkeypatch.setattr(cattn._native, name, watched)

    for name in functions:
        replace(name)
    return seen


def watch_forward_passes(monkeypatch):
    """Of each, whether it is "forward" or "cache_forward", and its mask."""

    def note(problem):
        name = "cache_forward" if "k_cache" in problem else "forward"
        return name, SimpleNamespace(mask=problem.get("mask"))

    return watch(monkeypatch, "forward", "forward_if_plain", note=note)
