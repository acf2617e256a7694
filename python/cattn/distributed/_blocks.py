"""The visible pairs of one rank's queries and another's keys, as rectangles and triangles.

A kernel call has one rule for all its sequences. So that any number of documents takes only a few
calls, every block has one of four shapes, none of which depends on where the block lies.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from cattn.distributed._partition import Partition, Piece


class Reach(NamedTuple):
    """How many keys a query sees on each side of its own. Causal is a `right` of 0."""

    left: int
    right: int


class Shape(enum.Enum):
    """Which keys j the query i of a block sees."""

    OWN = enum.auto()  # the keys are the queries' own tokens, so those within reach
    FULL = enum.auto()
    LOWER = enum.auto()  # j <= i
    UPPER = enum.auto()  # j >= i


class Block(NamedTuple):
    shape: Shape
    queries: range  # of their shard
    keys: range  # of theirs


def _between(q: Piece, k: Piece, reach: Reach) -> list[Block]:
    """Only the bound on the keys' side can cut: first comes what it leaves whole, then the rest."""
    if k.end <= q.begin:
        cut = max(q.begin, min(q.end, k.begin + reach.left + 1))
        whole = q.rows(q.begin, cut), k.rows(k.begin, k.end)
        rest = q.rows(cut, min(q.end, k.end + reach.left)), k.rows(cut - reach.left, k.end)
        blocks = Block(Shape.FULL, *whole), Block(Shape.UPPER, *rest)
    else:
        cut = max(k.begin, min(k.end, q.begin + reach.right + 1))
        whole = q.rows(q.begin, q.end), k.rows(k.begin, cut)
        rest = q.rows(cut - reach.right, q.end), k.rows(cut, min(k.end, q.end + reach.right))
        blocks = Block(Shape.FULL, *whole), Block(Shape.LOWER, *rest)
    return [block for block in blocks if block.queries and block.keys]


def _joined(blocks: list[Block]) -> list[Block]:
    """Rectangles that follow each other and share a side become one."""
    result: list[Block] = []
    for block in blocks:
        while result and result[-1].shape is block.shape is Shape.FULL:
            _, queries, keys = result[-1]
            if queries == block.queries and keys.stop == block.keys.start:
                block = Block(Shape.FULL, queries, range(keys.start, block.keys.stop))
            elif keys == block.keys and queries.stop == block.queries.start:
                block = Block(Shape.FULL, range(queries.start, block.queries.stop), keys)
            else:
                break
            result.pop()
        result.append(block)
    return result


def _within(pieces: list[Piece], reach: Reach) -> Iterator[Block]:
    """A shard keeps the order of its tokens but not their distances, so pieces attend as one
    sequence only where order alone decides."""
    first, last = pieces[0], pieces[-1]
    if all(bound == 0 or bound >= last.end - 1 - first.begin for bound in reach):
        rows = range(first.place, last.rows(last.begin, last.end).stop)
        yield Block(Shape.OWN, rows, rows)
        return
    for q in pieces:
        for k in pieces:
            rows = q.rows(q.begin, q.end)
            yield from [Block(Shape.OWN, rows, rows)] if q is k else _between(q, k, reach)


def find_blocks(partition: Partition, q_rank: int, k_rank: int, reach: Reach) -> Iterator[Block]:
    """They hold each visible pair once, and each query is in exactly one of the shape OWN."""
    for document, queries in partition.pieces[q_rank].items():
        if q_rank == k_rank:
            yield from _within(queries, reach)
        elif keys := partition.pieces[k_rank].get(document):
            yield from _joined([x for q in queries for k in keys for x in _between(q, k, reach)])
