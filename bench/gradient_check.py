"""The check of the gradients against fp64 on sampled rows."""

import math
import random
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from .cases import Case
from .check import fp32_bound, sample_rows, share_of_bound
from .inputs import DTYPES, Inputs
from .modifiers import EVERY, Modifiers, Rows

QUERIES_AT_ONCE = 512


class Place(NamedTuple):
    batch: int
    heads: slice
    kv_heads: slice

    def select(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Its part of q, k, v and dout, or of dq, dk and dv, as [heads, seq, dim]."""
        heads = (self.heads, self.kv_heads, self.kv_heads, self.heads)
        parts = (x.detach()[self.batch, :, part] for x, part in zip(tensors, heads, strict=False))
        return [x.transpose(0, 1) for x in parts]


class Weights(NamedTuple):
    """Each is [heads, chosen queries, chosen keys]."""

    p: Tensor
    kept: Tensor  # P after dropout
    dscores: Tensor
    ddots: Tensor  # the gradient before the soft cap


class Group:
    """One KV head and the query heads that read it, in fp64."""

    def __init__(self, case: Case, inputs: Inputs, dout: Tensor, place: Place) -> None:
        # q and dout are [heads, queries, dim]; k and v are [1, keys, dim].
        self.q, self.k, self.v, self.dout = (x.double() for x in place.select([*inputs.qkv, dout]))
        self.modifiers = Modifiers(case, inputs, place.batch, place.heads)
        self.scale = case.dim**-0.5

        # One key's gradient needs the LSE and delta of every query, so this is a whole forward.
        lse, out = [], []
        for start in range(0, case.queries, QUERIES_AT_ONCE):
            stop = min(start + QUERIES_AT_ONCE, case.queries)
            queries = slice(start, stop)
            keys = slice(case.visible_keys(start).start, case.visible_keys(stop - 1).stop)
            scores = self.modifiers.scores(self._dots(queries, keys), queries, keys)
            lse.append(self.modifiers.lse(scores))
            kept = self.modifiers.dropped(scores.sub_(lse[-1]).exp_(), queries, keys)
            out.append(kept @ self.v[:, keys])
        self.lse, self.out = torch.cat(lse, 1), torch.cat(out, 1)
        self.delta = (self.out * self.dout).sum(-1, keepdim=True)

    def _dots(self, queries: Rows, keys: Rows) -> Tensor:
        dots: Tensor = self.q[:, queries] * self.scale @ self.k[:, keys].mT
        return dots

    def weights(self, queries: Rows, keys: Rows, dtype: torch.dtype) -> Weights:
        """With each step rounded to dtype."""
        modifiers, dots = self.modifiers, self._dots(queries, keys)
        scores = modifiers.scores(dots, queries, keys).to(dtype)
        p = (scores - self.lse[:, queries]).exp().to(dtype).double()
        dp = modifiers.dropped(self.dout[:, queries] @ self.v[:, keys].mT, queries, keys).to(dtype)
        dscores = (p * (dp - self.delta[:, queries])).to(dtype).double()
        kept = modifiers.dropped(p, queries, keys).to(dtype).double()
        return Weights(p, kept, dscores, modifiers.through_cap(dscores, dots).to(dtype).double())

    def gradients(self, queries: Rows, keys: Rows, dtype: torch.dtype) -> list[Tensor]:
        """dQ of these queries, and dK and dV of these keys, each as [heads, rows, dim]."""
        dq = self.scale * self.weights(queries, EVERY, dtype).ddots @ self.k
        columns = self.weights(EVERY, keys, dtype)
        dk = self.scale * (columns.ddots.mT @ self.q).sum(0, keepdim=True)
        dv = (columns.kept.mT @ self.dout).sum(0, keepdim=True)
        return [x.to(dtype).double() for x in (dq, dk, dv)]

    def sizes(self, queries: Rows, keys: Rows) -> list[Tensor]:
        """What those rows' elements come to on normal inputs: the L2 norm of their weights.

        A row's own size will not do, since terms cancel: the first causal query's dQ is 0.
        """
        of_queries = self.weights(queries, EVERY, torch.float64).p.square().sum(2).sqrt()
        of_keys = self.weights(EVERY, keys, torch.float64).p.square().sum((0, 1)).sqrt()[None]
        return [x[..., None] for x in (of_queries, of_keys, of_keys)]

    def sink_terms(self) -> Tensor:
        """[heads, queries * dim]: what this sequence adds to the gradient of each sink."""
        return (-(self.modifiers.sinks - self.lse).exp() * self.out * self.dout).flatten(1)


class Expected(NamedTuple):
    """Rows of one gradient."""

    exact: Tensor
    plain: Tensor  # from standard attention, rounded after each of its steps
    size: Tensor

    def error(self, case: Case, got: Tensor) -> float:
        if case.dtype == "fp32":
            return float((got - self.exact).norm() / self.exact.norm()) / (5 * fp32_bound(case))
        return share_of_bound(case, got, *self, times_plain=3)


def _joined(by_group: Iterable[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*by_group, strict=True)]


class GradientReference:
    """fp64 gradients for the first, the last and some random rows of three KV heads' groups.

    The gradients of a bias and of sinks are sums over the batch, so with those the groups are taken
    from every sequence.
    """

    def __init__(self, case: Case, inputs: Inputs, dout: Tensor) -> None:
        pick = random.Random(0).randrange
        self.case, self.shapes = case, [x.shape for x in inputs.given]
        self.rows = sample_rows(case, case.queries, pick), sample_rows(case, case.keys, pick)
        chosen = {(0, 0), (case.batch - 1, case.kv_heads - 1)}
        chosen.add((pick(case.batch), pick(case.kv_heads)))
        if case.bias or case.sinks:
            chosen = set(product(range(case.batch), {head for _, head in chosen}))
        width = case.heads // case.kv_heads
        self.places = [
            Place(batch, slice(head * width, (head + 1) * width), slice(head, head + 1))
            for batch, head in sorted(chosen)
        ]
        self.heads = sorted({x for place in self.places for x in range(case.heads)[place.heads]})

        groups = [Group(case, inputs, dout, place) for place in self.places]
        exact = _joined(group.gradients(*self.rows, torch.float64) for group in groups)
        plain = _joined(group.gradients(*self.rows, dout.dtype) for group in groups)
        sizes = _joined(group.sizes(*self.rows) for group in groups)
        self.dqkv = [Expected(*parts) for parts in zip(exact, plain, sizes, strict=True)]
        if case.bias:
            self.dbias = self._bias_rows(groups, dout.dtype)
        if case.sinks:
            terms = [group.sink_terms() for group in groups]
            self.dsinks = self._over_batch(x.sum(1) for x in terms)
            self.dsinks_size = self._over_batch(x.square().sum(1) for x in terms).sqrt()

    def _over_batch(self, by_group: Iterable[Tensor]) -> Tensor:
        """Sums the groups' [heads, ...] into [sampled heads, ...]."""
        return torch.stack(torch.cat(list(by_group)).chunk(self.case.batch)).sum(0)

    def _bias_rows(self, groups: Sequence[Group], dtype: torch.dtype) -> Expected:
        exact, plain = (
            [group.weights(self.rows[0], EVERY, steps) for group in groups]
            for steps in (torch.float64, dtype)
        )
        return Expected(
            self._over_batch(x.dscores for x in exact),
            self._over_batch(x.dscores for x in plain).to(dtype).double(),
            self._over_batch(x.p.square().sum(2, keepdim=True) for x in exact).sqrt(),
        )

    def _sample(self, place: Place, dqkv: Sequence[Tensor]) -> list[Tensor]:
        queries, keys = self.rows
        dq, dk, dv = place.select(dqkv)
        return [x.double() for x in (dq[:, queries], dk[:, keys], dv[:, keys])]

    def _sinks_error(self, got: Tensor) -> float:
        """A few numbers are too few to measure standard attention's error on.

        So in a 16-bit type each term of the sum may be off by four roundings, at random, and the
        sum by one more.
        """
        share = 5 * fp32_bound(self.case)
        rounding = torch.finfo(DTYPES[self.case.dtype]).eps / 2
        allowed = max(share, 4 * rounding) * self.dsinks_size + rounding * self.dsinks.abs()
        return float(((got - self.dsinks).abs() / allowed).max())

    def error(self, gradients: Sequence[Tensor]) -> float:
        """The worst error of any gradient, as a share of what is allowed.

        fp32 is allowed five times the forward's relative L2 error. A 16-bit type is allowed three
        times the largest error of standard attention in that type, plus one rounding.
        """
        case = self.case
        if [x.shape for x in gradients] != self.shapes:
            return math.inf
        if not all(x.isfinite().all() for x in gradients):
            return math.inf
        samples = _joined(self._sample(place, gradients[:3]) for place in self.places)
        errors = [rows.error(case, got) for rows, got in zip(self.dqkv, samples, strict=True)]
        if case.bias:
            dbias = gradients[3][0, self.heads][:, self.rows[0]]
            errors.append(self.dbias.error(case, dbias.double()))
        if case.sinks:
            errors.append(self._sinks_error(gradients[-1][self.heads].double()))
        return float(torch.tensor(errors).max())  # unlike Python's max, it keeps a NaN
