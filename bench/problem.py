"""The one record of a problem, along every axis, and the work and the bytes that it counts for."""

import math
import random
from bisect import bisect_right
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

DTYPE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "q8_0": 34 / 32, "q4_0": 18 / 32}
BLOCK = 128  # the side of a block in the pattern "blocks"
TABLE_REACH = 128  # the largest distance that the score function "table" tells apart


@dataclass(frozen=True)
class Problem:
    """Query i of a sequence stands at position i + keys - queries."""

    batch: int
    queries: int  # of the longest sequence
    keys: int
    heads: int
    kv_heads: int
    dim: int
    q_lengths: tuple[int, ...] = ()  # of each sequence, where they differ
    k_lengths: tuple[int, ...] = ()
    dtype: str = "bf16"
    interface: Literal["attention", "packed", "cache", "sdpa"] = "attention"
    heads_first: bool = False  # each head's tokens lie together in memory
    cold: bool = False  # no call may find its keys in the processor's caches
    causal: bool = False

    # From here on, a field that is set is a feature, which a peer must be known to take.
    backward: bool = False  # only the backward pass is timed
    value_dim: int = 0  # where it is not `dim`
    latent: bool = False  # the values are the keys' first columns
    page_size: int = 0
    kv_dtype: str = ""  # where it is not `dtype`
    fp8_queries: bool = False  # with FP8 keys and values, as `cattn.quantize` makes all three
    token_scales: bool = False  # FP8 has a scale for each token, and not for each head

    window: int = 0  # the keys that a query sees up to its own; if not causal, as many after it
    chunk: int = 0
    tree: int = 0  # a sequence with at most so many queries has drafts, in a binary tree
    # These six patterns need a `mask`, and sequences of one length.
    documents: tuple[int, ...] = ()  # their lengths; a query sees only its own
    prefix: int = 0  # keys that even a causal query sees
    scattered: bool = False  # each query sees a random half of the keys
    blocks: bool = False  # each block of queries sees its own and a random tenth of all blocks
    image: int = 0  # on a square image, a query sees so many rows and columns around its own
    dilation: int = 0  # of the keys in its window, a query sees one in so many
    # If set, cattn learns which keys are visible only from a mask of this kind.
    mask: Literal["", "bool", "additive", "blocks", "function"] = ""

    bias: bool = False  # a learned one, [1, heads, queries, keys]
    wide_bias: bool = False  # in fp32, as autocast leaves it
    score: Literal["", "alibi", "table", "cap", "forgetting"] = ""  # a function of score_mods.py
    learned_table: bool = False  # the tensor that it captures gets a gradient
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    invariant: bool = False

    # What is timed, if not one call of attention: a key of contenders.WORKS.
    work: str = ""
    layers: int = 0  # of the GPT
    spare: int = 0  # multiprocessors that the ranks of a ring leave free

    @property
    def features(self) -> dict[str, object]:
        optional = fields(self)[[field.name for field in fields(self)].index("backward") :]
        return {x.name: value for x in optional if (value := getattr(self, x.name))}

    @property
    def v_dim(self) -> int:
        return self.value_dim or self.dim

    @cached_property
    def lengths(self) -> list[tuple[int, int]]:
        """The queries and the keys of each sequence."""
        q = self.q_lengths or (self.queries,) * self.batch
        return list(zip(q, self.k_lengths or (self.keys,) * self.batch, strict=True))

    @cached_property
    def document_offsets(self) -> list[int]:
        return [0, *accumulate(self.documents)]

    @cached_property
    def seen_blocks(self) -> list[list[int]]:
        """For each block of queries, in the pattern "blocks"."""
        count, pick = -(-self.keys // BLOCK), random.Random(0).sample
        return [sorted({row, *pick(range(count), count // 10)}) for row in range(count)]

    @property
    def image_width(self) -> int:
        return math.isqrt(self.keys)

    def key_range(self, position: int, keys: int) -> range:
        """What the rules on positions leave visible in a sequence of so many keys."""
        first, end = 0, min(keys, max(position + 1, self.prefix)) if self.causal else keys
        if self.window:
            first, end = max(0, position - self.window + 1), min(end, position + self.window)
        if self.chunk:
            start = position - position % self.chunk
            first, end = max(first, start), min(end, start + self.chunk)
        if self.documents:
            index = bisect_right(self.document_offsets, position)
            start, stop = self.document_offsets[index - 1 : index + 1]
            first, end = max(first, start), min(end, stop)
        return range(first, end)

    def _pairs(self, queries: int, keys: int) -> float:
        if self.scattered:
            return queries * (keys // 2)
        if self.image:  # the last row of pixels may be cut short
            width, reach = self.image_width, self.image // 2
            lines = [min(width, keys - start) for start in range(0, keys, width)]
            return sum(
                max(min(x + reach + 1, other) - max(x - reach, 0), 0)
                for y, own in enumerate(lines)
                for other in lines[max(y - reach, 0) : y + reach + 1]
                for x in range(own)
            )
        if self.dilation:
            return sum(len(self.key_range(p, keys)[:: -self.dilation]) for p in range(queries))
        if self.blocks:
            sizes = [min(BLOCK, keys - start) for start in range(0, keys, BLOCK)]
            rows = zip(sizes, self.seen_blocks, strict=True)
            return sum(size * sum(sizes[block] for block in seen) for size, seen in rows)
        if queries <= self.tree:  # draft i sees itself and its ancestors
            return sum(keys - queries + (i + 1).bit_length() for i in range(queries))
        pairs: float = queries * (keys - (queries - 1) / 2 if self.causal else keys)
        if self.window or self.chunk or self.documents or self.prefix:
            pairs = sum(len(self.key_range(p, keys)) for p in range(keys - queries, keys))
        # By convention a causal square counts half, and so only half of its diagonal.
        is_square = self.causal and queries == keys > 1 and not (self.window or self.prefix)
        return pairs - queries / 2 if is_square else pairs

    @cached_property
    def pairs(self) -> float:
        """The visible query-key pairs of one head, in the whole batch."""
        counted = {lengths: self._pairs(*lengths) for lengths in set(self.lengths)}
        return sum(counted[lengths] for lengths in self.lengths)

    @property
    def flop(self) -> float:
        """A multiply and an add for each pair and column, in two products, or backward in five.
        A JVP has six."""
        columns = 3 * self.dim + 2 * self.v_dim if self.backward else self.dim + self.v_dim
        return 2 * columns * self.pairs * self.heads * (3 if self.work == "jvp" else 1)

    def _kv_bytes(self, tokens: int) -> int:
        columns = self.dim + (0 if self.latent else self.v_dim)
        return int(tokens * self.kv_heads * columns * DTYPE_BYTES[self.kv_dtype or self.dtype])

    @property
    def cache_bytes(self) -> int:
        """Of all keys and values."""
        return self._kv_bytes(sum(keys for _, keys in self.lengths))

    @property
    def bytes(self) -> int:
        """The least that must move: each tensor that matters once, and its gradient once."""
        size, tokens = int(DTYPE_BYTES[self.dtype]), sum(queries for queries, _ in self.lengths)
        rows = (
            tokens * self.heads * (self.dim * (1 if self.fp8_queries else size) + self.v_dim * size)
        )
        seen = self._kv_bytes(sum(k - self.key_range(k - q, k).start for q, k in self.lengths))
        bias = self.heads * size * round(self.pairs / self.batch) if self.bias else 0
        return (rows + seen + bias) * (2 if self.backward else 1)

    def describe(self) -> str:
        ragged = "up to " if self.q_lengths or self.k_lengths else ""
        length = f"{self.queries}" + (f" on {self.keys}" if self.queries != self.keys else "")
        heads = f"{self.heads}" + (f" on {self.kv_heads}" if self.heads != self.kv_heads else "")
        words = [self.interface, f"{self.batch} x {ragged}{length}", f"{heads} heads"]
        words += [f"d{self.dim}", self.dtype, mask_name(self.causal)]
        words += ["heads first"] * self.heads_first
        for name, value in self.features.items():
            words.append(name if value is True or name == "documents" else f"{name} {value}")
        return ", ".join(words)

    def with_lengths(self, queries: tuple[int, ...], keys: tuple[int, ...]) -> "Problem":
        q_lengths, k_lengths = (x if len(set(x)) > 1 else () for x in (queries, keys))
        even = replace(self, batch=len(keys), queries=max(queries), keys=max(keys))
        return replace(even, q_lengths=q_lengths, k_lengths=k_lengths)

    def plain(self) -> "Problem":
        """The nearest problem with no mask, modifier or FP8."""
        plain = replace(self, mask="", documents=(), prefix=0, scattered=False, blocks=False)
        plain = replace(plain, bias=False, softcap=0.0, alibi=False, sinks=False, dropout=0.0)
        plain = replace(plain, image=0, dilation=0, score="", learned_table=False)
        plain = replace(plain, kv_dtype="", fp8_queries=False, token_scales=False)
        if not self.documents:
            return plain
        documents = self.documents * self.batch
        return replace(plain, interface="packed").with_lengths(documents, documents)


def mask_name(causal: bool) -> str:
    return "causal" if causal else "full"
