"""Counting the calls that reach the extension."""

import cattn


def watch_forward_passes(monkeypatch):
    """A list that gains, for each, the name of its function and its modifiers."""
    seen = []

    def watch(name, entry):
        function = getattr(cattn._native, name)

        def watched(*arguments):
            results = function(*arguments)
            if results is not None:  # or the short way has declined the call
                seen.append(entry(arguments))
            return results

        monkeypatch.setattr(cattn._native, name, watched)

    watch("forward", lambda arguments: ("forward", arguments[6]))
    watch("forward_guarded", lambda _: ("forward", None))
    watch("cache_forward", lambda arguments: ("cache_forward", arguments[6]))
    return seen
