"""Before any tensor travels, ranks compare their arguments, so that all fail or none does.

They do so from host to host. The hosts wait for each other, but never for a device.
"""

import builtins
import contextlib
import hashlib
import json
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from cattn.distributed._links import backends
from cattn.torch.private import store_of, timeout_of

Facts = dict[str, object]

_companions: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroupGloo]" = (
    weakref.WeakKeyDictionary()
)


def _among_hosts(group: dist.ProcessGroup) -> Any:
    """A group that serves only GPUs gets a companion. `new_group` would need the whole world."""
    if "cpu" in backends(group):
        return group
    if group not in _companions:
        store = store_of(group, "cattn")
        timeout = timeout_of(group, torch.device(next(iter(backends(group)))))
        _companions[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    return _companions[group]


def _gather(group: dist.ProcessGroup, message: bytes) -> list[bytes]:
    """Every rank's message. They have the same size."""
    with torch.inference_mode(False):  # Gloo's thread, which writes the result, is not in that mode
        ours = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        gathered = ours.new_empty(group.size(), len(message))
        _among_hosts(group).allgather([list(gathered)], [ours]).wait()
    return [bytes(row) for row in gathered.tolist()]


def _compare(group: dist.ProcessGroup, report: dict[str, str]) -> list[dict[str, str]]:
    """Every rank's report, or none if they are all the same."""
    text = json.dumps(report).encode()
    digests = _gather(group, len(text).to_bytes(8, "little") + hashlib.sha256(text).digest())
    if len(set(digests)) == 1:
        return []
    longest = max(int.from_bytes(digest[:8], "little") for digest in digests)
    return [json.loads(text) for text in _gather(group, text.ljust(longest))]


def _raise_for(reports: list[dict[str, str]]) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            raise getattr(builtins, report["kind"])(f"on rank {rank}, {report['error']}")
    for rank, report in enumerate(reports):
        for name, first in reports[0].items():
            if report.get(name) != first:
                raise ValueError(
                    f"{name} is {first} on rank 0 and {report.get(name)} on rank {rank}; it must "
                    "be the same on all ranks of the group"
                )


@contextlib.contextmanager
def agreeing(group: dist.ProcessGroup, call: str) -> Iterator[Facts]:
    """Its body checks this rank's arguments, and notes the facts that all ranks must share."""
    facts: Facts = {"the call": call}
    try:
        yield facts
    except Exception as error:
        kinds = (TypeError, ValueError, NotImplementedError)
        kind = next((x for x in kinds if isinstance(error, x)), RuntimeError)
        _compare(group, {"error": str(error), "kind": kind.__name__})
        raise
    _raise_for(_compare(group, {name: str(fact) for name, fact in facts.items()}))
