"""Refuses the public calls that can be read two ways, and says how to state each reading.

Shapes decide, never the contents of an array, so a call that passes once passes at every step, on
every device and when compiled. The library gives each such call one meaning.
"""

from typing import Any

from cattn._errors import spell
from cattn._fields import Problem, count_sequences, shape

_POSITIONAL = ("causal", "window_left", "window_right", "chunk", "alibi")
_LISTS = (list, tuple, range)
_OVER_SCORES = ("mask", "bias", "block_mask")


def refuse_two_readings(problem: Problem) -> None:
    if len(shape(problem["q"])) != (3 if "q_offsets" in problem else 4):
        return  # the extension refuses that
    if ("q_lengths" in problem) != ("k_lengths" in problem) and "k_cache" not in problem:
        _refuse_lengths_of_one_side(problem)
    if ("q_starts" in problem) != ("k_starts" in problem) and "query_position" in problem:
        _refuse_starts_of_one_side(problem)
    for name in _OVER_SCORES:
        if name in problem:
            _refuse_starts(name, problem)
            if "q_offsets" in problem:
                _refuse_packed_axes(name, problem, takes_larger=False)
    if "tree_mask" in problem:
        _refuse_tree(problem)


def refuse_masks_of_all_tokens(problem: Problem, names: tuple[str, ...] = ("mask", "bias")) -> None:
    """The one refusal of the operators: exported programs count on it when their batch changes."""
    for name in names:
        if name in problem and "q_offsets" in problem and "k_cache" not in problem:
            _refuse_packed_axes(name, problem, takes_larger=True)


def _count_tokens(name: str, problem: Problem) -> int:
    return (0, 0, 0, *shape(problem[name]))[-3]


def _positional_rules(problem: Problem) -> list[str]:
    """By the names of their options."""
    given = [x for x in _POSITIONAL if x in problem and (x != "causal" or problem[x])]
    return [name.partition("_")[0] for name in given]


def _one_sided(problem: Problem, kind: str) -> tuple[str, str] | None:
    """A message's start and the array that is missing, if queries and keys may be the same tokens
    and their positions matter."""
    rules, tokens = _positional_rules(problem), _count_tokens("q", problem)
    if not rules or not tokens > 1 or tokens != _count_tokens("k", problem):
        return None
    given, other = ("q", "k") if f"q_{kind}" in problem else ("k", "q")
    return (
        f"{given}_{kind} is given without {other}_{kind}, on {tokens} queries and {tokens} keys, "
        f"so {rules[0]} can be read two ways. If queries and keys are the same tokens, pass those "
        f"{kind} as both q_{kind} and k_{kind}"
    ), f"{other}_{kind}"


def _refuse_lengths_of_one_side(problem: Problem) -> None:
    if "query_position" not in problem and (found := _one_sided(problem, "lengths")):
        raise ValueError(
            f"{found[0]}, or pass query_position=0. If each sequence's last query stands at its "
            f"last key, also pass {found[1]}, with every sequence's full length"
        )


def _refuse_starts_of_one_side(problem: Problem) -> None:
    """query_position would count one side from its padding's end, and the other from its start."""
    if found := _one_sided(problem, "starts"):
        raise ValueError(
            f"{found[0]}. If query_position counts from each side's own first token, also pass "
            f"{found[1]}, with zeros"
        )


def _varies(x: object, axis: int) -> bool:
    """Along an axis that is counted from the end."""
    if len(shape(x)) < -axis or not shape(x)[axis] > 1:
        return False
    strides = x.stride() if hasattr(x, "stride") else getattr(x, "strides", None)
    return strides is None or bool(strides[axis])  # JAX has no strides


def _refuse_starts(name: str, problem: Problem) -> None:
    for starts, tokens, axis in (("q_starts", "queries", -2), ("k_starts", "keys", -1)):
        if starts in problem and _varies(problem[name], axis):
            raise ValueError(
                f"{starts} is given, and {name} varies along the {tokens}, so it can be read two "
                "ways. To index it as the tensor is indexed, as PyTorch would, leave out "
                f"{starts} and put the padding in the mask. To index it from each sequence's first "
                "token, pack the batch without its padding"
            )


