"""The scores of some queries and keys, with every rule of visibility and every modifier."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from . import dropout
from .functions import ModifiedScores, Run
from .problem import Problem, Tokens, data_of

Rounding = Callable[[Tensor], Tensor]


def unrounded(x: Tensor) -> Tensor:
    return x


class Tile:
    """By default the whole problem. Its scores are [sequences, heads, queries, keys].

    `heads` are whole groups, or lie within one. The indices count from each sequence's start.
    """

    def __init__(
        self,
        problem: Problem,
        sequences: Sequence[int] | None = None,
        heads: range | None = None,
        queries: Tensor | None = None,
        keys: Tensor | None = None,
    ) -> None:
        self.problem, q = problem, data_of(problem.q)
        self.sequences = range(len(problem.queries.lengths)) if sequences is None else sequences
        heads = heads or range(problem.heads)
        self.heads = slice(heads.start, heads.stop)
        self.kv_heads = slice(heads.start // problem.group, heads[-1] // problem.group + 1)
        chosen = torch.tensor(self.sequences, dtype=torch.long, device=q.device)
        self.queries = Tokens(problem.queries, chosen, queries)
        self.keys = Tokens(problem.keys, chosen, keys)
        self.scale = q.shape[-1] ** -0.5 if problem.scale is None else problem.scale
        self.q = self.queries.gather(problem.q, self.heads).detach()
        self.k = self.keys.gather(problem.k, self.kv_heads, problem.k_scale).detach()
        self.v = self.keys.gather(problem.v, self.kv_heads, problem.v_scale).detach()
        if problem.page_table is not None:  # rows that no query sees may hold NaN
            is_unseen = self.hidden.flatten(1, 2).all(1)[:, None, :, None]
            self.k, self.v = (x.masked_fill(is_unseen, 0) for x in (self.k, self.v))

    def _by_group(self, x: Tensor) -> Tensor:
        sequences, heads, queries, columns = x.shape
        kv_heads = self.k.shape[1]
        return x.reshape(sequences, kv_heads, heads // kv_heads * queries, columns)

    def matmul(self, by_head: Tensor, by_kv_head: Tensor) -> Tensor:
        """[sequences, heads, queries, n] @ [sequences, kv_heads, n, m]"""
        return (self._by_group(by_head) @ by_kv_head).view(*by_head.shape[:3], by_kv_head.shape[3])

    def sum_over_queries(self, per_score: Tensor, per_query: Tensor) -> Tensor:
        """[sequences, kv_heads, keys, dim], summed over a group's heads too."""
        return self._by_group(per_score).mT @ self._by_group(per_query)

    def select(self, tensor: Tensor, block: tuple[int, int] = (1, 1)) -> Tensor:
        """The tile's part of a tensor that is broadcast over the scores."""
        tensor = tensor.detach()[(None,) * (4 - tensor.dim())]
        tensor = tensor[:, self.heads] if tensor.shape[1] > 1 else tensor
        queries, keys = self.queries.index // block[0], self.keys.index // block[1]
        indices = {0: self.queries.sequences, 2: queries, 3: keys}
        for axis, index in sorted(indices.items(), key=lambda item: len(item[1])):  # least first
            if tensor.shape[axis] == 0 < axis:  # a padded batch has one token even then
                tensor = tensor.sum(axis, keepdim=True, dtype=tensor.dtype)
            elif tensor.shape[axis] > 1:
                tensor = tensor.index_select(axis, index)
        return tensor

    @cached_property
    def positions(self) -> Tensor:
        """Of each query among the keys: [sequences, 1, queries, 1]."""
        first = self.keys.lengths - self.queries.lengths
        if self.problem.query_position is not None:
            first = torch.full_like(first, self.problem.query_position)
        return (first + self.queries.index)[:, None, :, None]

    @cached_property
    def _arguments(self) -> list[Tensor]:
        """A function's batch, head, query and key, which broadcast to the scores."""
        problem, index = self.problem, self.queries.index
        is_placed = problem.has_cache or problem.query_position is not None
        heads = torch.arange(problem.heads, device=index.device)[self.heads, None, None]
        query = self.positions if is_placed else index[:, None]
        return [self.queries.sequences[:, None, None, None], heads, query, self.keys.index]

    def _modify(self, scores: Tensor, visible: Tensor) -> ModifiedScores:
        function, learned = self.problem.score_mod, self.problem.captured
        assert function is not None
        return ModifiedScores(function, scores, self._arguments, visible, learned)

    @cached_property
    def modified(self) -> ModifiedScores:
        """What the score function does in fp64."""
        return self._modify(self._capped(self.q, self.k, unrounded)[0], ~self.hidden)

    @cached_property
    def hidden(self) -> Tensor:
        """[sequences, heads or 1, queries, keys]"""
        visible = self._visible()
        if self.problem.score_mod is not None:
            scores = self._modify(self._capped(self.q, self.k, unrounded)[0], visible).scores
            visible = visible & (scores != -math.inf)
        return ~visible

    def _visible(self) -> Tensor:
        problem, p, j = self.problem, self.positions, self.keys.index
        visible = self.queries.used[:, None, :, None] & self.keys.used[:, None, None, :]
        left, right = problem.window or (None, None)
        if problem.causal:
            visible &= j <= p
        if left is not None:
            visible &= p - j <= left
        if right is not None:
            visible &= j - p <= right
        if problem.chunk is not None:
            visible &= j // problem.chunk == p // problem.chunk
        if problem.tree_mask is not None:
            visible &= self._allowed_by(problem.tree_mask)
        if problem.bias is not None:
            visible = visible & (self.select(problem.bias) != -math.inf)
        # Any byte but 0 is true.
        if problem.mask is not None:
            visible = visible & (self.select(problem.mask.view(torch.int8)) != 0)
        if problem.block_mask is not None:
            blocks, size = problem.block_mask
            size = (size, size) if isinstance(size, int) else size
            visible = visible & (self.select(blocks.view(torch.int8), size) != 0)
        if problem.mask_mod is not None:
            visible = visible & Run(torch.float64)(problem.mask_mod, *self._arguments)
        return visible

    def _allowed_by(self, tree: Tensor) -> Tensor:
        size, drafts = tree.shape[-1], self.queries.lengths[..., None]
        trees = tree.expand(len(self.problem.queries.lengths), size, size)
        draft = self.keys.index - (self.keys.lengths[..., None] - drafts)
        query = self.queries.index[:, None].clamp(max=size - 1)
        allowed = trees[self.queries.sequences[:, None, None], query, draft.clamp(0, size - 1)]
        return (allowed | (draft < 0) | (drafts > size))[:, None]

    @cached_property
    def kept(self) -> Tensor:
        """By dropout."""
        problem = self.problem
        streams = problem.seed, self.sequences, range(problem.heads)[self.heads]
        queries = dropout.words(*streams, dropout.OF_QUERIES, self.queries.index)
        keys = dropout.words(*streams, dropout.OF_KEYS, self.keys.index)
        return dropout.is_kept(queries[..., None], keys[..., None, :], problem.dropout)

    def drop(self, x: Tensor, rounded: Rounding = unrounded) -> Tensor:
        rate = self.problem.dropout
        return rounded((x * self.kept).mul_(1 / (1 - rate) if rate < 1 else 0)) if rate else x

    def _capped(self, q: Tensor, k: Tensor, rounded: Rounding) -> tuple[Tensor, Tensor | None]:
        problem, slope = self.problem, None
        scores = rounded(rounded(self.matmul(q, k.mT)).mul_(self.scale))
        if problem.softcap is not None:
            tanh = (scores.double() / problem.softcap).tanh_()
            scores, slope = (rounded(x.to(q.dtype)) for x in (tanh * problem.softcap, 1 - tanh**2))
        return scores, slope

    def scores(
        self, q: Tensor, k: Tensor, rounded: Rounding = unrounded
    ) -> tuple[Tensor, Tensor | None]:
        """The scores, with a last column for any sinks, and the derivative of any soft cap and
        score function."""
        problem, (scores, slope) = self.problem, self._capped(q, k, rounded)
        # These steps are never rounded: 16 bits would lose a score beside a large bias.
        if problem.score_mod is not None:
            modified = self._modify(scores, ~self.hidden)
            scores, slope = modified.scores, modified.slope * (1 if slope is None else slope)
        if problem.alibi is not None:
            slopes = self.select(problem.alibi[..., None, None]).to(q.dtype)
            scores -= slopes * (self.positions - self.keys.index).abs()
        if problem.bias is not None:
            scores += self.select(problem.bias)
        scores.masked_fill_(self.hidden, -math.inf)
        if problem.sinks is not None:
            sinks = self.select(problem.sinks[:, None, None]).to(q.dtype)
            sinks = sinks.where(self.queries.used[:, None, :, None], -math.inf)
            scores = torch.cat([scores, sinks], -1)
        return scores, slope

    def weights(self, scores: Tensor, lse: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Those of the keys and those of the sinks. Without an LSE the rows are whole."""
        weights = scores.softmax(-1) if lse is None else (scores - lse.to(scores.dtype)).exp_()
        keys = len(self.keys.index)
        return weights[..., :keys].masked_fill_(self.hidden, 0), weights[..., keys:].nan_to_num()
