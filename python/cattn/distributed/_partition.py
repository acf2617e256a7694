"""Which tokens of a sequence each rank holds."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

Order = Literal["zigzag", "contiguous"]


class Piece(NamedTuple):
    """Tokens of one document that follow each other in the sequence, and so in their shard."""

    begin: int  # in the whole sequence
    end: int
    place: int  # of the first, in the shard

    def rows(self, begin: int, end: int) -> range:
        """Where those of its tokens lie in the shard."""
        return range(begin - self.begin + self.place, end - self.begin + self.place)


def even_cuts(count: int, ranks: int) -> list[int]:
    """[ranks + 1] offsets of shares that differ by at most one, with the larger ones first."""
    share, more = divmod(count, ranks)
    return [rank * share + min(rank, more) for rank in range(ranks + 1)]


def _zigzag(begin: int, end: int, ranks: int) -> Iterator[tuple[int, int]]:
    """Each rank gets an early piece, which has little causal work, and the late one to match.

    The odd tokens go round the ranks, on from where the previous document left off.
    """
    share, more = divmod(end - begin, ranks)
    shares = [share + ((rank - begin) % ranks < more) for rank in range(ranks)]
    yield from ((rank, shares[rank] // 2) for rank in range(ranks))
    yield from ((rank, shares[rank] - shares[rank] // 2) for rank in reversed(range(ranks)))


def _contiguous(begin: int, end: int, cuts: list[int]) -> Iterator[tuple[int, int]]:
    for rank, (first, last) in enumerate(pairwise(cuts)):
        yield rank, min(end, last) - max(begin, first)


class Partition:
    """`pieces[rank][document]` are at most two pieces. A shard keeps the order of its tokens."""

    def __init__(self, offsets: Sequence[int], ranks: int, order: Order) -> None:
        self.offsets, self.ranks = offsets, ranks
        self.pieces: list[dict[int, list[Piece]]] = [{} for _ in range(ranks)]
        self.lengths = [0] * ranks
        cuts = even_cuts(offsets[-1], ranks)
        for document, (begin, end) in enumerate(pairwise(offsets)):
            dealt = (
                _zigzag(begin, end, ranks) if order == "zigzag" else _contiguous(begin, end, cuts)
            )
            for rank, size in dealt:
                if size > 0:
                    self._give(rank, document, Piece(begin, begin + size, self.lengths[rank]))
                    begin += size

    def _give(self, rank: int, document: int, piece: Piece) -> None:
        pieces = self.pieces[rank].setdefault(document, [])
        if pieces and pieces[-1].end == piece.begin:
            pieces[-1] = pieces[-1]._replace(end=piece.end)
        else:
            pieces.append(piece)
        self.lengths[rank] += piece.end - piece.begin
