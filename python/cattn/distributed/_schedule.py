"""A rank's steps round the ring: the kernel calls of each, and the keys that they need."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from cattn._options import Window
from cattn.distributed._blocks import Block, Reach, Shape, find_blocks
from cattn.distributed._partition import Partition

_WINDOWS = {Shape.FULL: None, Shape.LOWER: (None, 0), Shape.UPPER: (0, None)}


class Call(NamedTuple):
    """Of the forward or the backward kernels, on slices of the shards."""

    queries: slice
    keys: slice
    is_own: bool  # such calls come first, and hold each query once
    options: dict[str, Any]  # its rule and, if it has several blocks, their offsets and lengths


class Step(NamedTuple):
    source: int  # whose keys this rank attends to
    calls: list[Call]
    target: int  # who attends to this rank's keys
    served: list[slice]  # the keys of each of the target's calls


def hull(slices: list[slice]) -> slice:
    return slice(min(x.start for x in slices), max(x.stop for x in slices))


def _batches(blocks: Iterable[Block], packed: bool) -> list[list[Block]]:
    """Blocks can be the sequences of one packed call if they rise in both queries and keys."""
    batches: list[list[Block]] = []
    for block in blocks:
        for batch in batches if packed else ():
            shape, queries, keys = batch[-1]
            rises = queries.stop <= block.queries.start and keys.stop <= block.keys.start
            if rises and shape is block.shape:
                batch.append(block)
                break
        else:
            batches.append([block])
    return sorted(batches, key=lambda batch: batch[0].shape is not Shape.OWN)


def _extent(rows: list[range]) -> slice:
    return slice(rows[0].start, rows[-1].stop)


def _call(batch: list[Block], window: Window, device: torch.device) -> Call:
    shape, queries, keys = batch[0].shape, [x.queries for x in batch], [x.keys for x in batch]
    options: dict[str, Any] = {"window": _WINDOWS.get(shape, window), "query_position": 0}
    for side, rows in (("q", queries), ("k", keys)) if len(batch) > 1 else ():
        offsets = [x.start - rows[0].start for x in rows] + [rows[-1].stop - rows[0].start]
        table = torch.tensor([*offsets, *map(len, rows)], dtype=torch.int32, device="cpu")
        table = table.to(device, non_blocking=True)
        options[f"{side}_offsets"] = table[: len(offsets)]
        options[f"{side}_lengths"] = table[len(offsets) :]
    return Call(_extent(queries), _extent(keys), shape is Shape.OWN, options)


def plan_steps(partition: Partition, rank: int, window: Window, device: torch.device) -> list[Step]:
    """In step s, a rank attends to the keys of the rank s places before it.

    Empty steps stay in, since NCCL needs all ranks to start their transfers in one order.
    """
    ranks, packed = partition.ranks, len(partition.offsets) > 2
    reach = Reach(*(partition.offsets[-1] if bound is None else bound for bound in window))
    steps = []
    for distance in range(ranks):
        source, target = (rank - distance) % ranks, (rank + distance) % ranks
        ours, theirs = (
            _batches(find_blocks(partition, *pair, reach), packed)
            for pair in ((rank, source), (target, rank))
        )
        calls = [_call(batch, window, device) for batch in ours]
        served = [_extent([block.keys for block in batch]) for batch in theirs]
        steps.append(Step(source, calls, target, served))
    return steps
