"""A shard's partial results, which are merged by their LSEs in fp32."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

import cattn

_MOST_SHARDS = 4
"""Parts wait until they are as large as so many shards. Each merge reads and writes the running
result once more, so merging eight parts this way moves 60% of the bytes of merging each at once."""


class _Part(NamedTuple):
    queries: slice
    out: Tensor  # [batch, queries, heads, value_dim]
    lse: Tensor  # [batch, heads, queries]

    def cut(self, begin: int, end: int) -> tuple[Tensor, Tensor]:
        rows = slice(begin - self.queries.start, end - self.queries.start)
        return self.out[:, rows], self.lse[..., rows]


class Parts:
    def __init__(self, queries: int) -> None:
        self._queries = queries
        self._running: list[_Part] = []  # they hold each query once, and take in the others
        self._waiting: list[_Part] = []

    def add(self, queries: slice, is_own: bool, out: Tensor, lse: Tensor) -> None:
        (self._running if is_own else self._waiting).append(_Part(queries, out, lse))

    def make_room(self, queries: slice) -> None:
        """For a part of those queries. The own parts come first, and always have room."""
        held = [queries, *(part.queries for part in (*self._running, *self._waiting))]
        if sum(x.stop - x.start for x in held) > _MOST_SHARDS * self._queries:
            self._merge(None)
            self._waiting.clear()

    def finish(self, out: Tensor, lse: Tensor) -> None:
        """Overwrites those with the result, which is rounded only now."""
        self._merge(_Part(slice(0, self._queries), out, lse))

    def _merge(self, result: _Part | None) -> None:
        """One merge for each run of queries that have the same parts."""
        parts = [*self._running, *self._waiting]
        edges = {edge for part in parts for edge in (part.queries.start, part.queries.stop)}
        for begin, end in pairwise(sorted(edges)):
            cuts = [x.cut(begin, end) for x in parts if x.queries.start <= begin < x.queries.stop]
            if result is not None or len(cuts) > 1:
                into = cuts[0] if result is None else result.cut(begin, end)
                cattn.merge([out for out, _ in cuts], [lse for _, lse in cuts], into=into)
