"""Forward mode over a tile of whole rows: in fp64, and as plain attention."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from .passes import plain_results, squared
from .rule import Estimate, roundoff
from .tile import Rounding, Tile, unrounded


class Tangents:
    """`exact` has "tout" and "tlse", laid out like `Forward`'s out and lse.

    `given` may have "tq", "tk", "tv", "tbias" and "tsinks", each like the problem's tensor.
    """

    def __init__(self, tile: Tile, given: Mapping[str, Tensor]) -> None:
        self.tile = tile
        self.tq, self.tk, self.tv = (
            tokens.gather(given[name], heads) if name in given else torch.zeros_like(x)
            for name, x, tokens, heads in (
                ("tq", tile.q, tile.queries, tile.heads),
                ("tk", tile.k, tile.keys, tile.kv_heads),
                ("tv", tile.v, tile.keys, tile.kv_heads),
            )
        )
        zero = tile.q.new_zeros(())
        self.tbias = tile.select(given["tbias"]).double() if "tbias" in given else zero
        self.tsinks = zero
        if "tsinks" in given:
            self.tsinks = tile.select(given["tsinks"][:, None, None]).double()
        self.weights, self.of_sinks, self.tscores = self._terms(torch.float64, unrounded)
        exact = self._results(self.weights, self.of_sinks, self.tscores, unrounded)
        self.exact = dict(zip(("tout", "tlse"), exact, strict=True))

    def _terms(self, dtype: torch.dtype, rounded: Rounding) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, those of the sinks times their tangents, and the scores' tangents."""
        tile = self.tile
        q, k, tq, tk = (x.to(dtype) for x in (tile.q, tile.k, self.tq, self.tk))
        scores, slope = tile.scores(q, k, rounded)
        weights, of_sinks = map(rounded, tile.weights(scores))
        dots = rounded(rounded(tile.matmul(tq, k.mT)) + rounded(tile.matmul(q, tk.mT)))
        tscores = rounded(dots * tile.scale)
        tscores = (tscores if slope is None else rounded(tscores * slope)) + self.tbias.to(dtype)
        of_sinks = of_sinks.sum(-1, keepdim=True) * self.tsinks.to(dtype)
        return weights, of_sinks, tscores.masked_fill_(tile.hidden, 0)

    def _results(
        self, weights: Tensor, of_sinks: Tensor, tscores: Tensor, rounded: Rounding
    ) -> list[Tensor]:
        tile = self.tile
        v, tv = (x.to(weights.dtype) for x in (tile.v, self.tv))
        tlse = (weights * tscores).sum(-1, keepdim=True) + of_sinks
        tweights = tile.drop(rounded(weights * (tscores - tlse)), rounded)
        terms = tile.matmul(tweights, v), tile.matmul(tile.drop(weights, rounded), tv)
        return [rounded(rounded(terms[0]) + rounded(terms[1])), tlse]

    def plain(self, rounded: Rounding) -> list[Tensor]:
        """What forward mode makes of plain attention."""
        return self._results(*self._terms(torch.float32, rounded), rounded)

    def _squares(self) -> list[Tensor]:
        """A weight's tangent counts with the sizes of its score's and of the LSE's, since either
        may be rounded before they cancel."""
        tile, tlse = self.tile, self.exact["tlse"]
        kept = tile.drop(self.weights)
        tweights = squared(tile, kept * (self.tscores**2 + tlse**2).sqrt())
        tout = tile.matmul(tweights, tile.v**2) + tile.matmul(squared(tile, kept), self.tv**2)
        tout += (tlse * tile.matmul(kept, tile.v)) ** 2
        of_keys = squared(tile, self.weights * self.tscores).sum(-1, keepdim=True)
        return [tout, of_keys + self.of_sinks**2]

    def _slack(self) -> list[Tensor]:
        """What is lost in subtracting tlse * out in fp32, and in tlse's own sum."""
        tile, sizes = self.tile, self.tscores.abs()
        of_lse = (self.weights * sizes).sum(-1, keepdim=True) + self.of_sinks.abs()
        of_out = tile.matmul(tile.drop(self.weights) * (sizes + of_lse), tile.v.abs())
        return [x * (4 * roundoff(torch.float32)) for x in (of_out, of_lse)]

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        exact = list(self.exact.values())
        plain = plain_results(self.tile, exact, self.plain)
        estimates = map(Estimate, exact, plain, self._squares(), self._slack())
        return dict(zip(self.exact, estimates, strict=True))
