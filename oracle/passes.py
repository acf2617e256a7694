"""Both passes over a tile: in fp64, and as plain attention, which rounds after each step."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from .rule import Estimate, needs_plain, roundoff
from .tile import Rounding, Tile, unrounded


def plain_results(
    tile: Tile, exact: Sequence[Tensor], compute: Callable[[Rounding], Sequence[Tensor]]
) -> Sequence[Tensor]:
    """As PyTorch does, each step sums in fp32 and then rounds. If that overflows, it does not."""
    dtype = tile.problem.dtype
    if not needs_plain(tile.problem):
        return exact
    in_fp32 = cache(lambda: compute(unrounded))
    return [
        (x if x.isfinite().all() else in_fp32()[i].to(dtype)).double()
        for i, x in enumerate(compute(lambda x: x.to(dtype).float()))
    ]


def squared(tile: Tile, factors: Tensor) -> Tensor:
    """Of factors that a kernel rounds. Below the normal range an error shrinks no further, and
    near fp32's own limit it is the whole number."""
    least = max(torch.finfo(tile.problem.dtype).smallest_normal, 2.0**-100)
    return factors.square().clamp_(min=least**2).masked_fill_(tile.hidden, 0)


class Forward:
    """`out` is [sequences, heads, queries, value_dim]. `lse` and `row_max` have one column."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        scores, _ = tile.scores(tile.q, tile.k)
        self.lse = scores.logsumexp(-1, keepdim=True)
        self.row_max = scores[..., : len(tile.keys.index)].amax(-1, keepdim=True)
        self.weights, _ = tile.weights(scores)
        self.out = tile.matmul(tile.drop(self.weights), tile.v)

    def plain(self, rounded: Rounding) -> list[Tensor]:
        tile = self.tile
        q, k, v = (x.float() for x in (tile.q, tile.k, tile.v))
        if tile.problem.fp8_queries:
            q, k, v = (x.bfloat16().float() for x in (q, k, v))
        weights, _ = tile.weights(tile.scores(q, k, rounded)[0])
        return [rounded(tile.matmul(tile.drop(rounded(weights), rounded), v))]

    @cached_property
    def estimate(self) -> Estimate:
        tile, zeros = self.tile, torch.zeros_like(self.out)
        squares = zeros
        if tile.problem.dtype != torch.float32:
            squares = tile.matmul(squared(tile, tile.drop(self.weights)), tile.v**2)
        (plain,) = plain_results(tile, [self.out], self.plain)
        return Estimate(self.out, plain, squares, zeros)

    @cached_property
    def magnitude(self) -> Tensor:
        tile = self.tile
        sums = tile.matmul(tile.q.abs(), tile.k.abs().mT).masked_fill_(tile.hidden, 0)
        return sums.amax(-1, keepdim=True) * abs(tile.scale)


class Backward:
    """The gradients that follow from an output and an LSE, by name, in the tile's layout.

    All four tensors are [sequences, heads, queries, ...] in fp64. Unless `whole_rows`, the first
    two are those of longer rows than the tile's. `extra` names some of `Problem.learned`.
    """

    def __init__(
        self,
        tile: Tile,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor,
        extra: Sequence[str] = (),
        whole_rows: bool = True,
    ) -> None:
        self.tile, self.extra, self.whole_rows = tile, extra, whole_rows
        self.out, self.lse, self.dout, self.dlse = out, lse, dout, dlse
        self.delta = (dout * out).sum(-1, keepdim=True)
        scores, slope = tile.scores(tile.q, tile.k)
        self.weights, self.of_sinks = tile.weights(scores, lse)
        self.dweights = tile.drop(tile.matmul(dout, tile.v.mT))
        dscores = (self.dweights + (dlse - self.delta)).mul_(self.weights)
        ddots = (dscores if slope is None else dscores * slope) * tile.scale
        exact = self._products(tile.drop(self.weights), ddots, tile.q, tile.k, dout)
        exact += self.extra_sums(dscores, self.of_sinks * (dlse - self.delta))
        self.exact = dict(zip(["dq", "dk", "dv", *extra], exact, strict=True))

    def _products(
        self, weights: Tensor, ddots: Tensor, q: Tensor, k: Tensor, dout: Tensor
    ) -> list[Tensor]:
        tile = self.tile
        dk, dv = tile.sum_over_queries(ddots, q), tile.sum_over_queries(weights, dout)
        return [tile.matmul(ddots, k), dk, dv]

    def extra_sums(
        self, per_score: Tensor, per_query: Tensor, size: Callable[[Tensor], Tensor] = unrounded
    ) -> list[Tensor]:
        """Sums over the axes along which the bias, and the sinks, are broadcast. For a captured
        tensor, each pair counts with the `size` of its derivative."""
        sums, bias = [], self.tile.problem.bias
        if bias is not None and "dbias" in self.extra:
            axes = [axis for axis in range(-4, 0) if axis < -bias.dim() or bias.shape[axis] == 1]
            sums.append(per_score.sum(axes, keepdim=True) if axes else per_score)
        if "dsinks" in self.extra:
            sums.append(per_query.sum((0, 2, 3)))
        for name, x in self.tile.problem.learned.items():
            if name.startswith("dcaptured") and name in self.extra:
                sums.append(self.tile.modified.sum_into(x, per_score, size))
        return sums

    def plain(self, rounded: Rounding) -> list[Tensor]:
        """What autograd makes of plain attention. Only a whole row has sums of its own."""
        tile = self.tile
        q, k, v, dout, dlse, delta = (
            x.float() for x in (tile.q, tile.k, tile.v, self.dout, self.dlse, self.delta)
        )
        scores, slope = tile.scores(q, k, rounded)
        lse = None if self.whole_rows else self.lse
        weights, of_sinks = map(rounded, tile.weights(scores, lse))
        dweights = tile.drop(rounded(tile.matmul(dout, v.mT)), rounded)
        if self.whole_rows:
            delta = (weights * dweights).sum(-1, keepdim=True)
        dscores = rounded(weights * (dweights - delta + dlse))
        ddots = rounded((dscores if slope is None else rounded(dscores * slope)) * tile.scale)
        dqkv = self._products(tile.drop(weights, rounded), ddots, q, k, dout)
        sums = self.extra_sums(dscores, rounded(of_sinks * (dlse - delta)))
        dtypes = (tile.problem.learned[name].dtype for name in self.extra)
        return [*map(rounded, dqkv), *map(Tensor.to, sums, dtypes)]

    def _times_steep_slopes(self, sizes: Tensor, power: int) -> Tensor:
        """A score function that is steeper than 1 enlarges the terms of dq and dk."""
        if self.tile.problem.score_mod is None:
            return sizes
        return sizes * self.tile.modified.slope.abs().clamp(min=1) ** power

    def _squares(self) -> list[Tensor]:
        """A term of dS counts with the sizes of dP and of delta, since either may be rounded before
        they cancel. It counts without the soft cap's slope, whose error does not shrink with it."""
        tile = self.tile
        of_delta = (self.dout * self.out).square().sum(-1, keepdim=True)
        of_delta += self.delta**2 + self.dlse**2
        dscores = squared(tile, self.dweights.square().add_(of_delta).sqrt_().mul_(self.weights))
        weights = squared(tile, tile.drop(self.weights))
        q, k = ((x * tile.scale) ** 2 for x in (tile.q, tile.k))
        sums = self.extra_sums(dscores, self.of_sinks**2 * of_delta, torch.square)
        dscores = self._times_steep_slopes(dscores, 2)
        return self._products(weights, dscores, q, k, self.dout**2) + sums

    def _slack(self) -> list[Tensor]:
        """What is lost in subtracting dout . out from dout . v in fp32."""
        tile, dout = self.tile, self.dout.abs() * (4 * roundoff(torch.float32))
        sizes = tile.drop(tile.matmul(dout, tile.v.abs().mT)).mul_(self.weights)
        q, k = ((x * tile.scale).abs() for x in (tile.q, tile.k))
        of_sinks = self.of_sinks * (dout * self.out.abs()).sum(-1, keepdim=True)
        sums = self.extra_sums(sizes, of_sinks, torch.abs)
        dv, sizes = torch.zeros_like(tile.v), self._times_steep_slopes(sizes, 1)
        return [tile.matmul(sizes, k), tile.sum_over_queries(sizes, q), dv, *sums]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        exact = list(self.exact.values())
        plain, slack = plain_results(self.tile, exact, self.plain), self._slack()
        is_fp32 = self.tile.problem.dtype == torch.float32  # whose rule needs no sizes
        squares = [torch.zeros_like(x) for x in exact] if is_fp32 else self._squares()
        return dict(zip(self.exact, map(Estimate, exact, plain, squares, slack), strict=True))
