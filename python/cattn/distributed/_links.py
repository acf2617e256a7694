"""Transfers between the ranks of a group, which go on while the caller computes."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


Outgoing = Mapping[int, Sequence[Tensor]]  # by rank in the group
Incoming = Mapping[int, Sequence[Expected]]
Finish = Callable[[], dict[int, list[Tensor]]]


class Start(Protocol):
    """Starts sending and receiving. What it returns ends both, and gives the tensors that came.

    All ranks start their transfers in the same order, the empty ones too.
    """

    def __call__(self, outgoing: Outgoing, incoming: Incoming) -> Finish: ...


_connected: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def backends(group: dist.ProcessGroup) -> dict[str, str]:
    """By the type of device, such as {"cuda": "nccl"}."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device: backend for device, _, backend in pairs}


def find_carrier(name: str, device: torch.device, group: dist.ProcessGroup) -> torch.device:
    """Where such tensors are while they travel: Gloo sends only from the host's memory."""
    served = backends(group)
    carrier = device if served.get(device.type, "gloo") != "gloo" else torch.device("cpu")
    if device.type not in ("cpu", "cuda") or carrier.type not in served:
        raise ValueError(
            f"{name} is on {device}, from where a group with the back ends "
            f"{dist.get_backend_config(group)} cannot send it"
        )
    return carrier


def connect(group: dist.ProcessGroup, device: torch.device) -> Start:
    """For tensors on that device. All ranks call it together."""
    carrier = find_carrier("a tensor", device, group)
    if carrier.type == "cuda" and group not in _connected:
        # NCCL sets a group up in its first operation, in which no rank may be idle.
        dist.all_reduce(torch.zeros(1, device=carrier), group=group)
        _connected.add(group)

    def start(outgoing: Outgoing, incoming: Incoming) -> Finish:
        sent = {rank: [x.contiguous().to(carrier) for x in xs] for rank, xs in outgoing.items()}
        received = {
            rank: [torch.empty(x.shape, dtype=x.dtype, device=carrier) for x in xs]
            for rank, xs in incoming.items()
        }
        operations = [
            dist.P2POp(operation, x, dist.get_global_rank(group, rank), group)
            for operation, tensors in ((dist.irecv, received), (dist.isend, sent))
            for rank, xs in tensors.items()
            for x in xs
            if x.numel()
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []

        def finish() -> dict[int, list[Tensor]]:
            while requests:
                requests.pop(0).wait()  # with NCCL the stream waits, and not the host
            operations.clear()  # they kept the sent tensors alive
            return {rank: [x.to(device) for x in received.pop(rank)] for rank in incoming}

        return finish

    return start