def _count_packed_tokens(side: str, problem: Problem) -> int:
    """Without the unused ones at the end, if a list shows those after several sequences."""
    offsets: Any = problem.get(f"{side}_offsets", problem["q_offsets"])
    is_list = isinstance(offsets, _LISTS) and len(offsets) > 2 and isinstance(offsets[-1], int)
    if is_list and offsets[0] != offsets[1] != offsets[-1]:
        return int(offsets[-1])
    return _count_tokens(side, problem)


def _refuse_packed_axes(name: str, problem: Problem, takes_larger: bool) -> None:
    """The library would give every sequence the top left corner."""
    sequences, _, *sizes = (1, 1, 1, 1, *shape(problem[name]))[-4:]
    if sequences != 1 or count_sequences(problem) <= 1:
        return
    is_cache = "k_cache" in problem
    tokens = [_count_packed_tokens(x, problem) for x in ("q" if is_cache else "qk")]
    cells = [problem["block_queries"], problem["block_keys"]] if name == "block_mask" else [1, 1]
    axes = [
        (n * cell, total) for n, cell, total in zip(sizes, cells, tokens, strict=False) if n > 1
    ]
    is_exact = name != "block_mask" and any(reach == total for reach, total in axes)
    if axes and (is_exact or (not takes_larger and all(reach >= total for reach, total in axes))):
        raise ValueError(
            f"{name} has shape {spell(shape(problem[name]))}, which spans all the packed tokens, "
            f"{spell(tokens)}; it can be read two ways. If it is indexed by packed token, give "
            f"each sequence its own part, or pass this {name} to cattn.attention with a batch of "
            "1. If all sequences share its top left corner, cut it to the longest sequence, or "
            "expand it to [sequences, heads or 1, queries, keys]"
        )


def _counts_of_queries(problem: Problem) -> list[int] | None:
    """The different numbers of queries that sequences have, unless only an array knows them."""
    if "q_lengths" in problem or "q_starts" in problem:
        return None
    if "q_offsets" not in problem:
        return [_count_tokens("q", problem)]
    offsets = problem["q_offsets"]
    if not isinstance(offsets, _LISTS):
        return None
    return list({offsets[i] - offsets[i - 1] for i in range(1, len(offsets))})


def _refuse_tree(problem: Problem) -> None:
    tree, queries = shape(problem["tree_mask"]), _count_tokens("q", problem)
    if len(tree) not in (2, 3) or tree[-1] != tree[-2]:
        return  # the extension refuses that
    drafts, is_shared = tree[-1], len(tree) == 2 or tree[0] == 1
    counts = _counts_of_queries(problem)
    may_be_mixed = count_sequences(problem) > 1 and (counts is None or len(counts) > 1)
    if counts and not may_be_mixed and (each := counts[0]) > drafts:
        raise ValueError(
            f"tree_mask is for {drafts} drafts, and every sequence has {each} queries, so it "
            f"can be read two ways. If the queries are a prompt, leave it out. If the last "
            f"{drafts} are drafts, make it [{each}, {each}], lower-triangular before them"
        )
    if is_shared and drafts > 1 and may_be_mixed:
        raise ValueError(
            f"tree_mask is one for all of a batch that may be mixed, so a sequence of at most "
            f"{drafts} queries can be read two ways. If all such are drafts, expand it to "
            f"[sequences, {drafts}, {drafts}]. If one is a chunk of a prompt, give that one a "
            "lower-triangular mask of its own"
        )
    if "cos" in problem and "positions" not in problem and drafts > 1 and queries > 1:
        raise ValueError(
            "tree_mask and rotary are given without positions, so a draft's position can be read "
            "two ways. For its depth in the tree, as decoding needs, pass positions that add the "
            "depth to the number of earlier keys. For its index among the keys, pass those indices"
        )
