"""Every rank of a ring in one process, each running cattn.distributed's own pass.

Nothing travels: a rank finds what the others would send already in the device's memory.
"""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

import cattn
from cattn.distributed._links import Finish, Incoming, Outgoing
from cattn.distributed._partition import Partition
from cattn.distributed._ring_passes import Ring, Rows, backward, forward
from cattn.distributed._schedule import plan_steps

from ..call import Call, per_race
from ..inputs import Inputs
from ..problem import Problem
from ..reference import judge
from . import RANKS
from .attention import posed

CAUSAL = (None, 0)


class Ranks:
    """A causal pass, which is the backward if there is a dout."""

    def __init__(self, inputs: Inputs) -> None:
        device, dout = inputs.q.device, inputs.dout
        partition = Partition((0, len(inputs.q)), RANKS, "zigzag")
        self._steps = [plan_steps(partition, rank, CAUSAL, device) for rank in range(RANKS)]
        self._tokens = [
            torch.cat([torch.arange(piece.begin, piece.end, device=device) for piece in pieces[0]])
            for pieces in partition.pieces
        ]
        self._shards = [
            [x[None, tokens] for x in (inputs.q, inputs.k, inputs.v)] for tokens in self._tokens
        ]
        self._rows: list[Rows] = []
        self._mail: dict[tuple[int, int, int], list[Tensor]] = {}  # by transfer, sender, receiver

        # What a rank sends is right once all that it depends on has come: keys, then gradients.
        self._run_all()
        if dout is not None:
            self._rows = [
                Rows(shards[0], out, lse, dout[None, tokens], None)
                for shards, tokens, (out, lse) in zip(
                    self._shards, self._tokens, self._run_all(), strict=True
                )
            ]
            self._mail.clear()
            self._run_all()
            self._run_all()
        self.results = self._run_all()

    def _run_all(self) -> list[Sequence[Tensor]]:
        return [self.run(rank, posting=True) for rank in range(RANKS)]

    def run(self, rank: int, posting: bool = False) -> Sequence[Tensor]:
        """Its (out, lse) or (dq, dk, dv)."""
        (q, k, v), transfers = self._shards[rank], count()

        def start(outgoing: Outgoing, incoming: Incoming) -> Finish:
            transfer = next(transfers)
            for peer, tensors in outgoing.items():
                packed = [x.contiguous() for x in tensors]
                if posting:
                    self._mail[transfer, rank, peer] = packed
            return lambda: {
                peer: self._mail.get((transfer, peer, rank))
                or [q.new_zeros(x.shape, dtype=x.dtype) for x in expected]
                for peer, expected in incoming.items()
            }

        ring = Ring(self._steps[rank], start, {})
        if self._rows:
            return backward(ring, self._rows[rank], k, v, None)[:3]
        return forward(ring, q, k, v, None, q.dtype)

    def join(self, rank: int, result: Sequence[Tensor]) -> Tensor | list[Tensor]:
        """The whole sequence's output or gradients, with this as that rank's part."""
        results = [*self.results[:rank], result, *self.results[rank + 1 :]]
        order, parts = torch.cat(self._tokens).argsort(), [*zip(*results, strict=True)]
        if not self._rows:
            return torch.cat(parts[0], 1)[0, order]
        return [torch.cat(shards, 1)[0, order] for shards in parts]


@per_race
def _ranks(problem: Problem, device: str) -> Ranks:
    return Ranks(posed(problem, device))


def prepare(name: str, problem: Problem, device: str) -> Call:
    rank, ranks = int(name.removeprefix("rank-")), _ranks(problem, device)

    def run() -> Sequence[Tensor]:
        cattn.set_spare_multiprocessors(problem.spare)
        try:
            return ranks.run(rank)
        finally:
            cattn.set_spare_multiprocessors(0)

    return Call(
        run,
        lambda result: judge(posed(problem, device))(ranks.join(rank, result)),
        problem.flop / RANKS,
    )
