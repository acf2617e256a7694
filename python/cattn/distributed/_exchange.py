"""Between a shard of the tokens with all heads, and all tokens with a share of the heads.

The two directions are each other's derivative. Tensors are [batch, tokens, heads, dim].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from cattn.distributed._links import Expected, Start
from cattn.torch.tensors import Context

Shares = list[list[range]]
"""For each rank, the runs of heads that it takes. Runs may overlap, and they cover all heads."""


def _count(runs: list[range]) -> int:
    return sum(map(len, runs))


def _take(x: Tensor, runs: list[range]) -> Tensor:
    parts = [x[:, :, run.start : run.stop] for run in runs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def _movable(x: Tensor) -> Tensor:
    """PyTorch cannot copy FP8 by index."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


def _expect(x: Tensor, tokens: int, heads: int) -> Expected:
    return Expected((x.shape[0], tokens, heads, x.shape[3]), x.dtype)


def _sum_shares(parts: list[Tensor], shares: Shares) -> Tensor:
    """A head that was taken several times gets the sum, in fp32 or more."""
    runs = [run for share in shares for run in share]
    heads = max(run.stop for run in runs)
    if _count(runs) == heads:
        return torch.cat(parts, 2)
    shape, dtype = _expect(parts[0], parts[0].shape[1], heads)
    total = parts[0].new_zeros(shape, dtype=torch.promote_types(dtype, torch.float32))
    for part, share in zip(parts, shares, strict=True):
        for run, addend in zip(
            share, torch.split(part, [len(run) for run in share], 2), strict=True
        ):
            total[:, :, run.start : run.stop].add_(addend)
    return total.to(dtype)


class Exchange(NamedTuple):
    start: Start
    rank: int
    tokens: Sequence[Tensor]  # for each rank, the indices of its tokens in the sequence
    shares: Sequence[Shares]  # for each tensor

    def _swap(
        self, outgoing: list[list[Tensor]], incoming: list[list[Expected]]
    ) -> list[list[Tensor]]:
        """From each rank's tensors, to each tensor's parts from all ranks."""
        others = [rank for rank in range(len(outgoing)) if rank != self.rank]
        received = self.start({x: outgoing[x] for x in others}, {x: incoming[x] for x in others})()
        received[self.rank] = outgoing[self.rank]
        return [[received[x][i] for x in sorted(received)] for i in range(len(self.shares))]

    def to_heads(self, shards: Sequence[Tensor]) -> tuple[Tensor, ...]:
        pairs = list(zip(shards, self.shares, strict=True))
        outgoing = [[_take(x, shares[r]) for x, shares in pairs] for r in range(len(self.tokens))]
        incoming = [
            [_expect(x, len(tokens), _count(shares[self.rank])) for x, shares in pairs]
            for tokens in self.tokens
        ]
        wholes = []
        for parts in self._swap(outgoing, incoming):
            batch, _, heads, dim = parts[0].shape
            wholes.append(parts[0].new_empty(batch, sum(map(len, self.tokens)), heads, dim))
            for tokens in reversed(self.tokens):
                _movable(wholes[-1]).index_copy_(1, tokens, _movable(parts.pop()))
        return tuple(wholes)

    def to_tokens(self, wholes: Sequence[Tensor]) -> tuple[Tensor, ...]:
        pairs, length = list(zip(wholes, self.shares, strict=True)), len(self.tokens[self.rank])
        incoming = [
            [_expect(x, length, _count(shares[rank])) for x, shares in pairs]
            for rank in range(len(self.tokens))
        ]
        parts = self._swap([[x.index_select(1, t) for x in wholes] for t in self.tokens], incoming)
        return tuple(_sum_shares(parts.pop(0), shares) for shares in self.shares)


_Move = Callable[[Sequence[Tensor]], tuple[Tensor, ...]]


class _Recorded(torch.autograd.Function):
    """A missing gradient arrives as zeros, so ranks send alike whichever results they used."""

    @staticmethod
    def forward(
        ctx: Context[_Move], there: _Move, back: _Move, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.kept = back
        return there(tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context[_Move], *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.kept(gradients)


_apply: Callable[..., tuple[Tensor, ...]] = _Recorded.apply


def to_heads(exchange: Exchange, *shards: Tensor) -> tuple[Tensor, ...]:
    return _apply(exchange.to_heads, exchange.to_tokens, *shards)


def to_tokens(exchange: Exchange, *wholes: Tensor) -> tuple[Tensor, ...]:
    return _apply(exchange.to_tokens, exchange.to_heads, *wholes)
