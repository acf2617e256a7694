"""Folds the axis that a vmap maps over into the batch. Only shapes decide, in any array library.

`xp` is that library's module. Each array has the mapped axis in front, of size 1 if it lacks it.
"""

import math
from collections.abc import Collection
from types import ModuleType
from typing import Any

from cattn._fields import GRADIENTS, INDICES, KINDS, Problem, leader_of, written

Shape = tuple[int, ...]

# With all its axes, an array of these kinds has the sequences first. If it is packed, one that has
# tokens has those first instead, except that the LSE has them last.
RANKS = {
    "tokens": 4, "remainder": 4, "cache": 4, "mask": 4, "bias": 4, "per_query": 3, "tree": 3,
    "per_row": 3, "slopes": 2, "scale": 2, "table": 2, "per_token": 2, "per_sequence": 1, "rows": 1,
    "weights": 4,
}  # fmt: skip
HAVE_TOKENS = ("tokens", "remainder", "per_query", "per_token")
_BROADCAST_BY_THE_LIBRARY = ("mask", "bias", "tree", "slopes", "scale")


def _goes_by_page(name: str, problem: Problem) -> bool:
    return KINDS[name] in ("cache", "per_row") or (
        name in ("k_scale", "v_scale") and "cache_scale_block" in problem
    )


def _may_copy(name: str, shape: Shape, problem: Problem) -> bool:
    """For each example. No copy is of a cache or a whole mask. None is larger than the queries,
    except in a backward pass, whose results are as large as its tensors of tokens."""
    if name in INDICES or ("dout" in problem and KINDS[name] in HAVE_TOKENS):
        return True
    is_matrix = KINDS[name] in ("mask", "bias") and min(shape[-2:]) > 1
    if is_matrix or KINDS[name] == "cache" or name in GRADIENTS:
        return False
    leader = problem[leader_of(problem)].shape
    is_by_token = "q_offsets" in problem and KINDS[name] in HAVE_TOKENS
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
        is a tensor's tokens, which the LSE must first turn to its front. Offsets are not listed.
    """
    is_packed = "q_offsets" in problem
    has_blocks = any(f"{x}_block" in problem for x in "qkv")
    if problem.get("dropout") or (is_packed and has_blocks):
        return None  # the weights to drop go by the sequence's index, and blocks by the token's
    if is_packed and "weights" in problem:
        return None  # the chosen queries and their keys count along all the tokens
    shares_pages = any(name in problem for name in ("page_table", "cache_rows", "slots"))
    shapes = {}
    for name, x in problem.items():
        kind = KINDS[name]
        if kind == "offsets":
            continue
        if kind not in RANKS or (shares_pages and _goes_by_page(name, problem)):
            if name in mapped:
                return None
            continue
        shape, batch = tuple(x.shape), sequences
        if is_packed and kind in HAVE_TOKENS:
            shape = shape[::-1] if kind == "per_query" else shape
            batch = shape[0]
        else:
            rank = 3 if kind == "scale" and f"{name[0]}_block" in problem else RANKS[kind]
            shape = (1,) * (rank - len(shape)) + shape
        is_shared = name not in mapped and shape[0] == 1
        if is_shared and kind in _BROADCAST_BY_THE_LIBRARY and f"d{name}" not in problem:
            continue
        is_view = is_shared or (name in mapped and shape[0] == batch)
        if not is_view and (name in written(problem) or not _may_copy(name, shape, problem)):
            return None
        shapes[name] = (size, batch, *shape[1:])
    return shapes


def _is_turned(name: str, is_packed: bool) -> bool:
    return is_packed and KINDS[name] == "per_query"


def folded_shape(name: str, shapes: dict[str, Shape], is_packed: bool) -> Shape:
    size, batch, *rest = shapes[name]
    return (size * batch, *rest)[:: -1 if _is_turned(name, is_packed) else 1]


def _fold_offsets(xp: ModuleType, arrays: Problem, shapes: dict[str, Shape]) -> Problem:
    """Each example's last sequence comes to own the unused tokens after it, so all need lengths. An
    offset or a length that is out of range for its example makes a length of -1."""
    folded = {}
    for side in "q" if "k_cache" in arrays else "qk":
        size, tokens, *_ = shapes[side if side in shapes else "k"]
        given = arrays[f"{side}_offsets" if f"{side}_offsets" in arrays else "q_offsets"]
        given = xp.broadcast_to(given, (size, given.shape[1]))
        offsets = given.clip(0, tokens)
        owned, is_inside = xp.diff(offsets), offsets == given
        lengths = arrays.get(f"{side}_lengths", owned)
        is_valid = is_inside[:, :-1] & is_inside[:, 1:] & (lengths <= owned)
        ends = xp.full_like(offsets[:, :1], tokens).cumsum(0)
        starts = offsets[:, :-1] + (ends - tokens)
        folded[f"{side}_offsets"] = xp.concatenate([starts.ravel(), ends[-1]])
        folded[f"{side}_lengths"] = xp.where(is_valid, lengths, -1).ravel()
    return folded


def fold_arrays(
    xp: ModuleType, arrays: Problem, mapped: Collection[str], shapes: dict[str, Shape]
) -> Problem:
    """By the shapes that `fold` gave. One that all sequences of all examples share keeps a batch of
    1, for the caller to broadcast to its `folded_shape` without a copy."""
    is_packed, folded = "q_offsets" in arrays, {}
    for name, x in arrays.items():
        if name not in shapes:
            folded[name] = x[0]
            continue
        x = x.mT if _is_turned(name, is_packed) else x
        x = x.reshape(x.shape[:1] + (1,) * (len(shapes[name]) - x.ndim) + x.shape[1:])
        if name in mapped or name in INDICES or x.shape[1] != 1:
            x = xp.broadcast_to(x, shapes[name])
        x = x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
        folded[name] = x.mT if _is_turned(name, is_packed) else x
    return folded | _fold_offsets(xp, arrays, shapes) if is_packed else folded


def unfold(name: str, x: Any, shapes: dict[str, Shape], example: Shape, is_packed: bool) -> Any:
    """A result of the folded problem, as those of the examples, which have that shape."""
    if _is_turned(name, is_packed):
        return x.mT.reshape(shapes[name]).mT
    return x.reshape(shapes[name][0], *example)
