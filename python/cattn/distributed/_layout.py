"""A sequence's layout over a process group, and the helpers that shard and gather by it."""

import functools
import hashlib
import math
import operator
from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from cattn._errors import spell, type_name
from cattn._options import Indices, Window
from cattn.arrays import to_integers
from cattn.distributed._agreement import Facts, agreeing
from cattn.distributed._exchange import Exchange, Shares, to_heads
from cattn.distributed._links import connect, find_carrier
from cattn.distributed._partition import Order, Partition
from cattn.distributed._schedule import Step, plan_steps
from cattn.torch.private import hidden_from_dynamo
from cattn.torch.tensors import with_own_data

Method = TypeVar("Method", bound=Callable[..., object])


def _kept(method: Method) -> Method:
    """Keeps a layout's results, which a later call may want to save for its backward pass."""

    @functools.wraps(method)
    def keeping(layout: "Layout", *arguments: object) -> object:
        key = (method.__name__, *arguments)
        if key not in layout._results:
            with torch.inference_mode(False):
                layout._results[key] = method(layout, *arguments)
        return layout._results[key]

    return keeping  # type: ignore[return-value]


def _find_group(group: object) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("a Layout needs torch.distributed.init_process_group to have run")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a process group that holds this rank")
    return group


def _check_length(length: int) -> int:
    if isinstance(length, bool) or not hasattr(length, "__index__"):
        raise TypeError(f"length is {length!r}; it must be an integer")
    if not 0 <= length <= 10**9:
        raise ValueError(f"length is {length}; it must be from 0 to {10**9}")
    return operator.index(length)


def _check_offsets(offsets: Indices, length: int) -> tuple[int, ...]:
    values = tuple(to_integers("offsets", offsets))
    if values[:1] != (0,) or values[-1] != length:
        ends = f"go from {values[0]} to {values[-1]}" if values else "are empty"
        raise ValueError(f"offsets {ends}; they must go from 0 to the length, {length}")
    for index, (previous, value) in enumerate(pairwise(values), 1):
        if value < previous:
            raise ValueError(f"offsets[{index}] is {value}; it must be at least {previous}")
    return values


def _check_axis(x: object, dim: object, tokens: int, whose: str) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type_name(x)}; it must be a torch.Tensor")
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise ValueError(
            f"dim is {dim!r}; it must be an axis of x, whose shape is {spell(x.shape)}"
        )
    if x.shape[dim] != tokens:
        raise ValueError(
            f"x has shape {spell(x.shape)}; axis {dim} must have {whose} {tokens} tokens"
        )
    return dim % x.ndim


class Layout:
    """Which tokens of a sequence each rank of a group holds. All its ranks make it together.

    Make one for a batch and use it in every layer: it keeps what it has worked out.

    Args:
        length: Of the whole sequence. Shards differ by at most one token, and are never padded.
        offsets: For packed documents, their [documents + 1] offsets from 0 to `length`. They are
            read on the host.
        group: By default all ranks.
        order: "zigzag" gives each rank an early and a late piece of every document, which balances
            causal work. "contiguous" gives it one run of the sequence, which moves fewer keys if
            windows or documents are short.

    Attributes:
        local_length: The tokens in this rank's shard.
    """

    def __init__(
        self,
        length: int,
        offsets: Indices | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        order: Order = "zigzag",
    ) -> None:
        self.group, self.order = _find_group(group), order
        with agreeing(self.group, "Layout") as facts:
            self.length = _check_length(length)
            self.offsets = None if offsets is None else _check_offsets(offsets, self.length)
            if order not in get_args(Order):
                raise ValueError(f"order is {order!r}; it must be 'zigzag' or 'contiguous'")
            digest = hashlib.sha256(str(self.offsets).encode()).hexdigest()[:16]
            self._facts: Facts = {
                "the layout's length": self.length,
                "the layout's order": order,
                "the digest of the layout's offsets": self.offsets and digest,
            }
            facts.update(self._facts)
        self.rank, self.ranks = self.group.rank(), self.group.size()
        self._partition = Partition(self.offsets or (0, self.length), self.ranks, order)
        self.local_length = self._partition.lengths[self.rank]
        self._results: dict[tuple[object, ...], object] = {}

    def __repr__(self) -> str:
        documents = "" if self.offsets is None else f" in {len(self.offsets) - 1} documents"
        return f"<Layout of {self.length} tokens{documents}, {self.order} on {self.ranks} ranks>"

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """A copy of this rank's tokens, from a tensor with the whole sequence along `dim`.

        It does not communicate. The other ranks' tokens get a gradient of 0.
        """
        dim = _check_axis(x, dim, self.length, "the sequence's")
        return x.index_select(dim, self._tokens(self.rank, x.device))

    @hidden_from_dynamo
    def gather(self, x: Tensor, dim: int) -> Tensor:
        """The whole sequence in its order, from every rank's shard along `dim`.

        A shard's gradient is the sum of what all ranks find for its tokens.
        """
        with agreeing(self.group, "Layout.gather") as facts:
            dim = _check_axis(x, dim, self.local_length, "this rank's")
            x, before, after = with_own_data("x", x), x.shape[:dim], x.shape[dim + 1 :]
            facts.update(self._facts)
            facts["x's shape"] = spell((*before, "tokens", *after))
            facts.update(self._describe("x", x))
        shard = x.reshape(math.prod(before), self.local_length, 1, math.prod(after))
        whole = to_heads(self._exchange(x.device, [[range(1)]] * self.ranks), shard)[0]
        return whole.view(*before, self.length, *after)

    def positions(self, device: torch.device | str = "cpu") -> Tensor:
        """int64 [local_length]: where each of this rank's tokens stands in its document."""
        offsets = torch.tensor(self._partition.offsets, device="cpu")
        tokens = self._tokens(self.rank, torch.device("cpu"))
        starts = offsets[torch.searchsorted(offsets, tokens, right=True) - 1]
        return (tokens - starts).to(device, non_blocking=torch.device(device).type == "cuda")

    def _describe(self, name: str, x: Tensor) -> Facts:
        """What ranks must agree on, beside its shape, for a tensor and its gradient to travel."""
        find_carrier(name, x.device, self.group)
        return {
            f"{name}'s dtype": x.dtype,
            f"{name}'s device": x.device.type,
            f"whether {name} needs a gradient": x.requires_grad and torch.is_grad_enabled(),
        }

    @_kept
    def _tokens(self, rank: int, device: torch.device) -> Tensor:
        """The indices of a rank's tokens in the whole sequence."""
        pieces = [piece for pieces in self._partition.pieces[rank].values() for piece in pieces]
        begins, ends, places = torch.tensor(pieces, dtype=torch.int64, device="cpu").view(-1, 3).T
        shifts: Tensor = (begins - places).repeat_interleave(ends - begins)
        return (shifts + torch.arange(len(shifts), device="cpu")).to(device, non_blocking=True)

    @_kept
    def _offsets(self, device: torch.device) -> Tensor:
        offsets = torch.tensor(self.offsets, dtype=torch.int32, device="cpu")
        return offsets.to(device, non_blocking=True)

    @_kept
    def _steps(self, window: Window, device: torch.device) -> list[Step]:
        return plan_steps(self._partition, self.rank, window, device)

    def _exchange(self, device: torch.device, *shares: Shares) -> Exchange:
        tokens = [self._tokens(rank, device) for rank in range(self.ranks)]
        return Exchange(connect(self.group, device), self.rank, tokens, shares)
