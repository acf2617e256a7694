"""The check of dQ, dK and dV against fp64 on sampled rows."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .cases import Case
from .check import Inputs, fp32_bound, key_bounds, sample_rows, share_of_bound

QUERIES_AT_ONCE = 512
EVERY = slice(None)

Rows = list[int] | slice


class Group:
    """One KV head and the query heads that read it, in fp64."""

    def __init__(
        self, tensors: Sequence[Tensor], bounds: tuple[Tensor, Tensor], case: Case
    ) -> None:
        # q and dout are [heads, queries, dim]; k and v are [1, keys, dim].
        self.q, self.k, self.v, self.dout = (x.transpose(0, 1).double() for x in tensors)
        self.first, self.end = bounds
        self.keys = torch.arange(case.keys, device=self.k.device, dtype=torch.int32)
        self.scale = case.dim**-0.5

        # One key's gradient needs these two of every query, so this is a whole forward pass.
        lse, delta = [], []
        for start in range(0, case.queries, QUERIES_AT_ONCE):
            stop = min(start + QUERIES_AT_ONCE, case.queries)
            queries = slice(start, stop)
            keys = slice(case.visible_keys(start).start, case.visible_keys(stop - 1).stop)
            scores = self._scores(queries, keys)
            largest = scores.amax(-1, keepdim=True)
            total = scores.sub_(largest).exp_().sum(-1, keepdim=True)
            out = scores @ self.v[:, keys] / total
            lse.append(largest + total.log())
            delta.append((out * self.dout[:, queries]).sum(-1, keepdim=True))
        self.lse, self.delta = torch.cat(lse, 1), torch.cat(delta, 1)

    def _scores(self, queries: Rows, keys: Rows) -> Tensor:
        key = self.keys[keys]
        hidden = (key < self.first[queries, None]) | (key >= self.end[queries, None])
        scores: Tensor = self.q[:, queries] * self.scale @ self.k[:, keys].mT
        return scores.masked_fill_(hidden, -math.inf)

    def _weights(self, queries: Rows, keys: Rows, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Part of P and of dS, as [heads, queries, keys], with each step rounded to dtype."""
        scores = self._scores(queries, keys).to(dtype)
        p = (scores - self.lse[:, queries]).exp().to(dtype).double()
        dp = (self.dout[:, queries] @ self.v[:, keys].mT).to(dtype)
        return p, (p * (dp - self.delta[:, queries])).to(dtype).double()

    def gradients(self, queries: Rows, keys: Rows, dtype: torch.dtype) -> list[Tensor]:
        """dQ of these queries, and dK and dV of these keys, each as [heads, rows, dim]."""
        _, ds = self._weights(queries, EVERY, dtype)
        dq = self.scale * ds @ self.k
        p, ds = self._weights(EVERY, keys, dtype)
        dk = self.scale * (ds.mT @ self.q).sum(0, keepdim=True)
        dv = (p.mT @ self.dout).sum(0, keepdim=True)
        return [x.to(dtype).double() for x in (dq, dk, dv)]

    def sizes(self, queries: Rows, keys: Rows) -> list[Tensor]:
        """What those rows' elements come to on normal inputs: the L2 norm of their weights.

        A row's own size will not do, since terms cancel: the first causal query's dQ is 0.
        """
        of_queries = self._weights(queries, EVERY, torch.float64)[0].square().sum(2).sqrt()
        of_keys = self._weights(EVERY, keys, torch.float64)[0].square().sum((0, 1)).sqrt()[None]
        return [x[..., None] for x in (of_queries, of_keys, of_keys)]


class Place(NamedTuple):
    batch: int
    heads: slice
    kv_heads: slice


def _joined(by_group: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*by_group, strict=True)]


class GradientReference:
    """fp64 gradients for the first, the last and some random rows of three KV heads' groups."""

    def __init__(self, case: Case, inputs: Inputs, dout: Tensor) -> None:
        pick = random.Random(0).randrange
        self.case, self.shapes = case, [x.shape for x in inputs]
        self.rows = sample_rows(case, case.queries, pick), sample_rows(case, case.keys, pick)
        chosen = {(0, 0), (case.batch - 1, case.kv_heads - 1)}
        chosen.add((pick(case.batch), pick(case.kv_heads)))
        width = case.heads // case.kv_heads
        self.places = [
            Place(batch, slice(head * width, (head + 1) * width), slice(head, head + 1))
            for batch, head in sorted(chosen)
        ]

        bounds = key_bounds(case, list(range(case.queries)), dout.device)
        groups = [
            Group(self._select(place, [*inputs, dout]), bounds, case) for place in self.places
        ]
        self.exact = _joined([group.gradients(*self.rows, torch.float64) for group in groups])
        self.plain = _joined([group.gradients(*self.rows, dout.dtype) for group in groups])
        self.sizes = _joined([group.sizes(*self.rows) for group in groups])

    @staticmethod
    def _select(place: Place, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A group's part of q, k, v and dout, or of the three gradients, as [seq, heads, dim]."""
        heads = (place.heads, place.kv_heads, place.kv_heads, place.heads)
        return [x.detach()[place.batch, :, part] for x, part in zip(tensors, heads, strict=False)]

    def _sample(self, place: Place, gradients: Sequence[Tensor]) -> list[Tensor]:
        queries, keys = self.rows
        dq, dk, dv = self._select(place, gradients)
        return [x.transpose(0, 1).double() for x in (dq[queries], dk[keys], dv[keys])]

    def error(self, gradients: Sequence[Tensor]) -> float:
        """The worst error of dQ, dK and dV, as a share of what is allowed.

        fp32 is allowed five times the forward's relative L2 error. A 16-bit type is allowed three
        times the largest error of standard attention in that type, plus one rounding.
        """
        if [x.shape for x in gradients] != self.shapes:
            return math.inf
        if not all(x.isfinite().all() for x in gradients):
            return math.inf
        samples = _joined([self._sample(place, gradients) for place in self.places])
        errors = [
            float((got - exact).norm() / exact.norm()) / (5 * fp32_bound(self.case))
            if self.case.dtype == "fp32"
            else share_of_bound(self.case, got, exact, plain, size, times_plain=3)
            for got, exact, plain, size in zip(
                samples, self.exact, self.plain, self.sizes, strict=True
            )
        ]
        return float(torch.tensor(errors).max())  # unlike Python's max, it keeps a NaN
