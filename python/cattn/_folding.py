"""Folds the axis that a vmap maps over into the batch. Only shapes decide, in any array library."""

import math
from collections.abc import Collection

from cattn._fields import GRADIENTS, INDICES, KINDS, Problem, leader_of, written

Shape = tuple[int, ...]

# With all its axes, an array of these kinds has the sequences first. If it is packed, one that has
# tokens has those first instead, except that the LSE has them last.
_RANKS = {
    "tokens": 4, "cache": 4, "mask": 4, "bias": 4, "per_query": 3, "tree": 3, "per_row": 3,
    "slopes": 2, "scale": 2, "table": 2, "per_token": 2, "per_sequence": 1, "rows": 1,
}  # fmt: skip
_HAVE_TOKENS = ("tokens", "per_query", "per_token")
_BROADCAST_BY_THE_LIBRARY = ("mask", "bias", "tree", "slopes", "scale")


def _goes_by_page(name: str, problem: Problem) -> bool:
    return KINDS[name] in ("cache", "per_row") or (
        name in ("k_scale", "v_scale") and "cache_scale_block" in problem
    )


def _may_copy(name: str, shape: Shape, problem: Problem) -> bool:
    """For each example. No copy is larger than the queries, or is of a cache or a whole mask."""
    if name in INDICES:
        return True
    is_matrix = KINDS[name] in ("mask", "bias") and min(shape[-2:]) > 1
    if is_matrix or KINDS[name] == "cache" or name in GRADIENTS:
        return False
    leader = problem[leader_of(problem)].shape
    is_by_token = "q_offsets" in problem and KINDS[name] in _HAVE_TOKENS
    most = math.prod(leader[1:] if len(leader) == 4 or is_by_token else leader)
    return math.prod(shape[1:]) <= most


def fold(
    problem: Problem, mapped: Collection[str], size: int, sequences: int
) -> dict[str, Shape] | None:
    """How `size` examples of a valid problem become one problem, or None if they cannot.

    Args:
        problem: That of one example, with the results that it writes. Only shapes are read.
        mapped: The fields that differ among the examples, which include all results.
        sequences: How many one example has.

    Returns:
        For each field that changes, a shape [size, batch, ...] to broadcast it to, of which the
        first two axes are then merged. The rest stay as they are. In a packed problem that batch
        is a tensor's tokens, which the LSE must first turn to its front. Its offsets are left to
        the caller, who moves each example's to that example's tokens.
    """
    is_packed = "q_offsets" in problem
    has_blocks = any(f"{x}_block" in problem for x in "qkv")
    if "dropout" in problem or (is_packed and has_blocks):
        return None  # the weights to drop go by the sequence's index, and blocks by the token's
    shares_pages = any(name in problem for name in ("page_table", "cache_rows", "slots"))
    shapes = {}
    for name, x in problem.items():
        kind = KINDS[name]
        if kind == "offsets":
            continue
        if kind not in _RANKS or (shares_pages and _goes_by_page(name, problem)):
            if name in mapped:
                return None
            continue
        shape, batch = tuple(x.shape), sequences
        if is_packed and kind in _HAVE_TOKENS:
            shape = shape[::-1] if kind == "per_query" else shape
            batch = shape[0]
        else:
            rank = 3 if kind == "scale" and f"{name[0]}_block" in problem else _RANKS[kind]
            shape = (1,) * (rank - len(shape)) + shape
        is_shared = name not in mapped and shape[0] == 1
        if is_shared and kind in _BROADCAST_BY_THE_LIBRARY and f"d{name}" not in problem:
            continue
        is_view = is_shared or (name in mapped and shape[0] == batch)
        if not is_view and (name in written(problem) or not _may_copy(name, shape, problem)):
            return None
        shapes[name] = (size, batch, *shape[1:])
    return shapes
