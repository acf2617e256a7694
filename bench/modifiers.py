"""A case's masks, slopes and dropout as tensors, and all that it does to its scores, in fp64."""

import math
from collections.abc import Callable
from functools import lru_cache, reduce

import torch
from torch import Tensor

from . import dropout
from .cases import Case
from .inputs import Inputs

Rule = Callable[[Tensor, Tensor], Tensor]  # from the indices of queries and of keys
Rows = list[int] | slice

EVERY = slice(None)


@lru_cache(maxsize=1)
def _random_half(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], true for exactly half of each row."""
    generator = torch.Generator(device).manual_seed(0)
    return torch.rand(queries, keys, generator=generator, device=device).argsort() < keys // 2


def _both(first: Rule, second: Rule) -> Rule:
    return lambda query, key: first(query, key) & second(query, key)


def visibility(case: Case, device: torch.device) -> Rule:
    """Whether a query sees a key. FlexAttention compiles this, so it has no needless step."""
    rules: list[Rule] = []
    shift, window = case.keys - case.queries, case.window
    if case.causal:
        rules.append(lambda query, key: key <= query + shift)
    if window:
        rules.append(lambda query, key: key > query + (shift - window))
    if case.documents:
        offsets = torch.tensor(case.offsets, dtype=torch.int32, device=device)
        first, end = (x.repeat_interleave(offsets.diff()) for x in (offsets[:-1], offsets[1:]))
        rules.append(lambda query, key: key >= first[query])
        if not case.causal:
            rules.append(lambda query, key: key < end[query])
    if case.scattered:
        half = _random_half(case.queries, case.keys, device)
        rules.append(lambda query, key: half[query, key])
    return reduce(_both, rules) if rules else lambda query, key: (query >= 0) & (key >= 0)


def indices(case: Case, device: torch.device) -> tuple[Tensor, Tensor]:
    """Those of all queries, as a column, and of all keys."""
    query, key = (torch.arange(length, device=device) for length in (case.queries, case.keys))
    return query[:, None], key


def boolean_mask(case: Case, device: torch.device) -> Tensor:
    """[queries, keys], true where the query sees the key."""
    return visibility(case, device)(*indices(case, device))


def additive_mask(case: Case, q: Tensor) -> Tensor:
    """[queries, keys] in q's dtype: 0 where the query sees the key, and otherwise -infinity."""
    hidden = q.new_full((case.queries, case.keys), -math.inf)
    return hidden.masked_fill_(boolean_mask(case, q.device), 0)


def slopes(case: Case, device: torch.device) -> Tensor:
    """ALiBi's usual ones, [heads] in fp32: a geometric series that ends at 1/256."""
    return torch.exp2(torch.arange(1, case.heads + 1, device=device) * (-8 / case.heads))


def distances(case: Case, query: Tensor, key: Tensor) -> Tensor:
    return (query + (case.keys - case.queries) - key).abs()


class Modifiers:
    """Those of some heads of one sequence. Scores are [heads, chosen queries, chosen keys]."""

    def __init__(self, case: Case, inputs: Inputs, batch: int, heads: slice) -> None:
        device = inputs.q.device
        self.case, self.is_visible = case, visibility(case, device)
        self.query, self.key = indices(case, device)
        self.slopes = slopes(case, device)[heads, None, None].double()
        self.bias = None if inputs.bias is None else inputs.bias.detach()[0, heads]
        # [heads, 1, 1]. A sink of -infinity is the same as none.
        self.sinks = torch.full_like(self.slopes, -math.inf)
        if inputs.sinks is not None:
            self.sinks = inputs.sinks.detach()[heads, None, None].double()
        if case.dropout:
            numbers = range(case.heads)[heads]
            self.query_words = dropout.words(batch, numbers, dropout.OF_QUERIES, self.query)
            self.key_words = dropout.words(batch, numbers, dropout.OF_KEYS, self.key[None])

    def scores(self, dots: Tensor, queries: Rows, keys: Rows) -> Tensor:
        """From the scaled products of those queries and keys."""
        case, query, key = self.case, self.query[queries], self.key[keys]
        if case.softcap:
            dots = case.softcap * torch.tanh(dots / case.softcap)
        if case.alibi:
            dots = dots - self.slopes * distances(case, query, key)
        if self.bias is not None:
            dots = dots + self.bias[:, queries][:, :, keys]
        return dots.masked_fill(~self.is_visible(query, key), -math.inf)

    def through_cap(self, dscores: Tensor, dots: Tensor) -> Tensor:
        """The gradient of the scaled products, from that of the scores."""
        cap = self.case.softcap
        return dscores * (1 - torch.tanh(dots / cap).square()) if cap else dscores

    def lse(self, scores: Tensor) -> Tensor:
        """[heads, chosen queries, 1], from scores that include all their visible keys."""
        return torch.logaddexp(scores.logsumexp(-1, keepdim=True), self.sinks)

    def dropped(self, weights: Tensor, queries: Rows, keys: Rows) -> Tensor:
        rate = self.case.dropout
        if not rate:
            return weights
        kept = dropout.is_kept(self.query_words[:, queries], self.key_words[:, :, keys], rate)
        return weights * kept / (1 - rate)
