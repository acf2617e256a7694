"""The search for slow paths: realistic problems, drawn from a seed over every axis.

The distribution is fixed, so that searches of different releases compare. Each axis of each problem
has a generator of its own. A new axis takes a new name and is applied after `_fit`, which leaves
every other axis as it was.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from typing import Any, NamedTuple, TypeVar

from .contenders import needs_dense_mask
from .problem import BLOCK, Problem
from .results import Suite

Choice = TypeVar("Choice")

KINDS = ("training", "serving")
K = 1024
LONGEST = 128 * K


class Budget(NamedTuple):
    flop: float
    bytes: int  # with any padding
    mask_elements: int  # of a mask or a bias that cattn is given
    scores: float  # with the hidden ones, which PyTorch computes too
    cold_flop: float  # for each byte of the cache, beyond which it is no matter where that lies


BUDGETS = {
    "cuda": Budget(8e12, 2**31, 2**28, math.inf, 512),
    "cpu": Budget(1e10, 2**27, 2**24, 2**26, 32),
}

# Each choice, and its weight.
_DTYPES = {"cuda": {"bf16": 74, "fp16": 22, "fp32": 4}, "cpu": {"bf16": 40, "fp16": 15, "fp32": 45}}
_HEADS = {4: 4, 6: 3, 8: 14, 12: 10, 16: 18, 20: 3, 24: 8, 32: 24, 40: 4, 48: 3, 64: 7, 128: 2}
_GROUPS = {2: 12, 3: 5, 4: 34, 5: 4, 6: 4, 7: 6, 8: 22, 16: 7, 32: 3, 64: 3}
_COMMON_DIMS = {64: 26, 128: 50, 256: 8, 80: 3, 96: 3, 192: 4}  # 192 has values of 128
_DIMS = {
    "training": _COMMON_DIMS | {32: 5, 40: 2, 72: 2, 160: 1, 512: 1},
    "serving": _COMMON_DIMS | {576: 7},  # 576 is latent attention
}
_SHAPES = {
    "training": {"causal": 45, "full": 25, "short": 13, "cross": 17},
    "serving": {"decode": 40, "drafts": 12, "chunk": 18, "prefill": 15, "mixed": 15},
}
_INTERFACES = {
    "training": {"attention": 45, "packed": 25, "sdpa": 30},
    "serving": {"cache": 76, "attention": 10, "packed": 5, "sdpa": 9},
}
_MASKS = {
    "training": {"": 68, "window": 12, "chunk": 3, "documents": 6, "prefix": 4, "scattered": 3}
    | {"blocks": 4},
    "serving": {"": 80, "window": 14, "chunk": 3, "documents": 3},
}
_MODIFIERS = {
    "training": {"": 70, "softcap": 7, "alibi": 5, "sinks": 6, "dropout": 6, "bias": 6},
    "serving": {"": 79, "softcap": 8, "alibi": 4, "sinks": 7, "bias": 2},
}
_PAGES = {0: 20, 1: 8, 16: 36, 32: 8, 64: 12, 128: 6, 256: 10}
_STORAGE = {"": 86, "fp8": 8, "fp8 by token": 3, "16 bits": 3}


@dataclass(frozen=True)
class _Draw:
    """The random choices for one problem. The same axis always gives the same answer."""

    seed: int
    kind: str
    number: int

    def generator(self, axis: str) -> random.Random:
        # Python promises that `random()` keeps its sequence for a seed, and nothing else is used.
        return random.Random(f"{self.seed}/{self.kind}/{self.number}/{axis}")

    def chance(self, axis: str, share: float) -> bool:
        return self.generator(axis).random() < share

    def choice(self, axis: str, weights: Mapping[Choice, int]) -> Choice:
        tickets = [choice for choice, weight in weights.items() for _ in range(weight)]
        return tickets[int(self.generator(axis).random() * len(tickets))]

    def size(self, axis: str, least: int, most: int) -> int:
        """Spread over the orders of magnitude. Half are powers of two, and half are anything."""
        uniform = self.generator(axis).random
        power = math.log2(least) + uniform() * math.log2(most / least)
        return min(most, max(least, round(2 ** (round(power) if uniform() < 0.5 else power))))

    def spread(self, axis: str, count: int, longest: int) -> list[int]:
        """Mostly short lengths, as those of real texts are, of which the first is the longest."""
        uniform = self.generator(axis).random
        return [longest, *(math.ceil(longest * 32 ** -uniform()) for _ in range(count - 1))]


def _sizes(draw: _Draw, shape: str) -> tuple[int, int, int]:
    """The batch, and the most queries and keys."""
    if draw.kind == "training":
        # The geometric mean of two sizes makes the usual lengths the most likely.
        usual = draw.size("keys", 64, LONGEST), draw.size("usual", 64, LONGEST)
        keys = queries = usual[0] if draw.chance("extreme", 0.5) else math.isqrt(math.prod(usual))
        if shape == "short":
            keys = queries = max(draw.size("keys", 1, 64), draw.size("usual", 1, 64))
        elif shape == "cross":
            queries, keys = draw.size("queries", 1, LONGEST), draw.size("keys", 1, LONGEST)
        return max(1, draw.size("batch", 4 * K, 128 * K) // max(queries, keys, 8)), queries, keys
    keys = draw.size("keys", 128, LONGEST)
    queries, batch = {
        "decode": (1, draw.size("batch", 1, 256)),
        "drafts": (draw.size("queries", 2, 16), draw.size("batch", 1, 128)),
        "chunk": (draw.size("queries", 17, 4 * K), draw.size("batch", 1, 16)),
        "prefill": (keys, draw.size("batch", 1, 8)),
        "mixed": (draw.size("queries", 64, 2 * K), draw.size("batch", 4, 128)),
    }[shape]
    return batch, min(queries, keys), keys


def _with_lengths(draw: _Draw, shape: str, even: Problem) -> Problem:
    keys = draw.spread("key lengths", even.batch, even.keys)
    if shape in ("decode", "drafts", "cross"):
        queries = [even.queries] * even.batch
    elif shape == "mixed":  # one or two chunks of prompts among single tokens
        queries = [*draw.spread("query lengths", 2, even.queries), *[1] * even.batch][: even.batch]
    else:
        queries = (
            draw.spread("query lengths", even.batch, even.queries) if shape == "chunk" else keys
        )
    if shape != "cross":
        keys = [*map(max, queries, keys)]
    return even.with_lengths(tuple(queries), tuple(keys))


def _with_mask(draw: _Draw, mask: str, problem: Problem) -> Problem:
    keys, is_square = problem.keys, problem.queries == problem.keys
    kind: Any = draw.choice("mask kind", {"bool": 3, "additive": 1})
    if mask == "window":
        return replace(problem, window=min(draw.size("window", 64, 4 * K), max(1, keys // 2)))
    if mask == "chunk":
        return replace(problem, chunk=min(draw.size("window", 64, 8 * K), max(1, keys // 2)))
    if mask == "documents":
        uniform = draw.generator("documents").random
        cuts = {int(uniform() * keys) for _ in range(draw.size("document count", 1, 32))}
        lengths = tuple(b - a for a, b in pairwise(sorted({0, *cuts, keys})))
        return replace(problem, mask=kind, documents=lengths)
    if mask == "prefix":
        prefix = max(1, keys // draw.size("prefix", 2, 16))
        return replace(problem, mask=kind, causal=True, prefix=prefix)
    if mask == "scattered" and keys > 1:
        return replace(problem, mask=kind, causal=False, scattered=True)
    if mask == "blocks" and is_square and keys >= 8 * BLOCK:
        return replace(problem, mask="blocks", causal=False, blocks=True)
    return problem


def _fits(problem: Problem, budget: Budget) -> bool:
    is_padded = problem.interface != "packed" and not problem.page_size
    held = replace(problem, q_lengths=(), k_lengths=()) if is_padded else problem
    square = problem.queries * problem.keys
    given = square * (problem.heads if problem.bias else problem.mask in ("bool", "additive"))
    if problem.interface == "sdpa" and needs_dense_mask(problem):
        given = max(given, square * (problem.batch if problem.k_lengths else 1))
    return (
        given <= budget.mask_elements
        and square * problem.batch * problem.heads <= budget.scores
        and replace(held, window=0, chunk=0, documents=()).bytes <= budget.bytes
        and problem.flop <= budget.flop
    )


def _fit(
    draw: _Draw, shape: str, mask: str, is_ragged: bool, even: Problem, budget: Budget
) -> Problem:
    """Gives it its lengths and its mask, and halves its sizes in turn until it is in the budget."""
    for axis in cycle(("batch", "heads", "batch", "length")):
        problem = _with_mask(draw, mask, _with_lengths(draw, shape, even) if is_ragged else even)
        if _fits(problem, budget):
            break
        if axis == "batch":
            even = replace(even, batch=-(-even.batch // 2))
        elif axis == "heads" and even.heads > 8 and even.kv_heads % 2 == 0:  # as a model is sharded
            even = replace(even, heads=even.heads // 2, kv_heads=even.kv_heads // 2)
        elif axis == "length":
            longest = -(-max(even.queries, even.keys) // 2)
            even = replace(even, queries=min(even.queries, longest), keys=min(even.keys, longest))
    return problem


def _with_storage(draw: _Draw, problem: Problem, device: str) -> Problem:
    storage = draw.choice("storage", _STORAGE)
    if problem.dtype == "fp32":  # only a CPU takes another dtype under fp32 queries
        is_mixed = storage and device == "cpu" and problem.interface == "cache"
        return replace(problem, kv_dtype="bf16" if is_mixed else "")
    if not storage.startswith("fp8"):
        return problem
    fp8 = replace(problem, kv_dtype="fp8", token_scales="token" in storage and not problem.latent)
    if problem.interface == "cache":
        return fp8
    is_dense = problem.interface == "attention" and not (problem.k_lengths or problem.q_lengths)
    return replace(fp8, fp8_queries=True, cold=False) if is_dense else problem


def draw_problem(seed: int, kind: str, number: int, device: str) -> Problem:
    draw = _Draw(seed, kind, number)
    shape, dim = draw.choice("shape", _SHAPES[kind]), draw.choice("dim", _DIMS[kind])
    mask, modifier = draw.choice("mask", _MASKS[kind]), draw.choice("modifier", _MODIFIERS[kind])
    interface: Any = draw.choice("interface", _INTERFACES[kind])
    dtype, heads = draw.choice("dtype", _DTYPES[device]), draw.choice("heads", _HEADS)
    is_language = kind == "serving" or shape == "causal"
    is_grouped = draw.chance("grouped", 0.75 if is_language else 0.1)
    group = draw.choice("group", _GROUPS) if is_grouped else 1
    kv_heads = 2 ** max(0, round(math.log2(heads / group))) if is_grouped else heads

    # Where two axes exclude each other, the rarer choice stays.
    if dim == 576 and shape in ("decode", "drafts") and dtype != "fp32":
        interface, group, kv_heads = "cache", draw.choice("group", {16: 2, 32: 1, 128: 1}), 1
    elif dim == 576:
        dim = 192
    if shape == "short":
        mask = ""
    elif shape == "cross":  # its queries have no positions among the keys
        mask, modifier = mask if mask == "scattered" else "", modifier.replace("alibi", "")
    is_dense = mask in ("documents", "prefix", "scattered", "blocks") or modifier == "bias"
    beyond_sdpa = mask in ("window", "chunk", "blocks") or modifier not in ("", "bias")
    if (interface == "sdpa" and beyond_sdpa) or (interface == "packed" and is_dense):
        interface = "attention"
    share = {"packed": 0.9, "cache": 0.7}.get(interface, 0.25)
    is_ragged = (shape == "mixed" or draw.chance("ragged", share)) and not is_dense
    if shape == "mixed" and interface != "cache" and not is_dense:
        interface = "packed"

    batch, queries, keys = _sizes(draw, shape)
    has_tree = shape == "drafts" and interface == "cache" and not (mask or modifier == "alibi")
    page_size = draw.choice("pages", _PAGES) if interface == "cache" else 0
    even = Problem(
        *(batch, queries, keys, kv_heads * group, kv_heads, dim),
        dtype=dtype,
        interface=interface,
        heads_first=interface != "packed" and not page_size and draw.chance("heads first", 0.3),
        causal=is_language or (shape == "short" and draw.chance("causal", 0.3)),
        backward=kind == "training" and draw.chance("pass", 0.55),
        value_dim={192: 128, 576: 512}.get(dim, 0),
        latent=dim == 576,
        page_size=page_size,
        tree=queries if has_tree and draw.chance("tree", 0.4) else 0,
        bias=modifier == "bias",
        softcap=50.0 if modifier == "softcap" else 0.0,
        alibi=modifier == "alibi",
        sinks=modifier == "sinks",
        dropout=0.1 if modifier == "dropout" else 0.0,
    )
    problem = _fit(draw, shape, mask, is_ragged, even, BUDGETS[device])
    if kind == "training":
        return problem
    is_cold = problem.flop <= BUDGETS[device].cold_flop * problem.cache_bytes
    return _with_storage(draw, replace(problem, cold=is_cold), device)


def search_suite(seed: int, kinds: tuple[str, ...], count: int, device: str) -> Suite:
    """The kinds take turns. A problem such as s017 is the same in any search of that seed."""
    places = (divmod(index, len(kinds)) for index in range(count))
    problems = {
        f"{kinds[turn][0]}{number:03}": draw_problem(seed, kinds[turn], number, device)
        for number, turn in places
    }
    title = (
        f"The search for slow paths: {count} problems of {' and '.join(kinds)}, from seed {seed}"
    )
    if device == "cpu":
        return Suite("search", title, problems, ["pytorch"], method="cpu-search", unit="us")
    peers = ["fa4", "fa3", "cudnn", "fa2", "efficient"]
    return Suite("search", title, problems, peers, (), "gpu-search", "us", slow_peers=["flex"])
